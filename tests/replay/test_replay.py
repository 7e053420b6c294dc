import asyncio
import dataclasses
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

import ledger
from ledger import ReplayError
from ledger.recording import Pause

ran = []


@pytest.fixture(autouse=True)
def forget_what_ran():
    ran.clear()


@ledger.skill
def step(name):
    ran.append(name)
    return f"{name}:{len(ran)}"


class Refused(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code} {reason}")
        self.code = code


def leaves(run):
    return run.trace.get_all_leaf_nodes()


def test_recorded_calls_return_at_once_and_then_it_runs_live(any_book):
    with ledger.run("task", resume=True) as run:
        first = [step("a"), step("a"), step("b")]
        assert run.head == "node_003"
    with ledger.run("task", resume=True) as run:
        assert (step("a"), run.head) == (first[0], "node_001")
        assert [step(name="a"), step("b")] == first[1:]
        step("c")
    assert (ran, run.replayed, run.head, leaves(run)) == (["a", "a", "b", "c"], 3, "node_004", ["node_004"])
    assert any_book.verify().ok


def test_a_run_without_resume_carries_on_and_is_resumed_by_itself(book):
    with ledger.run("task"):
        step("a")
    with ledger.run("task") as run:
        second = step("a")
    with ledger.run("task", resume=True):
        assert step("a") == second
    assert (ran, run.trace.get_path_to_node(run.head)) == (["a", "a"], ["root", "node_001", "node_002"])


def test_replaying_a_call_consumes_those_inside_it_and_any_node_is_a_resume_point(book):
    outer = ledger.skill("outer")(lambda: [step("a"), step("b")])
    agent = ledger.skill("agent")(lambda: [*outer(), step("c")])
    with ledger.run("task"):
        first = agent()
    with ledger.run("task", resume=True, strict=True):
        assert agent() == first
    with ledger.run("task", resume="node_001") as run:
        second = agent()
    with ledger.run("task", resume=True):
        assert agent() == second
    assert (ran, second[0], len(leaves(run))) == (["a", "b", "c", "b", "c"], first[0], 2)


def test_a_handled_error_is_raised_again_and_the_fatal_one_is_tried_live(book):
    broken = {"first", "second"}

    @ledger.skill
    def fetch(name):
        ran.append(name)
        if name in broken:
            raise Refused(429, reason=name)

    @ledger.skill
    def agent():
        try:
            fetch("first")
        except Refused as error:
            assert (error.code, str(error)) == (429, "429 first")
            try:
                fetch("second")
            except Refused:
                step("clean up")
                raise
        return step("last")

    for _ in range(2):
        with pytest.raises(Refused, match="second"), ledger.run("task", resume=True):
            agent()
    with pytest.raises(Refused, match="second"), ledger.run("task", strict=True):
        agent()
    broken.clear()
    for _ in range(2):
        with ledger.run("task", resume=True):
            agent()
    assert ran == ["first", "second", "clean up", "second", "second", "last"]


def test_a_failure_that_was_wrapped_is_tried_live(book):
    parse = ledger.skill("parse")(lambda: json.loads("1" if ran else ""))
    with pytest.raises(RuntimeError), ledger.run("task"):
        try:
            parse()
        except json.JSONDecodeError:
            raise RuntimeError from None
    ran.append("mended")
    with ledger.run("task", resume=True):
        assert parse() == 1


@pytest.mark.parametrize(
    ("options", "on_pending"), [({}, "retry"), ({"idempotent": True}, "raise"), ({"kind": "model"}, "raise")]
)
def test_an_interrupted_call_has_an_unknown_outcome(book, options, on_pending):
    def charge():
        ran.append("charge")
        if len(ran) == 1:
            raise KeyboardInterrupt

    agent = ledger.skill("agent")(lambda **options: None)
    with pytest.raises(KeyboardInterrupt), ledger.run("task"):
        agent(), ledger.skill(charge)()
    for _ in range(2):
        with pytest.raises(ReplayError, match="outcome is unknown"), ledger.run("task", resume=True):
            agent(), ledger.skill(charge)()
    with pytest.raises(ReplayError, match="has charge"), ledger.run("task", resume=True):
        agent(), step("something else")
    with ledger.run("task", resume=True, on_pending=on_pending):
        agent(), ledger.skill(**options)(charge)()
    assert ran == ["charge", "charge"]


def test_a_different_call_raises_or_forks(book):
    with ledger.run("task"):
        step("a"), step("mail ann@example.com"), step("c")
    with pytest.raises(ReplayError) as caught, ledger.run("task", resume=True) as run:
        step("a"), step("other")
    assert '-    "name": "mail [masked:email' in str(caught.value) and '+    "name": "other"' in str(caught.value)
    assert (run.divergence.after, run.divergence.node_id, len(ran)) == ("node_001", "node_002", 3)
    for options in ({"on_mismatch": "fork"}, {}):
        with ledger.run("task", resume=True, **options) as run:
            step("a"), step("other"), step("c")
    assert ran[3:] == ["other", "c"]
    assert run.trace.get_path_to_node(run.head) == ["root", "node_001", "node_004", "node_005"]


def test_a_call_that_was_passed_over_is_not_expected_again(book):
    with ledger.run("task"):
        step("a"), step("b")
    for options in ({"on_mismatch": "fork"}, {}):
        with ledger.run("task", resume=True, **options):
            step("b"), step("c")
            if not options:
                step("d")
    assert ran == ["a", "b", "c", "d"]


def test_a_changed_caller_of_finished_calls_is_a_mismatch(book):
    agent = ledger.skill("agent")(lambda goal: [step("send"), 1 / 0])
    with pytest.raises(ZeroDivisionError), ledger.run("task"):
        agent("one")
    with pytest.raises(ReplayError, match="two"), ledger.run("task", resume=True):
        agent("two")
    assert ran == ["send"]


def test_strict_replay_runs_and_writes_nothing(book):
    with pytest.raises(ReplayError, match="no task"), ledger.run("task", resume=True, strict=True):
        pass
    with ledger.run("task"):
        step("a"), step("b")
    events = book.verify().events
    for names, message in ((["a", "b", "c"], "no such call"), (["a"], "ended"), (["x"], "called step")):
        with pytest.raises(ReplayError, match=message), ledger.run("task", resume=True, strict=True):
            list(map(step, names))
    with pytest.raises(ReplayError, match="version 2"), ledger.run("task", resume=True, strict=True):
        ledger.skill("step", version=2)(lambda name: ran.append(name))("a")
    assert (ran, book.verify().events) == (["a", "b"], events)


async def test_parallel_calls_return_in_their_recorded_order(book):
    tickets = count()

    @ledger.skill
    async def draw():
        ticket = next(tickets)
        await asyncio.sleep(0.03 * (3 - ticket))
        return ticket

    async def agent():
        order = []

        async def one(number):
            order.append((number, await draw()))

        await asyncio.gather(*map(one, range(3)))
        return order, step(order)

    async with ledger.run("task") as run:
        first = await agent()
        assert (await run.trace.get_node("node_001")).overlapped
    async with ledger.run("task", strict=True):
        assert await agent() == first


async def test_a_branch_may_run_out_of_record_before_another_begins(book):
    @ledger.skill
    async def work(name):
        ran.append(name)

    async def branch(names, delay):
        await asyncio.sleep(delay)
        for name in names:
            await work(name)

    async with ledger.run("task"):
        await asyncio.gather(branch("a", 0), branch("xy", 0))
    async with ledger.run("task", resume=True):
        await asyncio.gather(branch("ab", 0), branch("xyz", 0.05))
    assert sorted(ran) == list("abxyz")


def test_threads_replay(book):
    slow = ledger.skill("slow")(lambda number: time.sleep(0.002 * (number % 4)) or step(number))
    outcomes = []
    for workers, numbers in ((4, 12), (2, 16)):
        with ledger.run("task", resume=True), ThreadPoolExecutor(workers) as pool:
            outcomes.append(list(pool.map(slow, range(numbers))))
    assert (outcomes[1][:12], sorted(ran)) == (outcomes[0], list(range(16)))


async def test_a_handled_timeout_happens_again_without_the_call(book):
    @ledger.skill
    async def hang():
        ran.append("hang")
        await asyncio.Event().wait()

    for _ in range(2):
        async with ledger.run("task", resume=True):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(hang(), 0.3)
    assert ran == ["hang"]


async def test_streams_replay(book):
    @ledger.skill
    def words():
        ran.append("words")
        yield from ["a", "b", "c"]
        return 3

    @ledger.skill
    async def numbers():
        ran.append("numbers")
        yield 1
        raise KeyError("end")

    def relay():
        yield (yield from words())

    async def agent():
        seen = [step(word) for word in relay()]
        with suppress(KeyError):
            async for number in numbers():
                seen.append(number)
        return [*seen, next(words())]

    async with ledger.run("task"):
        first = await agent()
    async with ledger.run("task", resume=True):
        assert await agent() == first
    assert ran == ["words", "a", "b", "c", 3, "numbers", "words"]


def test_blocks_are_entered_again_but_not_recorded_again(book):
    for names in ("a", "ab"):
        with ledger.run("task", resume=True), ledger.skill("plan"):
            list(map(step, names))
    assert [node.name for node in book.nodes()] == ["plan", "step", "step"]
    assert {node.caller for node in book.nodes(name="step")} == {book.node("plan").id}


def test_one_question_forked_two_ways(book):
    @ledger.skill
    def ask_user(question):
        raise Pause(question)

    agent = ledger.skill("agent")(lambda: [step("draft"), step(ask_user("ship it?"))])
    with pytest.raises(Pause), ledger.run("task") as run:
        agent()
    assert book.statuses(name="ask_user") == [("ask_user", "waiting")]
    heads = []
    for answer in ("yes", "no"):
        run.trace.update_node_result(run.trace.fork_ask_user("node_002"), answer)
        with ledger.run("task", resume=True) as resumed:
            agent()
        heads.append(resumed.head)
    assert ran == ["draft", "yes", "no"]
    assert leaves(run) == ["node_003", *heads]
    assert run.trace.get_node("node_002").status == "waiting"


def test_classes_come_back_through_annotations_or_raise_clearly(book):
    def define(name):
        kind = dataclasses.make_dataclass(name, ["size"])

        def measure():
            return [kind(3)]

        measure.__annotations__["return"] = list[kind]
        return kind, ledger.skill(measure)

    with ledger.run("task"):
        define("Box")[1]()
    with ledger.run("task", resume=True):
        kind, measure = define("Box")
        assert measure() == [kind(3)]
    with pytest.raises(ReplayError, match=r"Box.*renamed"), ledger.run("task", resume=True):
        define("Crate")[1]()


def test_values_with_no_exact_form(book):
    def fetch(client, url):
        return ran.append(url)

    def connect():
        return object()

    for options, function, arguments, message in (
        ({"key": lambda client, url: url}, fetch, (object(), "/a"), "ignore="),
        ({"exclude": ["client"]}, fetch, (object(), "/a"), "ignore="),
        ({"ignore": ["client"]}, fetch, (object(), "/a"), "ignore="),
        ({"idempotent": True}, connect, (), "idempotent"),
    ):
        task = next(iter(options))
        with ledger.run("plain"):
            ledger.skill(function)(*arguments)
        with pytest.raises(ReplayError, match=message), ledger.run("plain", resume=True):
            ledger.skill(function)(*arguments)
        for _ in range(2):
            with ledger.run(task, resume=True) as run:
                ledger.skill(**options)(function)(*arguments)
        assert run.head == "node_001"
    assert len(ran) == 6


def test_masking_changes_neither_a_match_nor_a_result(book):
    with ledger.run("ann@example.com"):
        first = step("bob@example.com order 4711")
    ledger.configure(book.url, masking=ledger.MaskingRules({"order": r"\d{4}"}, personal=False))
    with ledger.run("ann@example.com", strict=True):
        assert step("bob@example.com order 4711") == first


def test_several_runs_can_be_replayed_as_one(book):
    turns = [["a", "b"], ["c", "b"], ["d"]]
    recorded = []
    for turn in turns:
        with ledger.run("task"):
            recorded += map(step, turn)
    with pytest.raises(ReplayError, match="ended"), ledger.run("task", strict=True):
        list(map(step, "ab"))
    with pytest.raises(ReplayError, match="node_003"), ledger.run("task", resume=True):
        list(map(step, "abx"))
    for _ in range(2):
        with ledger.run("task", resume=True):
            assert list(map(step, "abcbde"))[:5] == recorded
    assert ran == list("abcbde")


def test_an_interrupted_model_call_may_give_way_to_another(book):
    @ledger.skill(kind="model")
    def ask(prompt):
        if prompt == "old":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ledger.run("task"):
        ask("old")
    for _ in range(2):
        with ledger.run("task", resume=True) as run:
            ask("new")
    assert (run.replayed, run.divergence) == (1, None)


def test_two_attempts_at_one_pending_call_both_keep_their_results(book):
    with ledger.run("task"):
        ledger.recording.begin_call("upload")
    with pytest.raises(ledger.RunConflictError), ledger.run("task", resume=True):
        call = ledger.recording.begin_call("upload")
        with ledger.run("task", resume=True) as second:
            ledger.recording.finish_call(ledger.recording.begin_call("upload"), "second")
        ledger.recording.finish_call(call, "first")
    assert second.trace.get_node(second.head).result == "second"
    assert [node.result for node in book.nodes()] == ["second", "first"]
    assert book.verify().ok
