import json
import os
import pty
import select
import subprocess
import sys

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

import ledger
from ledger.display import trace_command, trace_command_async
from ledger.display.completion import TraceCompleter


@pytest.fixture
async def asked(trace):
    await trace.add_node({"type": "design"}, "mail ada@example.org")
    await trace.add_node({"type": "ask_user", "arguments": {"message": "要优化吗？"}}, {"user_response": "yes"})
    await trace.add_node({"type": "optimise"}, "done")
    return trace


async def test_every_form_prints_json(asked, cli):
    def run(*words):
        return json.loads(cli("trace", "ta", *words, "--json").stdout)

    tree = run("-n", 1)
    assert [(node["node_id"], node["current"]) for node in tree["nodes"]] == [("node_002", False), ("node_003", True)]
    assert (tree["hidden_nodes"], tree["folded_branches"]) == (2, 0)
    assert (run("root")["focus_node"], run("001")["focus_node"]) == ("root", "node_001")
    assert run("show", "2") == run("node", "node_002") and run("show", "2")["result"] == {"user_response": "yes"}
    assert [action["tool_name"] for action in run("history")] == ["user_request", "design", "ask_user", "optimise"]
    assert [action["node_id"] for action in run("history", "002", "-n", 1)] == ["node_002"]
    forked = run("fork", "002", "--answer", "no")
    assert (forked["node_id"], forked["question"], forked["answer"]) == ("node_004", "要优化吗？", "no")


@pytest.mark.parametrize("words", [[], ["show", "1"], ["history"], ["--json"]])
async def test_the_command_line_shows_masked_values(asked, cli, words):
    output = cli("trace", "task", *words).stdout
    assert "[masked:" in output and "ada@" not in output


async def test_fork_asks_again_and_records_the_answer(asked, cli):
    result = cli("trace", "task", "fork", "002", input="不要\r\n")
    assert "要优化吗？" in result.stderr and "node_004 has the new answer" in result.stdout
    node = await asked.get_node("004")
    assert (node.parent_id, node.status, node.result["user_response"]) == ("node_001", "completed", "不要")
    assert (await asked.get_node("002")).result == {"user_response": "yes"}
    assert "node_005 is waiting" in cli("trace", "task", "fork", "002").stdout
    assert (await asked.get_node("005")).status == "waiting"


@pytest.mark.parametrize(
    ("words", "cause"),
    [("99", "no node"), ("show", "needs a node"), ("fork 1", "only an ask_user"), ("1 2", "takes"), ("-n x", "-n")],
)
async def test_bad_words_name_the_cause_and_add_nothing(asked, cli, words, cause):
    result = cli("trace", "task", *words.split())
    assert result.exit_code == 2 and cause in result.stderr
    with pytest.raises(ledger.LedgerError, match=cause):
        trace_command(asked, f"/t {words}")
    assert await asked.get_all_leaf_nodes() == ["node_003"]


async def test_another_prompt_supplies_the_answer(asked):
    def give_up(question):
        raise TimeoutError

    async def echo(question):
        return f"not {question}"

    with pytest.raises(TimeoutError):
        trace_command(asked, "/trace fork 002", ask=give_up)
    assert "node_004" in trace_command(asked, "/t fork 002", ask=lambda _: "later")
    await trace_command_async(asked, "/trace fork 002", ask=echo)
    assert (await asked.get_node(await asked.get_current_node())).result["user_response"] == "not 要优化吗？"
    assert trace_command(asked, "/t -n 1 001").plain == ledger.visualize_text(asked, "001", 1)


async def test_completion(asked):
    def offers(line):
        return [offer.text for offer in TraceCompleter(asked).get_completions(Document(line), CompleteEvent())]

    assert offers("/tr") == ["/trace"] and offers("/t h") == ["history"]
    assert offers("/trace show ") == ["node_003", "node_002", "node_001"]
    assert offers("/t fork ") == offers("/t 002") == offers("/t node 2") == ["node_002"]
    assert offers("hello ") == offers("/t root ") == []


async def test_a_piped_shell_carries_on_after_an_error(asked, cli):
    result = cli("shell", "task", input="/help\n\n/nope\n/t fork 002\nnever\n/trace history\n/quit\n/t show 1\n")
    assert result.exit_code == 2 and "no command '/nope'" in result.stderr
    assert "/trace fork ID" in result.stdout and "要优化吗？ → never" in result.stdout and "Result" not in result.stdout
    assert cli("shell", "task", input="/t\n").exit_code == 0


def test_the_shell_on_a_terminal(sqlite_url):
    trace = ledger.TraceSystem("task", sqlite_url)
    trace.initialize()
    trace.add_node({"type": "ask_user", "message": "Go on?"}, {"user_response": "yes"})
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ledger", "--ledger", str(sqlite_url), "shell", "task"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def type_and_expect(keys, *expected):
        os.write(ours, keys.encode())
        seen = b""
        for text in expected:
            while text.encode() not in seen:
                assert select.select([ours], [], [], 60)[0], seen
                seen += os.read(ours, 4096)
            seen = seen.partition(text.encode())[2]

    shell = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    try:
        type_and_expect("", "← current", "task>")
        type_and_expect("/t fork 001\r", "Go on?", "answer>")
        type_and_expect("\x03", "task>")
        type_and_expect("/t fork 001\r", "Go on?", "answer>")
        type_and_expect("no\r", "node_002 has the new answer", "task>")
        type_and_expect("\x04")
        assert shell.wait(60) == 0
    finally:
        shell.kill()
        os.close(ours)
        os.close(theirs)
    assert trace.get_node("002").result["user_response"] == "no"
