"""Long runs get the same answers as short ones, for no more work than the answer needs."""

import random
from collections import Counter

import pytest
from msgspec import json

from ledger.lineage.inputs import Inputs
from ledger.lineage.parts import Parts
from ledger.tasks.change import Change
from ledger.tasks.spec import NodeSpec
from ledger.values import fingerprint_of_stored

TURNS = 150


async def converse(led, name, speaker="the model"):
    trace, messages = await led.trace(name), ["hello"]
    change = Change(trace.task)
    for turn in range(TURNS):
        reply = {"role": "assistant", "content": f"{speaker} has this to say at turn {turn}"}
        change.add_node(NodeSpec(name="model", action={"messages": messages[:]}, result=reply))
        messages.append(dict(reversed(reply.items())))
    await change.commit()


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: counts.update([name]) or method(*arguments))

    for owner, name in ((Parts, "of"), (Inputs, "_producer")):
        count(owner, name)
    return counts


def test_a_part_has_the_fingerprint_that_it_would_have_alone():
    pick, parts = random.Random(4), Parts()

    def value(depth):
        if depth == 0:
            return pick.choice([None, 2, -1.5e300, "", 'é"\n🙂', [], {}])
        inner = [value(depth - 1), *(value(0) for _ in range(pick.randrange(3)))]
        keys = pick.sample(["b", "a", "é", "\uffff", "🙂", '"', "A"], len(inner))
        return pick.choice([inner, dict(zip(keys, inner, strict=True))])

    for depth in [*range(1, 16)] * 10:
        stored = json.encode(inner := value(depth))
        sizes = parts.of(whole := json.encode([inner, inner]))
        assert sizes[fingerprint_of_stored(stored)] == len(stored) and sizes[fingerprint_of_stored(whole)] == len(whole)


async def test_a_walk_back_resolves_each_turn_once(led, calls):
    await converse(led, "chat")
    assert (await led.why("chat", limit=TURNS - 2)).truncated
    calls.clear()
    assert not (await led.why("chat")).truncated
    assert calls["_producer"] < 2 * TURNS


async def test_going_down_reads_only_later_inputs(led, calls):
    await converse(led, "chat")
    await converse(led, "rerun")
    found = await led.lineage(f"chat:{TURNS - 5}", down=True)
    assert [step.reference for step in found.nodes] == [f"chat:node_{TURNS - back}" for back in (4, 3, 2, 1, 0)]
    assert len(found.edges) == 15 and calls["of"] == 5 + 6  # And that of each one's twin in the rerun.


async def test_runs_with_equal_inputs_are_compared_unread(led, calls):
    await converse(led, "good")
    await converse(led, "bad")
    assert (await led.why("bad", against="good")).origin is None
    assert calls["of"] == 0


async def test_a_conversation_carried_on_in_another_task_leads_back_to_the_maker_of_its_time(led):
    reply = {"role": "assistant", "content": "a reply that two tasks gave, word for word"}
    reader = await led.trace("reader")
    for name in ("first", "second"):
        await (await led.trace(name)).add_node({"type": "model"}, reply)
        await reader.add_node({"type": "model", "messages": [reply]})
    for label, name in (("001", "first"), ("002", "second")):
        found = await led.lineage(f"reader:{label}", depth=1)
        assert [step.task_id for step in found.nodes if step.task_id != "reader"] == [name]
        found = await led.lineage(f"{name}:001", down=True, depth=1)
        assert [step.reference for step in found.nodes] == [f"reader:node_{label}"]
