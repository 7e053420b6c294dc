import enum
from dataclasses import dataclass
from datetime import date
from uuid import UUID

import pytest

import ledger
from tests.maintenance.support import assert_verifies, names

USER = UUID("ca73e8a5-33dd-452c-96e1-ed3a83f1d9ce")


@dataclass
class Customer:
    id: object


class Tier(enum.Enum):
    GOLD = "gold"


def ids(tasks):
    return [task.task_id for task in tasks]


async def test_baggage_is_matched_across_the_loss_of_the_key(tmp_path, monkeypatch):
    monkeypatch.delenv("NODELEDGER_KEY", raising=False)
    async with ledger.open(tmp_path / "ledger") as led:
        await led.trace("old", baggage={"user": "u1"})
        await led.trace("masked", baggage={"user": "ann@example.com"})
        await led.trace("held", baggage={"user": "u2"})
        earlier = await led.hold(baggage={"user": "u2"})
    monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path / "another machine"))
    async with ledger.open(tmp_path / "ledger") as led:
        await led.adopt()
        await led.trace("new", baggage={"user": "u1"})
        await led.trace("held later", baggage={"user": "u2"})
        assert ids((await led.erase(older_than="0s", dry_run=True)).held) == ["held", "new", "held later"]
        await led.hold(baggage={"user": "u2"})
        await led.release_hold(earlier.id)
        assert ids((await led.erase(older_than="0s", dry_run=True)).held) == ["held", "held later"]

        result = await led.erase(baggage={"user": "u1"})
        assert ids(result.tasks) == ["old", "new"]
        assert (await led.check_receipt(result.receipt))["out_of_reach"][0].startswith("1 other task whose baggage")
        await assert_verifies(led)


async def test_a_task_named_after_another_takes_neither_its_hold_nor_its_erasure(led):
    real = await led.trace("real")
    namesake = await led.trace(real.id)
    for method in (led.hold, led.erase):
        with pytest.raises(ledger.LedgerError, match=f"UUID of task real.*{namesake.id}"):
            await method(real.id)
    await led.erase(namesake.id)
    assert await names(led) == ["real"]


async def test_a_hold_on_several_values_needs_each_on_some_node(led):
    for name, region in (("both", "eu"), ("one", "us")):
        trace = await led.trace(name, baggage={"user": "u1"})
        await led._log.settle()
        await trace.add_node({"type": "step"}, baggage={"region": region})
    await led.hold(baggage={"user": "u1", "region": "eu"})
    result = await led.erase(baggage={"user": "u1"})
    assert (ids(result.tasks), ids(result.held)) == (["one"], ["both"])


async def test_baggage_of_any_type_is_matched_by_its_plain_spelling(led):
    cases = [
        (USER, "user", str(USER)),
        (Customer(USER), "user.id", USER),
        (2**70, "user", str(2**70)),
        (("a", "b"), "user", "b"),
        ({"c"}, "user", "c"),
        (Tier.GOLD, "user", "gold"),
        (b"raw", "user", "raw"),
        (date(2020, 1, 2), "user", "2020-01-02"),
        ({7: "d", "$type": "e"}, "user.7", "d"),
        (' {"$type": "Person", "id": "f"}', "user.id", "f"),
        (True, "user", True),
    ]
    for number, (value, _, _) in enumerate(cases):
        await led.trace(f"t{number}", baggage={"user": value})
    for number, (_, path, given) in enumerate(cases):
        assert ids((await led.erase(baggage={path: given}, dry_run=True)).tasks) == [f"t{number}"]
    await led.hold(baggage={"user": str(USER)})
    assert ids((await led.erase(older_than="0s", dry_run=True)).held) == ["t0"]


async def test_the_uuid_of_an_erased_task_gives_a_new_receipt(led):
    trace = await led.trace("task", "question", baggage={"user": "u1"})
    assert not (await led.erase(baggage={"user": "u1"}, defer=True)).purged
    stated = await led.check_receipt((await led.erase(trace.id)).receipt)
    assert stated["erased"] == [{"task": trace.id, "events": 1}]
    assert (stated["purged"], stated["cause"], stated["still_held_by"]) == (True, "baggage", None)
    with pytest.raises(ledger.TraceNotInitializedError):
        await led.erase(str(USER))
