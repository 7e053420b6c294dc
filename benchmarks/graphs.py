"""One LangGraph conversation, saved by `LedgerSaver` and by `SqliteSaver`."""

import gc
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph, add_messages

import ledger
from benchmarks.harness import Row, disk_usage, scratch, text
from ledger.integrations.langgraph import LedgerSaver

Opener = Callable[[Path], AbstractContextManager[Any]]
CONFIG: Any = {"configurable": {"thread_id": "chat"}, "recursion_limit": 10**6}
MESSAGE = 1024


@contextmanager
def ours(folder: Path) -> Iterator[LedgerSaver]:
    with ledger.open(folder) as led:
        yield LedgerSaver(led)


@contextmanager
def theirs(folder: Path) -> Iterator[SqliteSaver]:
    folder.mkdir(exist_ok=True)
    with closing(sqlite3.connect(folder / "saver.db", check_same_thread=False)) as connection:
        yield SqliteSaver(connection)


def extend(messages: list[Any], writes: Any) -> list[Any]:
    return messages + [message for write in writes for message in write]


def conversation(reducer: object, until: int) -> Any:
    """A graph that adds one message a step until it has `until`, and at least one."""
    graph = StateGraph(TypedDict("State", {"messages": Annotated[list, reducer]}))
    graph.add_node("talk", lambda state: {"messages": [AIMessage(text(len(state["messages"]), MESSAGE))]})
    graph.add_edge(START, "talk")
    graph.add_conditional_edges("talk", lambda state: END if len(state["messages"]) >= until else "talk")
    return graph


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(opener: Opener, reducer: object, turns: int) -> dict[str, float]:
    def read(app: Any) -> None:
        assert len(app.get_state(CONFIG).values["messages"]) == turns

    with scratch() as folder:
        graph, store = conversation(reducer, turns), folder / "store"
        with opener(store) as saver:
            app = graph.compile(checkpointer=saver)
            found = {"run": seconds(lambda: app.invoke({"messages": []}, CONFIG)), "read": seconds(lambda: read(app))}
        found["disk"] = disk_usage(store) / (turns * MESSAGE)
        with opener(store) as saver:
            app = graph.compile(checkpointer=saver)
            found["cold"] = seconds(lambda: read(app))
        if opener is ours:
            with ledger.open(store) as led:
                led.compact()
            found["compacted"] = disk_usage(store) / (turns * MESSAGE)
    return found


def chat(opener: Opener, turns: int) -> float:
    """Time a conversation in which each question is a call of its own, which first loads the thread."""
    with scratch() as folder, opener(folder / "store") as saver:
        app = conversation(add_messages, 0).compile(checkpointer=saver)
        questions = [{"messages": [HumanMessage(text(2 * turn, MESSAGE))]} for turn in range(turns)]
        return seconds(lambda: [app.invoke(question, CONFIG) for question in questions])


def run(quick: bool) -> Iterator[Row]:
    turns = 300 if quick else 1000
    text(0)
    for name, reducer, faster in (("add_messages", add_messages, 2), ("DeltaChannel", DeltaChannel(extend), 1)):
        mine, peer = (measure(opener, reducer, turns) for opener in (ours, theirs))
        work = f"LangGraph {name}, {turns:,} turns"
        yield Row(f"{work}: run", "s", mine["run"], "SqliteSaver", peer["run"], faster)
        yield Row(f"{work}: get_state", "ms", mine["read"] * 1000, "SqliteSaver", peer["read"] * 1000, 1)
        yield Row(
            f"{work}: first get_state after opening", "ms", mine["cold"] * 1000, "SqliteSaver", peer["cold"] * 1000, 1
        )
        yield Row(f"{work}: disk", "× unique bytes", mine["disk"], "SqliteSaver", peer["disk"], peer["disk"] / 1.5)
        yield Row(
            f"{work}: disk, compacted",
            "× unique bytes",
            mine["compacted"],
            "SqliteSaver",
            peer["disk"],
            peer["disk"] / 0.75,
        )
    calls = turns // 4
    yield Row(
        f"LangGraph add_messages, {calls} calls on one thread",
        "s",
        chat(ours, calls),
        "SqliteSaver",
        chat(theirs, calls),
        1,
    )
