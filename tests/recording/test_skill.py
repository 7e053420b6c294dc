import asyncio
import dataclasses
import datetime as dt
import enum
import functools
import inspect
import subprocess
import time
from collections import Counter, deque
from contextlib import nullcontext
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy
import pydantic
import pytest

import ledger
from ledger.recording import Pause, begin_call, finish_call, unhook
from tests.support import run_python


@pytest.fixture(params=["queued", "durable"])
def mode(request, book):
    return nullcontext if request.param == "queued" else lambda: ledger.run("task")


@ledger.skill
def echo(value):
    return value


def test_a_call_is_recorded_in_three_layers(any_book):
    @ledger.skill(kind="model", version=2, context={"model": "small"}, agent="coder")
    def ask(question: str, tries: int = 3) -> list[str]:
        """Ask the model."""
        ledger.annotate(prompt="Be brief.", tools=["search"], metrics={"total_tokens": 7})
        return [ledger.current().id]

    (identifier,) = ask("why?")
    node = any_book.node("ask")
    assert (node.id, node.kind, node.version, node.agent, node.status) == (
        identifier,
        "model",
        "2",
        "coder",
        "completed",
    )
    assert node.action == {"type": "ask", "arguments": {"question": "why?", "tries": 3}}
    assert (node.result, node.metrics) == ([identifier], {"total_tokens": 7})
    assert node.output_fingerprint == ledger.fingerprint([identifier])
    assert node.context["prompt_hash"] == ledger.fingerprint("Be brief.")
    assert node.context["description_hash"] == ledger.fingerprint("Ask the model.")
    assert (node.context["model"], node.context["tools"], len(node.context["source_hash"])) == ("small", ["search"], 64)
    assert str(inspect.signature(ask)) == "(question: str, tries: int = 3) -> list[str]"
    assert ledger.current() is None
    assert any_book.verify().ok


def test_the_git_commit_is_found(book, tmp_path):
    (tmp_path / "agent.py").write_text("import ledger\n@ledger.skill\ndef step(): pass\n")
    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
        subprocess.run(git + command, check=True)
    run_python("import sys, ledger, agent; ledger.configure(sys.argv[1]); agent.step()", book.url, cwd=tmp_path)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert book.node("step").context["git_commit"] == head


def test_methods_and_other_callables(book, mode):
    class Client:
        def __repr__(self):
            raise RuntimeError

        @ledger.skill
        def get(self, path, *rest, **options):
            return path

        @ledger.skill
        @classmethod
        def make(cls, size):
            return size

        async def __call__(self, number):
            return number

    async def double(number):
        return 2 * number

    with mode():
        assert (Client().get("/a", 1, deep=True), Client.make(3)) == ("/a", 3)
        assert asyncio.run(ledger.skill(Client())(4)) == 4
        assert asyncio.run(ledger.skill(functools.partial(double, 4))()) == 8
        assert asyncio.run(ledger.skill("plain")(lambda: double(5))()) == 10
    assert book.node("get").action["arguments"] == {"path": "/a", "rest": [1], "deep": True}
    assert [node.result for node in book.nodes()] == ["/a", 3, 4, 8, 10]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (KeyError("a\0\ud800"), "failed"),
        (TimeoutError(), "timeout"),
        (KeyboardInterrupt(), "cancelled"),
        (Pause(), "waiting"),
    ],
)
def test_errors_pass_through_and_set_the_status(book, mode, error, status):
    @ledger.skill
    def fail():
        raise error

    with pytest.raises(type(error)) as caught, mode():
        fail()
    node = book.node("fail")
    assert caught.value is error
    assert (node.status, node.error["message"]) == (status, str(error))
    assert "in fail" in node.error["traceback"]


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: list
    colour: Colour


class Reply(pydantic.BaseModel):
    point: Point


VALUES = [
    2**64,
    float("nan"),
    -0.0,
    "a\0b\ud800",
    b"\xff",
    {1: "a", "1": "b", "\ud800": ()},
    {(1, 2)},
    dt.datetime(2026, 3, 1, tzinfo=ZoneInfo("Europe/Paris")),
    Decimal("1.10"),
    Path("a/b"),
    Counter("aab"),
    deque([[1]], 3),
    Reply(point=Point([1], Colour.RED)),
    numpy.arange(6.0).reshape(2, 3),
    {"$type": "tuple", "value": [1]},
    "[masked:key:0123456789abcdef0123]",
]


def test_values_come_back_exactly(book, mode):
    ledger.register(Reply)
    with mode():
        assert all(echo(value) is value for value in VALUES)
    nodes = book.nodes()
    assert [repr(node.result) for node in nodes] == list(map(repr, VALUES))
    assert [node.output_fingerprint for node in nodes] == list(map(ledger.fingerprint, VALUES))


def test_later_mutation_does_not_change_the_record(book, mode):
    ledger.register(Point)

    @ledger.skill
    def grow(messages, point):
        messages[0]["text"] = "changed"
        point.x.append(2)
        return messages

    with mode():
        grow([{"text": "first"}], Point([1], Colour.RED)).append("later")
    node = book.node("grow")
    assert node.action["arguments"] == {"messages": [{"text": "first"}], "point": Point([1], Colour.RED)}
    assert node.result == [{"text": "changed"}]


def test_tangled_values_return_promptly_and_spare_their_neighbours(book, mode):
    class Broken:
        def __repr__(self):
            raise RuntimeError

    cycle, deep = [], []
    cycle += [cycle] * 50
    for _ in range(10_000):
        deep = [deep]
    began = time.monotonic()
    with mode():
        for value in (cycle, deep, Broken(), "fine"):
            assert echo(value) is value
    assert time.monotonic() - began < 10
    assert [node.replayable for node in book.nodes()] == [False, False, False, True]


def test_a_value_past_the_limit_is_left_out_loudly(book, mode, errors, monkeypatch):
    monkeypatch.setattr("ledger.values.encoding.MAX_VALUE_SIZE", 10_000)
    with mode():
        assert len(echo("word " * 10_000)) == 50_000
        echo("small")
    assert [node.replayable for node in book.nodes()] == [False, True]
    assert "limit" in errors()[0]


def test_generators_keep_their_protocol_and_partial_output(book, mode):
    @ledger.skill
    def talk():
        try:
            heard = yield "a"
            yield echo(heard)
        except KeyError:
            yield "caught"
        return "end"

    with mode():
        first = talk()
        assert (next(first), first.send("b")) == ("a", "b")
        with pytest.raises(StopIteration, match="end"):
            next(first)
        second = talk()
        assert (next(second), second.throw(KeyError())) == ("a", "caught")
        second.close()
        for _ in talk():
            assert ledger.current() is None
            break
    nodes = book.nodes(name="talk")
    assert inspect.isgeneratorfunction(talk)
    assert [(node.status, node.result) for node in nodes] == [
        ("completed", ["a", "b"]),
        ("cancelled", ["a", "caught"]),
        ("cancelled", ["a"]),
    ]
    assert book.node("echo").caller == nodes[0].id


async def test_interleaved_async_generators_keep_their_callers(book, mode):
    @ledger.skill
    async def count(name):
        for number in range(3):
            with ledger.skill("block"):
                yield echo(f"{name}{number}")
        await asyncio.Event().wait()

    with mode():
        first, second = count("a"), count("b")
        for _ in range(3):
            await anext(first), await anext(second)
        await first.aclose()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(second), 0.05)
    by_id = {node.id: node for node in book.nodes()}
    for node in book.nodes(name="echo"):
        assert by_id[by_id[node.caller].caller].action["arguments"]["name"] == node.result[0]
    assert sorted((node.status, node.result) for node in book.nodes(name="count")) == [
        ("cancelled", ["a0", "a1", "a2"]),
        ("cancelled", ["b0", "b1", "b2"]),
    ]


def test_a_stream_that_outlives_its_run_is_kept_whole(book):
    @ledger.skill
    def count():
        yield from range(3)

    with ledger.run("task"):
        next(numbers := count())
    assert (book.node("count").status, book.node("count").result) == ("cancelled", [0])
    assert list(numbers) == [1, 2]
    assert (book.node("count").status, book.node("count").result) == ("completed", [0, 1, 2])


async def test_blocks_and_calls_that_other_code_runs(book, mode):
    with mode():
        async with ledger.skill("plan", kind="agent") as block:
            chain = begin_call("chain", {"question": "?"})
            finish_call(begin_call("model", kind="model", caller=chain), error=ValueError("no"))
            finish_call(chain, "answer")
            block.output = "planned"
    model, chain, plan = sorted(book.nodes(), key=lambda node: node.ended_at)
    assert (model.status, model.caller, chain.caller) == ("failed", chain.id, plan.id)
    assert (chain.result, plan.result, plan.kind) == ("answer", "planned", "agent")


def test_arguments_can_be_left_out(book, mode):
    with mode():
        ledger.skill("login", exclude=["pin"])(lambda user, pin: True)("ann", "4711")
        ledger.skill("private", fingerprints_only=True)(lambda text: text.upper())("diary")
    assert book.node("login").action["arguments"] == {"user": "ann"}
    assert (book.node("private").action, book.node("private").result) == (None, None)
    with ledger.open(book.url) as led:
        assert [found.name for found in led.search(fingerprint=ledger.fingerprint("DIARY"))] == ["private"]
    assert book.verify().ok


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: ledger.skill(kind="thing"),
        lambda: ledger.skill(name=""),
        lambda: ledger.skill(key="url"),
        lambda: ledger.skill(exclude=["pasword"])(lambda password: None),
        lambda: ledger.hook("after"),
        lambda: ledger.configure(sampling=2),
        lambda: ledger.run("task", at="root", resume=True),
        lambda: ledger.run("task", on_pending="skip"),
        lambda: ledger.wrap(object()),
    ],
)
def test_misuse_is_refused_at_once(book, misuse):
    with pytest.raises(ledger.InvalidInputError):
        misuse()


def test_hooks_filter_and_never_break_the_call(book, errors):
    seen = []
    ledger.hook("*", name="divide")(lambda name, event: seen.append((name, event.status, event.baggage["mail"])))
    ledger.hook("after_call", kind="model")(lambda *_: seen.append("wrong kind"))
    ledger.hook("after_call")(lambda _, event: echo("from a hook"))
    broken = ledger.hook("before_call")(lambda *_: 1 / 0)
    divide = ledger.skill("divide")(lambda by: 1 / by)
    for resume in (False, True):
        with ledger.run("task", resume=resume, baggage={"mail": "ann@example.com"}):
            assert divide(1) == 1
            with pytest.raises(ZeroDivisionError):
                divide(0)
    assert [event[:2] for event in seen] == [
        ("before_call", "running"),
        ("after_call", "completed"),
        ("before_call", "running"),
        ("on_error", "failed"),
    ]
    assert seen[0][2] == "ann@example.com"
    unhook(broken)
    echo(1)
    assert len(errors()) == 2


def test_reuse_links_and_checks(book):
    @ledger.skill
    def locate() -> Point:
        return Point([ledger.current().id], Colour.RED)

    point = locate()
    assert ledger.skill("consume")(ledger.reuse)(point.x[0]) == point
    assert ledger.reuse(book.node("consume").id, Point) == point
    assert book.node("consume").uses == point.x
    assert book.node("reuse").uses == [book.node("consume").id]
    with ledger.open(book.url) as led:
        trace = led.trace("manual")
        trace.add_node({"type": "guess"}, 1, uses=["01890000-0000-7000-8000-000000000000"])
        trace.add_node({"type": "conclude"}, 2)
    with pytest.raises(ledger.IntegrityError, match="01890000"):
        ledger.reuse("manual:002")


def test_reuse_refuses_an_output_whose_ancestor_is_damaged(book):
    with ledger.run("task"):
        ledger.skill("large")(lambda: numpy.random.default_rng(1).bytes(2_000_000))()
        echo("small")
    assert ledger.reuse("task:002") == "small"
    (pack,) = (path for path in Path(book.url, "packs").rglob("*") if path.is_file())
    pack.chmod(0o600)
    pack.write_bytes(pack.read_bytes()[:-5000] + bytes(5000))
    code = """
        import sys, ledger, pytest
        ledger.configure(sys.argv[1])
        pytest.raises(ledger.IntegrityError, ledger.reuse, "task:002")
    """
    run_python(code, book.url)
