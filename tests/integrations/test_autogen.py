import json
from contextlib import nullcontext

import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.messages import ModelClientStreamingChunkEvent, TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall, SingleThreadedAgentRuntime
from autogen_core.models import CreateResult, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient

import ledger
from ledger.errors import InvalidInputError
from ledger.integrations.autogen import record

ABILITIES = {"function_calling": True, "vision": False, "json_output": False, "structured_output": False}


def scripted(*replies):
    return ReplayChatCompletionClient(replies, model_info={**ABILITIES, "family": "unknown"})


def calling(name, **arguments):
    return CreateResult(
        finish_reason="function_calls",
        content=[FunctionCall("call-1", json.dumps(arguments), name)],
        usage=RequestUsage(7, 3),
        cached=False,
    )


@ledger.skill
def look_up(a: int) -> int:
    return a


async def divide(a: int, b: int) -> float:
    """Divide two numbers."""
    return look_up(a) / b


def outline(nodes):
    names = {node.id: node.name for node in nodes}
    return [(names.get(node.caller), node.name if node.kind != "model" else "model") for node in nodes]


@pytest.mark.parametrize("in_run", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_team_is_one_tree(recorded, streaming, in_run):
    client = scripted(calling("divide", a=6, b=3), "That looks right.")
    solver = AssistantAgent("solver", client, tools=[divide], system_message="Solve.", model_client_stream=streaming)
    critic = AssistantAgent("critic", client, model_client_stream=streaming)
    team = record(record(RoundRobinGroupChat([solver, critic], name="pair", max_turns=2)))
    async with ledger.run("job") if in_run else nullcontext():
        events = [event async for event in team.run_stream(task="6 / 3?")]
    assert any(isinstance(event, ModelClientStreamingChunkEvent) for event in events) == streaming
    (nodes,) = recorded().values()
    assert outline(nodes) == [
        *(("solver", "model"), ("divide", "look_up"), ("solver", "divide"), ("pair", "solver")),
        *(("critic", "model"), ("pair", "critic"), (None, "pair")),
    ]
    model, _, tool, _, reply, _, run = nodes
    assert (model.context["prompt"], model.context["tools"], model.agent) == ("Solve.", ["divide"], "solver")
    assert model.metrics == {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
    assert (tool.action["arguments"], tool.result) == ({"a": 6, "b": 3}, "2.0")
    assert (reply.agent, reply.result["content"]) == ("critic", "That looks right.")
    assert run.action["arguments"] == {"task": "6 / 3?"} and run.result["stop_reason"]


async def test_failures_of_tools_and_models_are_recorded(recorded):
    agent = record(AssistantAgent("solver", scripted(calling("divide", a=1, b=0)), tools=[divide]))
    await agent.run(task="1 / 0?")
    with pytest.raises(ValueError, match="No more mock responses"):
        await agent.run(task="again")
    first, second = recorded().values()
    assert [(node.name, node.status) for node in first[2:]] == [("divide", "failed"), ("solver", "completed")]
    assert [(node.kind, node.status) for node in second] == [("model", "failed"), ("agent", "failed")]


async def test_a_stream_that_is_closed_keeps_its_text(recorded):
    client = scripted("one two three")
    record(AssistantAgent("talker", client))
    stream = client.create_stream([])
    await anext(stream)
    await stream.aclose()
    ((node,),) = recorded().values()
    assert (node.status, node.result) == ("cancelled", "one ")


async def test_handoffs_and_agents_used_as_tools_are_inside_their_caller(recorded):
    helper = AgentTool(AssistantAgent("helper", scripted("Helped.")))
    first = AssistantAgent("first", scripted(calling("transfer_to_second")), handoffs=["second"])
    second = AssistantAgent("second", scripted(calling("helper", task="help")), tools=[helper])
    await record(Swarm([first, second], name="swarm", termination_condition=MaxMessageTermination(3))).run(task="go")
    (nodes,) = recorded().values()
    assert {("first", "transfer_to_second"), ("second", "helper"), ("helper", "helper"), ("helper", "model")} <= set(
        outline(nodes)
    )


async def test_custom_agents_and_the_selectors_model_on_a_runtime_of_the_programs(recorded):
    class Echo(BaseChatAgent):
        produced_message_types = (TextMessage,)

        async def on_messages(self, messages, cancellation_token):
            return Response(chat_message=TextMessage(content="echo", source=self.name))

        async def on_reset(self, cancellation_token):
            pass

    runtime = SingleThreadedAgentRuntime()
    runtime.start()
    agents = [Echo("left", "Echoes."), Echo("right", "Echoes.")]
    await record(SelectorGroupChat(agents, scripted("right"), name="pair", max_turns=1, runtime=runtime)).run(task="go")
    await runtime.stop_when_idle()
    (nodes,) = recorded().values()
    assert outline(nodes) == [("pair", "model"), ("pair", "right"), (None, "pair")]


def test_anything_else_is_refused():
    with pytest.raises(InvalidInputError, match="team or agent"):
        record(scripted())
