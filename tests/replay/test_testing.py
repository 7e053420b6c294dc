"""Forks with another prompt, skills that run live against their record, and replays from a file."""

import asyncio
import dataclasses
import datetime
import json
import os
import subprocess
import sys
from contextlib import suppress

import pytest

import ledger
from tests.support import run_python

ran = []


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    ran.clear()
    monkeypatch.chdir(tmp_path)


@ledger.skill(kind="model")
def reply(messages: list) -> str:
    ran.append(messages[0])
    return f"reply {len(ran)}"


class Agent:
    def __init__(self, prompt):
        self.messages = [prompt]

    @ledger.skill(kind="agent")
    def turn(self):
        self.messages.append(reply(self.messages))


@ledger.skill
def extend(messages):
    messages.append(reply(messages))


@pytest.mark.parametrize("style", ["plain", "method", "argument"])
def test_a_fork_with_another_prompt_pays_only_for_the_later_steps(book, style):
    def program(prompt):
        agent = Agent(prompt)
        steps = {
            "plain": lambda: agent.messages.append(reply(agent.messages)),
            "method": agent.turn,
            "argument": lambda: extend(agent.messages),
        }
        for _ in range(3):
            steps[style]()
        return agent.messages

    with ledger.run("task"):
        program("old")
    for resume in ("node_002" if style == "plain" else "node_004", True):
        with ledger.run("task", resume=resume, on_mismatch="replay") as run:
            assert program("new") == ["new", "reply 1", "reply 2", "reply 4"]
        assert '"new"' in run.divergence.difference
    assert ran == ["old", "old", "old", "new"]


def test_another_skill_is_still_a_mismatch_when_replaying_by_order(book):
    with ledger.run("task"):
        reply(["a"])
    with pytest.raises(ledger.ReplayError), ledger.run("task", resume=True, on_mismatch="replay"):
        extend(["a"])


def from_ledger(book, **options):
    return ledger.run("task", strict=True, **options)


def from_file(book, **options):
    with ledger.open(book.url) as led:
        led.export_to("task", "jsonl", "run.jsonl")
    return ledger.replay("run.jsonl", **options)


@pytest.mark.parametrize("replaying", [from_ledger, from_file])
def test_a_live_skill_runs_and_is_compared(book, replaying):
    def program(parse):
        with suppress(Exception):  # As frameworks do.
            return ledger.skill("parse")(parse)(reply(["hi"]))

    def broken(text):
        raise ValueError("broken")

    with ledger.run("task"):
        program(lambda text: text.upper())
    with replaying(book, live=["tool"]) as run:
        assert program(lambda text: ran.append("parsed") or text.upper()) == "REPLY 1"
    assert (ran, run.replayed) == (["hi", "parsed"], 1)
    for parse, shown in ((lambda text: text.title(), r'-.*"REPLY 1"\n\+.*"Reply 1"'), (broken, r'\+.*"broken"')):
        with pytest.raises(ledger.ReplayError, match=shown), replaying(book, live=["parse"]):
            program(parse)
    with pytest.raises(ledger.InvalidInputError, match="prase"), replaying(book, live=["prase"]):
        pass
    assert len(book.nodes()) == 2


@pytest.mark.parametrize("replaying", [from_ledger, from_file])
def test_a_live_skill_must_make_the_calls_that_it_made(book, replaying):
    with ledger.run("task"):
        ledger.skill("outer")(lambda: reply(["hi"]))()
    with replaying(book, live=["outer"]):
        assert ledger.skill("outer")(lambda: reply(["hi"]))() == "reply 1"
    with pytest.raises(ledger.ReplayError, match="record has reply"), replaying(book, live=["outer"]):
        ledger.skill("outer")(lambda: "reply 1")()
    assert ran == ["hi"]


@dataclasses.dataclass
class Person:
    address: str
    born: datetime.date


@ledger.skill
async def look_up(address: str) -> Person:
    ran.append(address)
    await asyncio.sleep(0.01 * address.startswith("ann"))
    if address == "nobody":
        raise KeyError(address)
    return Person(address, datetime.date(2000, 1, len(address)))


async def office(first="ann@example.com"):
    people = await asyncio.gather(look_up(first), look_up("robert@example.com"))
    with suppress(KeyError):
        await look_up("nobody")
    Agent(people[0].address).turn()
    return people


async def test_a_file_replays_with_no_key_and_keeps_its_masks(book, home, monkeypatch, tmp_path):
    async with ledger.run("task"):
        await office()
    async with ledger.open(book.url) as led:
        await led.export_to("task", "jsonl", "run.jsonl")
        text = (tmp_path / "run.jsonl").read_text()
        assert text == await led.export("task", "jsonl")
    (tmp_path / "run.jsonl").write_text("\ufeff" + text.replace("\n", "\r\n\r\n"))
    ledger.configure()
    monkeypatch.setenv("NODELEDGER_HOME", "elsewhere")
    ran.clear()
    async with ledger.replay("run.jsonl") as run:
        ann, robert = await office()
    assert (ann.born.day, robert.born.day, ann.address[:14], run.replayed) == (15, 18, "[masked:email:", 4)
    with pytest.raises(ledger.ReplayError, match="somebody"):
        async with ledger.replay("run.jsonl"):
            await office("somebody")
    assert "example.com" not in text and ran == [] and not {"elsewhere", ".ledger"} & set(os.listdir())


def test_the_file_of_a_run_that_failed_and_was_resumed(book):
    def program(mended):
        reply(["a"])
        for _ in range(2):
            with suppress(ZeroDivisionError):
                return ledger.skill("divide")(lambda: 1 / mended)()
        raise RuntimeError

    with suppress(RuntimeError), ledger.run("task"):
        program(0)
    with ledger.run("task", resume=True):
        program(1)
    with from_file(book):
        assert program(0) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [], "empty|no first line"),
        (lambda lines: lines[1:], "no first line"),
        (lambda lines: lines[:1], "not as it was exported"),
        (lambda lines: [lines[0], lines[1][:40]], "line 2"),
        (lambda lines: [lines[0].replace('"version": 1', '"version": 9')], "later release"),
    ],
)
def test_a_damaged_file_is_refused(book, tmp_path, change, message):
    with ledger.run("task"):
        reply(["a"])
    replaying = from_file(book)
    (tmp_path / "run.jsonl").write_text("\n".join(change((tmp_path / "run.jsonl").read_text().splitlines())))
    with pytest.raises(ledger.LedgerError, match=message), replaying:
        pass


def test_the_file_is_imported_with_its_tree_callers_and_values(book, tmp_path):
    with ledger.run("task") as run:
        asyncio.run(office())
    run.trace.switch_node("node_002")
    run.trace.add_node({"type": "other", "arguments": {}})
    run.trace.switch_node("node_005")
    from_file(book)
    with ledger.open(tmp_path / "other") as led:
        assert [led.import_files("run.jsonl")[0].added for _ in range(2)] == [6, 0]
        again = [json.loads(line) for line in led.export("task", "jsonl").splitlines()]
    first = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    for field in ("node_id", "parent_id", "name", "kind", "status", "action", "result", "started_at"):
        assert [line[field] for line in again[1:]] == [line[field] for line in first[1:]], field
    assert (again[4]["caller"], again[0]["replay"]["head"]) == (again[5]["id"], "node_005")


@pytest.mark.parametrize("first", ["import ledger.replay.runs", "ledger.run", "ledger.replay"])
def test_the_function_is_not_hidden_by_the_package_of_its_name(first):
    run_python(f"import ledger; {first}; ledger.run; assert ledger.replay.__name__ == 'replay'")


SUITE = """
import pytest, ledger

@ledger.skill(kind="model")
def ask(question):
    open("paid", "a").write("x")
    return question.upper()

@pytest.mark.ledger
def test_blocking():
    assert ask("a") == "A"

@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.ledger
async def test_async(anyio_backend):
    assert ask("b") == "B"
"""


def test_the_plugin_records_only_on_request(tmp_path):
    def outcome(*options, **settings):
        plugins = ["-p", "ledger.integrations.pytest_plugin", "-p", "anyio.pytest_plugin"]
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CI": "1", "PYTEST_ADDOPTS": ""} | settings
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *plugins, *options], env=environment, capture_output=True
        )
        return done.returncode, (tmp_path / "paid").read_text()

    (tmp_path / "test_it.py").write_text(SUITE)
    (tmp_path / "paid").touch()
    assert outcome() == (1, "")
    assert outcome(PYTEST_ADDOPTS="--ledger-record=new") == (4, "")
    assert outcome("--ledger-record=new") == (0, "xx")
    assert outcome() == (0, "xx")
    assert sorted(os.listdir("runs/test_it")) == ["test_async[asyncio].jsonl", "test_blocking.jsonl"]
