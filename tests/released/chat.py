"""The LangGraph thread of the kept ledgers: long enough to have marks and pages."""

from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.graph import END, START, StateGraph, add_messages

from ledger.integrations.langgraph import LedgerSaver

CONFIG = {"configurable": {"thread_id": "chat"}, "recursion_limit": 1000}
REPLIES = [f"reply {turn} to ann@example.com" for turn in range(100)]


class State(TypedDict):
    messages: Annotated[list, add_messages]


def chat(led):
    graph = StateGraph(State)
    graph.add_node(
        "talk", lambda state: {"messages": [AIMessage(f"reply {len(state['messages'])} to ann@example.com")]}
    )
    graph.add_edge(START, "talk")
    graph.add_conditional_edges("talk", lambda state: END if len(state["messages"]) >= len(REPLIES) else "talk")
    return graph.compile(checkpointer=LedgerSaver(led))
