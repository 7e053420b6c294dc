"""What each program writes, and what its records are taken to mean."""

import json

import pytest

from tests.formats.transcripts import (
    chat,
    claude,
    claude_session,
    codex,
    codex_call,
    codex_turn,
    cursor_session,
    gemini,
    gemini_session,
    lines,
    otlp,
    read,
    resolver_output,
    span,
)

META = codex("session_meta", id="s")


def tokens(found):
    return [node.metrics["total_tokens"] for node in found.nodes if "total_tokens" in node.metrics]


def prompts_on_path(found):
    by_key, node, prompts = {node.key: node for node in found.nodes}, found.nodes[-1], []
    while node:
        prompts[:0] = [node.arguments["content"]] if node.name == "user" else []
        node = by_key.get(node.parent)
    return prompts


def test_codex_rolls_back_turns_that_are_marked_in_either_way_or_both():
    both = [*codex_turn("two")[:3], codex("event_msg", type="user_message", message="two")]
    rollback = codex("event_msg", type="thread_rolled_back", num_turns=2)
    found = read(lines(META, *codex_turn("one"), *both, *codex_turn("three"), rollback, *codex_turn("four")))
    assert prompts_on_path(found) == ["one", "four"]


def test_codex_usage_counts_once_whichever_lines_give_it():
    only_record, only_event = codex_turn("b", tokens=200)[:-1], codex_turn("c", tokens=400, total=700)
    del only_event[-2]
    compacted = {
        "last_token_usage": {"input_tokens": 0, "total_tokens": 5000},
        "total_token_usage": {"total_tokens": 1},
    }
    idle = [codex("event_msg", type="token_count", info=info) for info in (None, compacted)]
    found = read(lines(META, *codex_turn("a"), *only_record, *only_event, *idle))
    assert tokens(found) == [100, 200, 400]
    assert [node.context["response_id"] for node in found.nodes if node.metrics][:2] == ["resp_a", "resp_b"]
    assert not [node for node in found.nodes if node.name.startswith("token_")]


def test_a_codex_reply_with_no_id_is_the_same_request_only_in_a_copy_of_its_thread():
    def ids(*headers):
        turn = [line for line in codex_turn("a") if line["type"] != "token_usage_record"]
        return [node.context["response_id"] for node in read(lines(*headers, *turn)).nodes if node.metrics]

    fork = codex("session_meta", id="f", forked_from_id="s")
    assert ids(META) == ids(fork, META) == ids(codex("session_meta", id="ff", forked_from_id="f"), fork, META)
    assert ids(META) != ids(codex("session_meta", id="unrelated"))


def test_a_codex_sub_agent_does_not_pay_for_the_history_that_it_was_given():
    turns = [*codex_turn("given"), *codex_turn("own", tokens=30, total=130)]
    header = codex("session_meta", 0, id="child", subagent_history_start_ordinal=7)
    assert tokens(read(lines(header, *(line | {"ordinal": n} for n, line in enumerate(turns, 1))))) == [30]


@pytest.mark.parametrize(
    ("output", "event", "status"),
    [
        ("Exit code: 2\nWall time: 0 seconds\nOutput:\nno", None, "failed"),
        ("Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 1\nOutput:\n", None, "failed"),
        ([{"type": "input_text", "text": "Exit code: -1\nOutput:\n"}], None, "failed"),
        ("Exit code: 0\nOutput:\nExit code: 2", None, "completed"),
        ("Process running with session ID 4\nOutput:\nProcess exited with code 1", None, "completed"),
        ("no", {"type": "exec_command_end", "call_id": "c", "exit_code": 3}, "failed"),
        ("no", {"type": "item_completed", "item": {"type": "FileChange", "id": "c", "status": "declined"}}, "failed"),
        ("no", {"type": "mcp_tool_call_end", "call_id": "c", "result": {"Ok": {"isError": True}}}, "failed"),
        ("ok", {"type": "patch_apply_end", "call_id": "c", "success": True}, "completed"),
    ],
)
def test_a_codex_call_has_the_status_that_codex_gives(output, event, status):
    found = read(lines(META, *codex_call("c", "shell", output, *filter(None, [event]))))
    assert [node.status for node in found.tools] == [status]
    assert sum(node.status == "failed" for node in found.nodes) == (status == "failed")


@pytest.mark.parametrize("output", [[], [{"type": "message", "role": "assistant", "content": "Half"}]])
def test_a_response_that_says_it_failed_did(output):
    body = {"object": "response", "id": "resp_1", "status": "failed", "error": {"message": "boom"}, "output": output}
    [reply] = read(body).nodes
    assert (reply.kind, reply.status, reply.error, reply.context["response_id"]) == (
        "model",
        "failed",
        "boom",
        "resp_1",
    )


def test_gemini_gives_one_node_for_a_message_however_often_it_is_written():
    found = read(lines(*gemini_session()))
    _, _, reply, *calls = found.nodes
    assert reply.result == {"content": "Reading.", "reasoning": "Plan: Read."}
    counts = {"input_tokens": 100, "output_tokens": 15, "total_tokens": 115, "cached_tokens": 40, "reasoning_tokens": 5}
    assert (reply.metrics, reply.context["model"]) == (counts, "gemini-x")
    assert [(node.name, node.status) for node in calls] == [
        ("read_file", "completed"),
        ("run_shell_command", "failed"),
        ("replace", "cancelled"),
    ]
    assert calls[0].result == "oak"


def test_a_gemini_document_gives_the_nodes_of_the_lines_that_it_is_migrated_to():
    header, changes, prompt, *_, reply, _ = gemini_session()
    document = read(header | {"messages": [*changes["$set"]["messages"], prompt, reply]})
    assert [node.key for node in document.nodes] == [node.key for node in read(lines(*gemini_session())).nodes]


def test_a_gemini_rewind_forks():
    later = [gemini("u2", "user", "undone"), {"$rewindTo": "u2"}, gemini("u3", "user", "kept")]
    assert prompts_on_path(read(lines(*gemini_session(), *later)))[1:] == ["List the trees.", "kept"]


def test_cursor_claims_no_result_or_time_that_it_was_not_given():
    prompt, reply, call, ended = read(lines(*cursor_session())).nodes
    assert (prompt.start, reply.start) == (1_787_601_660_000_000, None)  # 2026-08-24T20:01Z
    assert (call.name, call.arguments, call.status) == ("Task", {"prompt": "look"}, "pending")
    assert (ended.status, ended.error) == ("failed", "usage limit")


def test_the_openhands_resolver_pairs_its_flat_events_by_order():
    crashed = resolver_output(9) | {"history": [], "metrics": None, "error": "Agent failed to run"}
    found = read(lines(resolver_output(), resolver_output(8), crashed))
    assert len({node.task.identity for node in found.nodes}) == 3
    nodes = [node for node in found.nodes if node.task.name == "o__r-7"]
    assert [node.name for node in nodes] == ["system", "user", "assistant", "run", "assistant", "read", "assistant"]
    assert [(n.result, n.status) for n in found.tools[:2]] == [("1 failed", "failed"), ("x = 1", "completed")]
    assert nodes[2].result == {"content": "Test first."}
    assert nodes[2].metrics == {"input_tokens": 90, "output_tokens": 10, "total_tokens": 100, "cost_usd": 0.25}
    assert (found.nodes[-1].status, found.nodes[-1].error) == ("failed", "Agent failed to run")


def test_openhands_replies_take_as_long_as_its_metrics_say(samples):
    content = (samples / "openhands/v0-multi-swe-bench-line2.jsonl").read_bytes()
    stated = {each["response_id"]: each["latency"] for each in json.loads(content)["metrics"]["response_latencies"]}
    timed = {
        n.context["response_id"]: (n.end - n.start) / 1e6 for n in read(content).nodes if "response_id" in n.context
    }
    assert len(timed) > 20 and timed == pytest.approx({each: stated[each] for each in timed}, abs=1e-5)


def test_swe_agent_gives_its_totals_and_how_it_ended(samples):
    run = json.loads((samples / "swe-agent/pydicom-1458.traj").read_bytes())
    run["info"]["exit_status"] = "exit_cost"
    found = read(run)
    assert (tokens(found), sum(node.metrics.get("cost_usd", 0) for node in found.nodes)) == ([122612 + 1369], 1.26719)
    assert (found.nodes[-1].status, found.nodes[-1].error) == ("failed", "exit_cost")


def test_claude_progress_lines_make_no_nodes_and_break_no_links():
    *session, last = claude_session()
    progress = {
        "type": "progress",
        "uuid": "p",
        "parentUuid": "a3",
        "sessionId": "s1",
        "data": {"type": "hook_progress"},
    }
    found = read(lines(*session, progress, claude("x", "u1", "user", "elsewhere"), last | {"parentUuid": "p"}))
    assert [node.name for node in found.nodes] == ["user", "assistant", "Read", "Bash", "user", "assistant"]
    assert found.nodes[-1].parent == found.tools[-1].key


def test_every_reply_names_the_calls_that_it_made(samples):
    files = [
        path for kind in ("atif", "claude-code-codex", "openhands", "swe-agent") for path in samples.glob(f"{kind}/*.*")
    ]
    for content in (
        lines(*gemini_session()),
        lines(chat()),
        *(p.read_bytes() for p in files if p.stat().st_size < 2e5),
    ):
        found = read(content)
        asked = [call["id"] for node in found.nodes for call in node.tool_calls]
        assert sorted(asked) == sorted(node.context["call_id"] for node in found.tools if "call_id" in node.context)


def test_a_model_span_gives_its_cache_use_and_response_id():
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.system": "anthropic",
        "gen_ai.response.id": "msg_1",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read_input_tokens": 900,
        "gen_ai.usage.cache_creation_input_tokens": 90,
    }
    [node] = read(otlp(span(1, attributes=attributes))).nodes
    assert (node.metrics["input_tokens"], node.metrics["cache_write_tokens"]) == (1000, 90)
    assert (node.context["response_id"], node.context["provider"]) == ("msg_1", "anthropic")
