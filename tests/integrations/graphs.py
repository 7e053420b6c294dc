"""Graphs and state classes that the checkpointer's tests share."""

import enum
import operator
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.types import Send, interrupt
from pydantic import BaseModel


class Mood(enum.Enum):
    CALM = "calm"


class Address(BaseModel):
    city: str


class Customer(BaseModel):
    address: Address
    mood: Mood = Mood.CALM


@dataclass
class Order:
    customer: Customer
    items: list[str]


def thread(name="chat", **more):
    return {"configurable": {"thread_id": name, **more}, "recursion_limit": 1000}


def extend(messages, writes):
    return messages + [message for write in writes for message in write]


def reducers():
    return {
        "add_messages": add_messages,
        "delta": DeltaChannel(extend, snapshot_frequency=4),
        "delta without snapshots": DeltaChannel(extend, snapshot_frequency=10**6),
    }


def chat(saver, reducer=add_messages, reply=lambda count: f"reply {count}", until=0):
    def talk(state):
        count = len(state["messages"])
        return {"messages": [AIMessage(reply(count), id=f"ai-{count}")]}

    graph = StateGraph(TypedDict("Chat", {"messages": Annotated[list, reducer]}))
    graph.add_node(talk).add_edge(START, "talk")
    graph.add_conditional_edges("talk", lambda state: END if len(state["messages"]) >= until else "talk")
    return graph.compile(checkpointer=saver)


class Holder(TypedDict):
    value: Any


def holder(saver, schema=Holder):
    return StateGraph(schema).add_node("keep", lambda state: {}).add_edge(START, "keep").compile(checkpointer=saver)


class Review(TypedDict):
    order: Order
    notes: Annotated[list, operator.add]


def review(saver):
    """Fans out over an order's items, and then asks a person from inside a subgraph."""
    inner = StateGraph(Review).add_node("ask", lambda state: {"notes": [interrupt({"approve": state["order"]})]})
    graph = StateGraph(Review)
    graph.add_node("check", lambda task: {"notes": [f"{task['item']} for {task['customer'].address.city}"]})
    graph.add_node("approval", inner.add_edge(START, "ask").compile())
    graph.add_conditional_edges(
        START,
        lambda state: [
            Send("check", {"item": item, "customer": state["order"].customer}) for item in state["order"].items
        ],
    )
    return graph.add_edge("check", "approval").compile(checkpointer=saver)


def order():
    return Order(Customer(address=Address(city="Oslo")), ["tea", "jam"])


def history(app, config):
    return [(state.values, state.next, state.metadata["step"]) for state in app.get_state_history(config)]
