"""The edges of a tool loop, of parts of outputs and of plain values, and what `why` makes of a handled failure."""

from contextlib import suppress

import pytest
from autogen_agentchat.agents import AssistantAgent
from langchain.agents import create_agent

import ledger
from ledger.integrations.autogen import record
from tests.integrations.test_autogen import calling, divide, scripted
from tests.integrations.test_langchain import Scripted, add, watched
from tests.lineage.conversations import record_tool_loop


def sources(led, reference, **options):
    found = led.lineage(reference, depth=1, **options)
    names = {step.id: step.name for step in found.nodes}
    return [(names[e.target if options else e.source], e.relation) for e in found.edges if e.relation != "called"]


async def langchain(led, task="loop"):
    async with ledger.run(task):
        await create_agent(Scripted(), [add]).ainvoke({"messages": ["2 + 3?"]}, watched())


async def autogen(led, task="loop"):
    async with ledger.run(task):
        client = scripted(calling("divide", a=6, b=3), "It is 2.")
        await record(AssistantAgent("solver", client, tools=[divide], reflect_on_tool_use=True)).run(task="6 / 3?")


@pytest.mark.parametrize("door", [langchain, autogen, lambda led: record_tool_loop(led, "loop", 1)])
async def test_a_tool_call_lies_between_its_two_model_calls(book, door):
    async with ledger.open(book.url) as led:
        await door(led)
        first, second = await led.search(kind="model")
        tool = (await led.search(kind="tool"))[0]
        edges = [*(await led.lineage(tool.id, depth=1)).edges, *(await led.lineage(tool.id, depth=1, down=True)).edges]
    assert {(first.id, tool.id, "asked"), (tool.id, second.id, "data")} <= {
        (e.source, e.target, e.relation) for e in edges
    }


@pytest.mark.parametrize("door", [langchain, autogen])
async def test_a_framework_that_did_the_same_twice_has_no_difference(book, door):
    async with ledger.open(book.url) as led:
        await door(led, "one")
        await door(led, "two")
        found = await led.why("two", against="one")
    assert (found.origin, found.differences) == (None, [])


def test_an_element_or_field_links_to_the_output_that_holds_it(configured):
    search = ledger.skill(name="search")(lambda: {"docs": [f"document {n}" for n in range(40)], "score": 0.75})
    read = ledger.skill(name="read")(lambda doc: len(doc))
    with ledger.run("job"):
        found = search()
        list(map(read, found["docs"]))
        ledger.skill(name="rank")(lambda score: None)(found["score"])
    assert sources(configured, "job:041") == sources(configured, "job:042") == [("search", "data")]
    assert len(sources(configured, "job:001", down=True)) == 41


@pytest.mark.parametrize("plain", [0, None, [], 7])
def test_a_plain_value_gives_the_step_before_as_a_guess(configured, cli, plain):
    with ledger.run("job"), suppress(ValueError):
        value = ledger.skill(name="count")(lambda: plain)()
        ledger.skill(name="use")(lambda value: int("x"))(value)
    assert sources(configured, "job:002") == [("count", "guess")]
    assert "perhaps (a guess) input from job:node_001" in cli("why", "job").stdout


def test_a_failure_that_was_handled_is_not_blamed(configured):
    @ledger.skill
    def job(fails):
        with suppress(ZeroDivisionError):
            ledger.skill(name="ping")(lambda: 1 / 0)()
        return {}["key"] if fails else "done"

    with ledger.run("passed"):
        job(False)
    with ledger.run("failed"), suppress(KeyError):
        job(True)
    found = configured.why("failed")
    assert (found.origin.name, [step.name for step in found.other_failures]) == ("job", ["ping"])
    assert configured.why("passed").origin is None
