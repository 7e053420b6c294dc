import asyncio
from contextlib import nullcontext

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver

import ledger
from ledger.integrations.langchain import LedgerCallbackHandler
from tests.integrations.graphs import order, review, thread
from tests.integrations.support import KEY
from tests.support import everything_stored

USAGE = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}


class Scripted(BaseChatModel):
    model: str = "scripted-1"
    _llm_type = property(lambda self: "scripted")
    _identifying_params = property(lambda self: {"temperature": 0.5})

    def bind_tools(self, tools, **options):
        return self.bind(tools=[convert_to_openai_tool(each) for each in tools])

    def _generate(self, messages, stop=None, run_manager=None, **options):
        calls = [{"name": "add", "args": {"a": 2, "b": 3}, "id": "call-1"}]
        answered = isinstance(messages[-1], ToolMessage)
        reply = AIMessage("It is 5." if answered else "", tool_calls=[] if answered else calls, usage_metadata=USAGE)
        return ChatResult(generations=[ChatGeneration(message=reply)])


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def watched():
    return {"callbacks": [LedgerCallbackHandler()]}


@pytest.mark.parametrize("in_run", [False, True])
@pytest.mark.parametrize("blocking", [False, True])
async def test_an_agent_is_one_tree_with_context_and_tokens(recorded, blocking, in_run):
    agent = create_agent(Scripted(), [add], system_prompt="Be exact.", name="adder")
    with ledger.run("sum") if in_run else nullcontext():
        question = {"messages": [("user", "2 + 3?")]}
        agent.invoke(question, watched()) if blocking else await agent.ainvoke(question, watched())
    ((task, nodes),) = recorded().items()
    assert task == "sum" if in_run else task.startswith("adder-")
    by_id = {node.id: node for node in nodes}
    assert [node.name for node in nodes if node.caller not in by_id] == ["adder"]
    first, used, second = [node for node in nodes if node.kind in ("model", "tool")]
    assert (used.name, used.action["arguments"], used.result) == ("add", {"a": 2, "b": 3}, "5")
    assert by_id[used.caller].name == "tools" and used.agent == "adder"
    context = {name: first.context[name] for name in ("model", "prompt", "tools", "parameters")}
    assert context == {
        "model": "scripted-1",
        "prompt": "Be exact.",
        "tools": ["add"],
        "parameters": {"temperature": 0.5},
    }
    assert second.result == {"role": "assistant", "content": "It is 5."}
    assert [node.metrics for node in nodes if node.metrics] == [USAGE, USAGE]


async def test_streams_are_recorded_whole_and_masked(recorded, sqlite_url):
    model = GenericFakeChatModel(messages=iter([f"use {KEY} now"]))
    chain = ChatPromptTemplate([("user", "{topic}")]) | model | StrOutputParser()
    assert len([piece async for piece in chain.astream({"topic": "keys"}, watched())]) > 1
    (nodes,) = recorded().values()
    assert (nodes[-1].action["arguments"], nodes[-1].result) == ({"topic": "keys"}, f"use {KEY} now")
    assert KEY.encode() not in everything_stored(sqlite_url)


async def test_one_handler_keeps_concurrent_chains_apart(recorded):
    chain = RunnableLambda(lambda number: 1 / number, name="invert") | RunnableLambda(str, name="show")
    await chain.abatch([0, 1, 2], watched(), return_exceptions=True)
    outcomes = sorted([(node.status, str(node.result)) for node in nodes] for nodes in recorded().values())
    assert outcomes == [[("completed", "0.5")] * 3, [("completed", "1.0")] * 3, [("failed", "None")] * 2]


async def test_cancelling_leaves_no_call_running(recorded):
    started = asyncio.Event()

    @tool
    async def wait(reason: str) -> None:
        """Wait for ever."""
        started.set()
        await asyncio.Event().wait()

    handler = LedgerCallbackHandler()
    running = asyncio.create_task((RunnableLambda(str) | wait).ainvoke("x", {"callbacks": [handler]}))
    await started.wait()
    running.cancel()
    await asyncio.wait([running])
    (nodes,) = recorded().values()
    assert [node.status for node in nodes] == ["completed", "cancelled", "cancelled"]


def test_a_question_for_a_person_is_waiting_and_not_a_failure(recorded):
    review(InMemorySaver()).invoke({"order": order()}, thread() | watched())
    (nodes,) = recorded().values()
    assert {node.name: node.status for node in nodes}["ask"] == "waiting"
    assert "failed" not in {node.status for node in nodes}
