import operator
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import ledger
from ledger.integrations.langgraph import LedgerSaver

THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict):
    said: Annotated[list, operator.add]


def asking(*questions):
    return lambda _: {"said": [interrupt(question) for question in questions]}


def side_by_side(**nodes):
    graph = StateGraph(State)
    for name, node in nodes.items():
        graph.add_node(name, node).add_edge(START, name)
    return graph


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_an_interrupt_is_listed_until_the_graph_is_resumed_with_its_answer(tmp_path, durability):
    nested = side_by_side(inner=asking("c")).compile()
    builder = side_by_side(once=asking("a"), twice=asking("b1", "b2"), nested=nested)
    graph = builder.compile(checkpointer=LedgerSaver(tmp_path))
    state = graph.invoke({"said": []}, THREAD, durability=durability)
    with ledger.open(tmp_path) as led:
        with pytest.raises(ledger.InvalidNodeStateError, match=r"Command\(resume"):
            led.answer(led.waiting()[0].reference, "yes")
        for question, left in (
            ("a", ["nested", "once", "twice"]),
            ("b1", ["nested", "twice"]),
            ("c", ["nested", "twice"]),
            ("b2", ["twice"]),
        ):
            assert sorted(each.name for each in led.waiting()) == left
            (asked,) = [each.id for each in state["__interrupt__"] if each.value == question]
            state = graph.invoke(Command(resume={asked: "yes"}), THREAD, durability=durability)
        assert led.waiting() == []
