import asyncio
import getpass
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from click.testing import CliRunner

import ledger
from ledger.cli import cli
from ledger.values.answers import describe_type

KILLED = """
import os, ledger

@ledger.skill
def charge(cents) -> int:
    os.kill(os.getpid(), 9)

@ledger.skill
def checkout():
    return charge(5) + 1

with ledger.run("t", resume=True), ledger.skill("order"):
    ledger.skill(name="plan")(lambda: 1)()
    print(checkout())
"""


@ledger.skill(version="2")
def approve(question):
    raise ledger.Pause(question)


@ledger.skill
def release():
    return approve("Ship it?")


@pytest.fixture
def led(tmp_path, monkeypatch):
    monkeypatch.setenv("NODELEDGER_URL", str(tmp_path / "ledger"))
    with ledger.open() as opened:
        yield opened


def attempt(program=release):
    with suppress(ledger.Pause, KeyboardInterrupt), ledger.run("t", resume=True):
        return program()
    return "stopped"


def run_killed():
    return subprocess.run([sys.executable, "-c", KILLED], capture_output=True, text=True, env=os.environ, check=False)


def names(led):
    return [each.name for each in led.waiting()]


def test_only_the_innermost_question_is_listed_and_only_once(led):
    assert attempt() == attempt() == "stopped"
    assert names(led) == ["approve"]
    with pytest.raises(ledger.InvalidNodeStateError, match="only stopped because"):
        led.answer("t:002", "yes")
    answered = led.answer("t:001", "yes")  # The first time that it was asked.
    assert (answered.result, answered.result_changed_by, answered.error) == ("yes", getpass.getuser(), None)
    assert names(led) == []
    assert attempt() == "yes"
    assert names(led) == []


def test_of_answers_that_race_one_is_given(led):
    attempt()

    def give(name):
        with suppress(ledger.InvalidNodeStateError):
            return led.answer("t:001", name, by=name).result

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(give, "abcdef"))
    assert attempt() == led.get_node("t:001").result_changed_by == winner


def test_a_fork_is_another_answer_to_the_same_call(led):
    attempt()
    led.answer("t:001", "yes")
    assert attempt() == "yes"
    with pytest.raises(ledger.InvalidNodeStateError, match="already answered"):
        led.answer("t:001", "no")
    forked, first = led.answer("t:001", "no", fork=True), led.get_node("t:001")
    assert (forked.parent_id, forked.caller, forked.version, first.result) == ("root", first.caller, "2", "yes")
    assert attempt() == "no"
    again = led.find_trace("t").fork_ask_user("001")
    assert [each.node_id for each in led.waiting()] == [again]


def test_a_caller_that_then_asks_for_itself_is_listed(led):
    @ledger.skill
    def twice():
        raise ledger.Pause(approve("First?"))

    attempt(twice)
    led.answer("t:001", "Second?")
    attempt(twice)
    assert names(led) == ["twice"]


def test_a_killed_call_is_settled_by_its_result(led):
    run_killed()
    (call,) = led.waiting()
    assert (call.name, call.node_id) == ("charge", None)
    node = led.answer(call.reference, 41, by="ops")
    assert (node.id, node.parent_id, node.duration_ms, node.result_changed_by) == (call.id, "node_001", None, "ops")
    assert names(led) == []
    with pytest.raises(ledger.InvalidNodeStateError, match="already answered"):
        led.answer(call.reference, 1)
    assert run_killed().stdout == "42\n"
    assert led.verify().ok


def test_settling_a_call_of_another_branch_leaves_the_current_one_alone(led):
    run_killed()
    trace = led.find_trace("t")
    trace.switch_node("root")
    elsewhere = trace.add_node({"type": "other"}, 1)
    assert led.answer(led.waiting()[0].reference, 41).parent_id == "node_001"
    assert led.find_trace("t").get_current_node() == elsewhere


def test_an_interrupted_call_is_of_unknown_outcome_and_a_timed_out_one_is_not(led):
    @ledger.skill
    async def slow():
        await asyncio.sleep(5)

    @ledger.skill
    def deploy():
        raise KeyboardInterrupt

    async def impatient():
        async with ledger.run("other"):
            with suppress(TimeoutError):
                await asyncio.wait_for(slow(), 0.05)

    asyncio.run(impatient())
    attempt(deploy)
    assert names(led) == ["deploy"]
    led.answer("t:001", "done")
    assert (attempt(deploy), names(led)) == ("done", [])


def test_a_misfit_is_refused_before_anything_is_written(led):
    trace = led.trace("t")
    trace.add_node({"type": "confirm"}, status="waiting", context={"answer_schema": describe_type(bool)})
    before = led.checkpoint()
    with pytest.raises(ledger.InvalidInputError, match="type bool: expected yes or no"):
        led.answer("t:001", "perhaps")
    assert led.checkpoint() == before
    assert led.answer("t:001", "No").result is False


def test_a_call_with_a_known_outcome_takes_no_answer(led):
    led.trace("t").add_node({"type": "sum"}, 3)
    for fork in (False, True):
        with pytest.raises(ledger.InvalidNodeStateError, match="outcome is known"):
            led.answer("t:001", 4, fork=fork)


def test_a_later_update_is_not_credited_to_whoever_answered(led):
    attempt()
    answered = led.answer("t:001", "yes", by="ops")
    led.find_trace("t").update_node_result("001", "no")
    node = led.get_node("t:001")
    assert node.result_changed_by is None and node.result_changed_at > answered.result_changed_at


def command(*words):
    result = CliRunner().invoke(cli, words)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in words else result.stdout


def test_every_report_shows_a_killed_call(led):
    run_killed()
    assert "3 unfinished" in command("tasks") and command("tasks", "--json")[0]["unfinished"] == 3
    assert [call["name"] for call in command("trace", "t", "--json")["unfinished"]] == ["order", "checkout", "charge"]
    assert "charge  cents=5" in command("trace", "t")
    assert command("why", "t", "--json")["origin"]["name"] == "charge"
    assert command("search", "--status", "pending").count("unfinished") == 3
    assert '{"cents": 5}' in command("waiting")
    command("answer", command("waiting", "--json")[0]["id"], "-41", "--parse")
    assert run_killed().stdout == "-40\n"
    assert "unfinished" not in command("tasks") + command("trace", "t")
    assert command("waiting") == "Nothing is waiting.\n"


def test_every_view_says_who_answered(led):
    attempt()
    assert "Ship it?" in command("waiting")
    command("answer", "t:001", "yes", "--by", "release-team")
    assert "set by release-team at" in command("trace", "t")
    assert "set by release-team at" in command("trace", "t", "show", "001")
    for form in ("jsonl", "atif", "otlp"):
        assert "release-team" in command("export", "t", "--format", form)
    assert "result set afterwards" in command("export", "t", "--format", "mermaid")
    command("trace", "t", "fork", "001", "--answer", "no")
    assert attempt() == "no"


def test_a_call_that_another_replaced_is_not_listed(led):
    def interrupted():
        raise KeyboardInterrupt

    attempt(ledger.skill(name="deploy")(interrupted))
    assert names(led) == ["deploy"]
    with ledger.run("t", resume=True, on_mismatch="fork"):
        ledger.skill(name="roll_back")(lambda: 1)()
    assert names(led) == []
