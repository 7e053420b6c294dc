import json

import pytest

from ledger.errors import InvalidInputError
from tests.formats.transcripts import (
    chat,
    claude,
    claude_session,
    codex,
    lines,
    openai_call,
    otlp,
    read,
    span,
    tool_result,
    tool_use,
)


def outcomes(found):
    return [(node.name, node.arguments, node.result, node.status) for node in found.tools]


def is_one_line(nodes):
    return [node.parent for node in nodes] == [None, *(node.key for node in nodes[:-1])]


def test_repeated_call_ids_get_their_own_results():
    def turn(*numbers):
        return {"role": "assistant", "tool_calls": [openai_call("same", "add", n=n) for n in numbers]}

    def answer(text):
        return {"role": "tool", "tool_call_id": "same", "content": text}

    found = read([turn(1, 2), answer("one"), answer("two"), turn(3), turn(4), answer("four")])
    assert [(n.arguments["n"], n.result, n.status) for n in found.tools] == [
        (1, "one", "completed"),
        (2, "two", "completed"),
        (3, None, "pending"),
        (4, "four", "completed"),
    ]


def test_the_three_apis_give_the_same_calls(samples):
    found = [
        outcomes(read((samples / f"chat/lingua-parallelToolCallsRequest-{api}.json").read_bytes()))
        for api in ("anthropic", "chat-completions", "responses")
    ]
    assert found[0] == found[1] == found[2]
    assert found[0][1] == ("get_weather", {"location": "New York, NY"}, "45°F and cloudy.", "completed")


def test_legacy_function_calls_and_broken_arguments():
    call = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"a": '}}
    found = read({"messages": [call, {"role": "function", "name": "f", "content": "bad JSON"}]})
    assert outcomes(found) == [("f", {"input": '{"a": '}, "bad JSON", "completed")]


def test_a_response_body_gives_its_usage():
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 4}}
    body = {"object": "chat.completion", "model": "m", "choices": [{"message": chat()[-1]}], "usage": usage}
    [reply] = read(body).nodes
    assert reply.metrics == {"input_tokens": 9, "output_tokens": 1, "total_tokens": 10, "cached_tokens": 4}
    assert reply.context == {"model": "m"}


def test_conversations_and_messages_may_be_one_a_line():
    assert len({node.task for node in read(lines({"messages": chat("a")}, chat("b"))).nodes}) == 2
    assert outcomes(read(lines(*chat()))) == outcomes(read(chat()))


def test_a_malformed_run_among_others_is_dropped_whole():
    found = read(lines(chat("a"), [*chat("b"), {}], chat("c")))
    assert [node.arguments["content"] for node in found.nodes if node.name == "user"] == ["a", "c"]
    assert [line for line, _ in found.damaged] == [2]


def test_a_claude_reply_over_several_lines_is_one_node_counted_once():
    found = read(lines(*claude_session()))
    assert [node.name for node in found.nodes] == ["user", "assistant", "Read", "Bash", "assistant"]
    assert is_one_line(found.nodes)
    reply = found.nodes[1]
    assert reply.result == {"reasoning": "Hm.", "content": "Looking."}
    assert reply.metrics == {"input_tokens": 103, "output_tokens": 40, "total_tokens": 143, "cached_tokens": 100}
    assert outcomes(found) == [
        ("Read", {"path": "a"}, "text of a", "completed"),
        ("Bash", {"command": "ls"}, "denied", "failed"),
    ]
    assert [node.end - node.start for node in found.tools] == [3_000_000, 1_000_000]


def test_a_rewind_forks_and_a_compaction_does_not():
    boundary = {"type": "system", "uuid": "b", "parentUuid": None, "logicalParentUuid": "u3", "sessionId": "s1"}
    rewound = [claude("u2", "a4", "user", "yes"), claude("u3", "a4", "user", "no")]
    *_, done, yes, no, compacted, after = read(
        lines(*claude_session(), *rewound, boundary, claude("u4", "b", "user", "summary"))
    ).nodes
    assert yes.parent == no.parent == done.key
    assert (compacted.parent, after.parent) == (no.key, compacted.key)


def test_unknown_records_are_kept_in_line():
    session = claude_session()
    found = read(lines(session[0], {"type": "new-thing", "n": 1}, 42, *session[1:]))
    assert [(node.name, node.arguments) for node in found.nodes[1:3]] == [
        ("new-thing", {"n": 1}),
        ("record", {"value": 42}),
    ]
    assert is_one_line(found.nodes)


def test_claude_sub_agents_run_inside_the_calls_that_started_them(samples):
    found = read((samples / "claude-code-codex/claude-lantern-fe5e1c67.jsonl").read_bytes())
    by_key = {node.key: node for node in found.nodes}
    prompts = [node for node in found.nodes if node.in_subagent and node.name == "user"]
    assert len(prompts) == 5
    assert all(by_key[node.caller].arguments["prompt"] == node.arguments["content"] for node in prompts)
    assert is_one_line([node for node in found.nodes if not node.in_subagent])


def test_claude_stream_json():
    def event(role, uuid, content, inside=None):
        message = {"role": role, "content": content, "id": uuid}
        return {"type": role, "uuid": uuid, "session_id": "s", "parent_tool_use_id": inside, "message": message}

    found = read(
        lines(
            {"type": "system", "subtype": "init", "uuid": "0", "session_id": "s"},
            event("assistant", "1", tool_use("t", "Agent", prompt="look", subagent_type="Explore")),
            event("assistant", "2", tool_use("g", "Grep"), inside="t"),
            event("user", "3", tool_result("g", "none"), inside="t"),
            event("user", "4", tool_result("t", "nothing there")),
        )
    )
    outer, inner = found.tools
    assert (inner.caller, inner.agent, outer.result) == (outer.key, "Explore", "nothing there")


def test_codex_counts_repeated_usage_once_and_forks_at_a_rollback():
    usage = {"input_tokens": 10, "cached_input_tokens": 4, "output_tokens": 2}
    counted = codex("event_msg", type="token_count", info={"total_token_usage": usage, "last_token_usage": usage})
    output = json.dumps({"output": "no", "metadata": {"exit_code": 1}})
    found = read(
        lines(
            codex("session_meta", id="s"),
            codex("turn_context", model="gpt-x"),
            codex("event_msg", type="user_message", message="go"),
            codex("response_item", type="function_call", name="shell", arguments="{}", call_id="c"),
            codex("response_item", type="function_call_output", call_id="c", output=output),
            counted,
            counted,
            codex("event_msg", type="thread_rolled_back", num_turns=1),
        )
    )
    assert sum(node.metrics.get("total_tokens", 0) for node in found.nodes) == 12
    assert [(node.status, node.context["model"]) for node in found.tools] == [("failed", "gpt-x")]
    assert found.nodes[-1].parent == found.nodes[1].key


def test_early_codex_rollouts_have_no_wrappers():
    header = {"id": "s", "timestamp": "2025-06-01T00:00:00Z", "instructions": None}
    call = {"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}}
    found = read(
        lines(header, {"record_type": "state"}, call, {"type": "function_call_output", "call_id": "c", "output": "a"})
    )
    assert outcomes(found) == [("local_shell", {"command": ["ls"]}, "a", "completed")]


@pytest.mark.parametrize("name", ["pydicom-1458", "marshmallow-1867-xml", "marshmallow-1867-fc"])
def test_swe_agent_gives_each_action_a_node_with_its_output(samples, name):
    content = (samples / f"swe-agent/{name}.traj").read_bytes()
    calls = [node for node in read(content).nodes if node.kind in ("tool", "step")]
    steps = json.loads(content)["trajectory"]
    assert len(calls) == len(steps)
    for node, step in zip(calls, steps, strict=True):
        assert (
            step["observation"] in (node.result or "") or step["observation"] == node.context["details"]["observation"]
        )


def test_atif_results_without_ids_and_embedded_sub_agents(samples):
    found = read((samples / "atif/harbor_terminus2_timeout.json").read_bytes())
    assert all("Terminal" in node.result for node in found.tools)
    found = read((samples / "atif/v17_embedded_subagents.json").read_bytes())
    inside = [node for node in found.nodes if node.agent == "researcher"]
    assert [node.kind for node in inside] == ["agent", "message", "model"]
    assert inside[0].caller == found.tools[0].key


def test_openhands_joins_actions_with_observations(samples):
    found = read((samples / "openhands/v0-basic.json").read_bytes())
    assert found.tools[0].arguments["command"] == "create"
    assert found.tools[0].result.startswith("--- /workspace/game_2048.py")
    assert sum(node.metrics.get("total_tokens", 0) for node in found.nodes) == 4621 + 4823


def test_spans_become_calls_in_the_order_they_finished():
    usage = {"gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 3, "gen_ai.request.model": "m"}
    tool = {"openinference.span.kind": "TOOL", "tool.name": "grep", "input.value": '{"q": 1}', "output.value": "hit"}
    prompt = {"gen_ai.prompt.10.role": "user", "gen_ai.prompt.2.role": "system", "custom": "kept"}
    client, framework, grep, agent = read(
        otlp(
            span(1, 99, end=9, attributes={"gen_ai.operation.name": "invoke_agent"} | usage),
            span(4, 1, start=5, end=6, attributes=tool, status={"code": "STATUS_CODE_ERROR", "message": "boom"}),
            span(2, 1, end=4, attributes=usage),
            span(3, 2, start=2, end=3, attributes=usage | prompt),
        )
    ).nodes
    assert [node.kind for node in (client, framework, grep, agent)] == ["model", "model", "tool", "agent"]
    assert (client.caller, grep.caller) == (framework.key, agent.key)
    assert [node.metrics.get("total_tokens") for node in (client, framework, agent)] == [10, None, None]
    assert client.arguments == {"messages": [{"role": "system"}, {"role": "user"}]}
    assert (client.context["model"], client.context["attributes"]["custom"]) == ("m", "kept")
    assert (grep.name, grep.arguments, grep.result, grep.error) == ("grep", {"q": 1}, "hit", "boom")


def test_span_ids_may_be_base64_or_upper_case():
    spans = span(1, trace="AB" * 16), span(2, trace="q6urq6urq6urq6urq6urqw==")
    assert {node.trace_id for node in read(otlp(*spans)).nodes} == {"ab" * 16}
    with pytest.raises(InvalidInputError, match="not an id of 16 bytes"):
        read(otlp(span(1, trace="not-an-id")))
