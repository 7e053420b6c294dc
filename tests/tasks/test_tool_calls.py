"""Each door records a tool loop in its own shape, and all give the same links."""

import json
from pathlib import Path

import pytest

from ledger.tasks.tool_calls import ToolCalls

ARGUMENTS = {"city": "Oslo"}
TEXT = json.dumps(ARGUMENTS)


def chunk(**call):
    return {"id": "c1", "choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}


def piece(index, text):
    return {"type": "content_block_delta", "index": index, "delta": {"type": "input_json_delta", "partial_json": text}}


ITEM = {"type": "function_call", "id": "fc_1", "call_id": "k1", "name": "weather"}
REPLIES = {
    "chat": {
        "choices": [{"message": {"tool_calls": [{"id": "k1", "function": {"name": "weather", "arguments": TEXT}}]}}]
    },
    "chat stream": [
        chunk(index=0, id="k1", function={"name": "weather", "arguments": ""}),
        chunk(index=1, id="k2", function={"name": "clock", "arguments": "{"}),
        chunk(index=0, function={"arguments": TEXT[:5]}),
        chunk(index=1, function={"arguments": "}"}),
        chunk(index=0, function={"arguments": TEXT[5:]}),
    ],
    "responses": {"id": "r1", "output": [ITEM | {"arguments": TEXT}]},
    "responses stream": [{"item": ITEM | {"arguments": ""}}, {"delta": TEXT}, {"item": ITEM | {"arguments": TEXT}}],
    "anthropic": {"id": "m1", "content": [{"type": "tool_use", "id": "k1", "name": "weather", "input": ARGUMENTS}]},
    "anthropic stream": [
        {"index": 1, "content_block": {"type": "tool_use", "id": "k1", "name": "weather", "input": {}}},
        piece(1, TEXT[:5]),
        piece(1, TEXT[5:]),
    ],
    "langchain": {"role": "assistant", "tool_calls": [{"name": "weather", "args": ARGUMENTS, "id": "k1"}]},
    "autogen": {"content": [{"id": "k1", "arguments": TEXT, "name": "weather"}]},
    "flattened span": [
        {
            "tool_calls.0.tool_call.id": "k1",
            "tool_calls.0.tool_call.function.name": "weather",
            "tool_calls.0.tool_call.function.arguments": TEXT,
        }
    ],
}


async def links(trace):
    nodes = (await trace.task.tree()).nodes
    return nodes, await ToolCalls.read(trace.task.storage.blobs, nodes)


@pytest.mark.parametrize("context", [{"call_id": "k1"}, None], ids=["by id", "by name and arguments"])
@pytest.mark.parametrize("shape", REPLIES)
async def test_a_call_is_joined_to_its_request_and_to_the_next_model_call(local, shape, context):
    trace = await local.trace("loop")
    await trace.add_node({"type": "llm"}, REPLIES[shape], kind="model")
    await trace.add_node({"type": "reviewer"}, "looks fine", kind="model")
    await trace.add_node({"type": "weather", "arguments": {"city": "Rome"}}, 21, kind="tool")
    await trace.add_node({"type": "weather", "arguments": ARGUMENTS | {"unit": "C"}}, 0, kind="tool", context=context)
    await trace.add_node({"type": "llm", "messages": [{"tool_call_id": "k1", "content": "0"}]}, "Cold.", kind="model")
    (_, asker, reviewer, _, tool, last), calls = await links(trace)
    assert calls.asked_by == {tool: asker}
    assert (await calls.given(last), await calls.given(reviewer)) == ([tool], [])


@pytest.mark.parametrize(
    "name",
    [
        "chat/tau-bench-gpt-4o-airline.json",
        "chat/lingua-parallelToolCallsRequest-anthropic.json",
        "claude-code-codex/claude-lantern-5c0375b4.jsonl",
        "claude-code-codex/codex-replay-patch.jsonl",
        "openhands/v1-goal-events.jsonl",
        "atif/harbor_openhands.json",
        "otlp/kagent-helm_3.jaeger.json",
        "otlp/prism-quo_tav_agent-first.json",
    ],
)
async def test_each_tool_call_of_a_real_run_has_a_model_call_before_it(local, samples, name):
    await local.import_files(Path(samples, name))
    nodes, calls = await links(await local.trace((await local.tasks())[0].task_id))
    tools = [node for node in nodes if node.call.kind == "tool"]
    assert tools and set(tools) <= calls.asked_by.keys()
    assert all(model.call.kind == "model" and model.started <= tool.started for tool, model in calls.asked_by.items())
    given = {tool for node in nodes for tool in await calls.given(node)}
    assert given & set(tools) or "prism" in name  # That trace ends before its second model call.
