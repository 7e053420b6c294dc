"""A small ledger with some of everything, from which the fuzzers take their seeds."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import pathlib
import types
import uuid
import zoneinfo
from contextlib import suppress

import numpy

import ledger
from tests.maintenance.support import prose

EXPORTS = ("atif", "otlp", "jsonl", "mermaid", "agent-trace")


@ledger.register
@dataclasses.dataclass
class Point:
    x: int
    tags: frozenset


@ledger.register
class Colour(enum.Enum):
    RED = 1


VALUES = [
    {"text": "mail ann@example.com", "password": {"inner": (1, 2)}, "bytes": b"\0 ann@example.com", "odd": "\ud800"},
    [2**70, float("nan"), (1, [2]), {3}, {(1, 2): "key", "$type": 1}, bytearray(b"ab"), 1j, range(3)],
    [dt.datetime(2026, 1, 1, tzinfo=zoneinfo.ZoneInfo("UTC")), dt.time(1), dt.date(2026, 1, 1), dt.timedelta(1)],
    [decimal.Decimal("1.5"), fractions.Fraction(1, 3), uuid.UUID(int=7), pathlib.PurePosixPath("a/b")],
    [collections.OrderedDict(a=1), collections.Counter("ab"), collections.deque([1], 2), collections.defaultdict(list)],
    [numpy.arange(4).reshape(2, 2), numpy.array(["a", "bc"]), numpy.float32(1)],
    [Point(1, frozenset("a")), Colour.RED, ValueError("no", 2), types.SimpleNamespace(a=1), len],
]


async def make_specimen(url):
    """Return an erasure's receipt. The ledger has recipes, a pack, two keys, a settled part and a tail."""
    text = prose(1, 3000)
    async with ledger.open(url) as led:
        await (await led.trace("gone")).add_node({"type": "step"}, "erased")
        trace = await led.trace("task", "mail ann@example.com", baggage={"user": "7"})
        for turn in range(3):
            await trace.add_node({"type": "chat"}, text + prose(turn + 2, 300), metrics={"total_tokens": 5})
        receipt = (await led.erase("gone")).receipt
        await led.compact(move_over=1000)
        await led.rotate_key()
        await trace.save_code_file("002", "src/a.py", "a = 1\n")
        await trace.save_thinking("002", "hm")
        await led.hold("task")
        await led._log.settle()
        await trace.add_node({"type": "chat"}, text + "more")
        await trace.add_node({"type": "chat"}, text + "more and more")
        await trace.mark_node_failed("004", "wrong")
        await trace.switch_node("002")
    return receipt


async def each_of(*steps):
    """Run every step, so that the refusal of one hides no fault in the next."""
    for step in steps:
        with suppress(ledger.LedgerError):
            await step()


async def read_task(led, name):
    trace = await led.find_trace(name)
    await each_of(
        trace.get_tree,
        trace.get_resume_info,
        lambda: trace.blame_all_files("002"),
        *(lambda form=form: led.export(name, form) for form in EXPORTS),
    )


async def use_ledger(url):
    """Do what the owner of a damaged ledger would. Raise if it does not verify."""
    async with ledger.open(url, create=False) as led:

        async def events():
            return [event async for event in led.events()]

        async def append():
            await (await led.trace("task")).add_node({"type": "step"}, "new")

        await each_of(led.tasks, led.search, events, led.holds, led.erasures, lambda: read_task(led, "task"))
        report = await led.verify()
        await each_of(append, led.rebuild, lambda: read_task(led, "task"), led.compact)
        if not report.ok:
            raise ledger.IntegrityError(str(report.problems[0]))
