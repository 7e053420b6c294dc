"""Seeded programs that are run twice, the second time with one fault, to see whether `why --against` names it."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

import ledger

FAULTS = ("output", "exception", "argument", "prompt", "skipped", "file")
SEQUENTIAL = ("chain", "chain", "nest", "loop", "retry", "branch", "call")


@dataclass
class Point:
    x: int
    y: str


SHAPES = (
    lambda pick: pick.choice([None, 0, 1, [], {}, "", True, False]),
    lambda pick: pick.randrange(10),
    lambda pick: round(pick.uniform(-100, 100), 3),
    lambda pick: f"w{pick.randrange(99)}",
    lambda pick: " ".join(f"word{pick.randrange(999)}" for _ in range(pick.randrange(3, 80))),
    lambda pick: [f"document {pick.random()}" for _ in range(pick.randrange(1, 4))],
    lambda pick: {"id": pick.randrange(10**6), "rows": [{"total": pick.random()}], "note": None},
    lambda pick: (pick.randbytes(6), date(2020, 1, pick.randrange(1, 29))),
    lambda pick: Point(pick.randrange(999), f"{pick.random()}"),
)


def element(value):
    if isinstance(value, list | tuple | dict) and value:
        return list(value.values())[-1] if isinstance(value, dict) else value[0]
    return value


GLUE = (
    lambda value: value,
    lambda value: value,
    element,
    lambda value: f"Given {value}, go on.",
    lambda v: len(repr(v)),
)
"""What plain code does to a value between two calls."""


def plan(pick, depth, forms):
    """Return a program as nested tuples. Names recur, as a program's functions do."""
    form = pick.choice(forms) if depth else "call"
    if form in ("call", "retry"):
        return form, f"f{pick.randrange(8)}", pick.choice(SHAPES), pick.choice(GLUE)
    count = 1 if form in ("nest", "loop", "map") else 2 if form == "branch" else pick.randrange(2, 4)
    return form, f"g{pick.randrange(4)}", *(plan(pick, depth - 1, forms) for _ in range(count))


class Flaky(Exception):
    pass


@dataclass
class Run:
    """One execution. A site names a call by its place in the program, whatever the timing."""

    timing: random.Random
    folder: Path | None
    is_noisy: bool
    fault: str | None = None
    faulty_site: tuple | None = None
    calls: dict = field(default_factory=dict)

    async def call(self, site, name, shape, value, *, fails=False):
        fault = self.fault if site == self.faulty_site else None
        if fault == "skipped":
            return value

        @ledger.skill(name=name)
        async def leaf(given):
            self.calls[site] = ledger.current().id
            ledger.annotate(prompt="Be thorough." if fault == "prompt" else "Be brief.")
            await asyncio.sleep(self.timing.choice([0, 0, 0.002]))
            if self.folder:
                (self.folder / "-".join(map(str, site))).write_text(f"{given} {fault == 'file'}")
            if fails or fault == "exception":
                raise ValueError("planted") if fault == "exception" else Flaky("try again")
            result = shape(random.Random(f"{name} {given!r}"))
            while fault in ("output", "prompt") and repr(other := shape(self.timing)) == repr(result):
                pass
            return other if fault in ("output", "prompt") else result

        return await leaf([value, "planted"] if fault == "argument" else value)

    async def noise(self):
        """A call whose result differs in each run, and goes only to a log."""
        now = ledger.skill(name="clock")(lambda: self.timing.random())()
        ledger.skill(name="log")(lambda time: None)(now)

    async def execute(self, program, value, site=()):
        form, name, *parts = program
        if form in ("call", "retry"):
            with suppress(Flaky, ValueError):
                if form == "retry":
                    return await self.call((*site, "first"), name, parts[0], parts[1](value), fails=True)
            return await self.call(site, name, parts[0], parts[1](value))
        if form == "nest":

            @ledger.skill(name=name)
            async def outer(given):
                return {"result": await self.execute(parts[0], given, (*site, 0))}

            return await outer(value)
        if form == "branch":
            side = len(repr(value)) % 2
            return await self.execute(parts[side], value, (*site, side))
        if form in ("parallel", "map"):
            jobs = (
                [(part, value) for part in parts] if form == "parallel" else [(parts[0], [value, n]) for n in range(3)]
            )
            started = (self.later(*job, (*site, number)) for number, job in enumerate(jobs))
            results = await asyncio.gather(*started, return_exceptions=True)
            if error := next((each for each in results if isinstance(each, Exception)), None):
                raise error
            return results
        for number, part in enumerate(parts * 3 if form == "loop" else parts):
            value = await self.execute(part, value, (*site, number))
        return value

    async def later(self, *job):
        await asyncio.sleep(self.timing.choice([0, 0.001]))
        return await self.execute(*job)

    async def record(self, task, program):
        if self.folder:
            self.folder.mkdir(parents=True)
        with suppress(ValueError):
            async with ledger.run(task, workspace=self.folder):
                if self.is_noisy:
                    await self.noise()
                await self.execute(program, "start")


async def trial(led, seed, scratch, *, ambiguous=False):
    """Return the kind of fault, whether the answer names it, and the answer.

    If `ambiguous`, the record may not tell: a clock differs too, and parallel calls write to one folder.
    """
    pick, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    forms = SEQUENTIAL if fault == "file" and not ambiguous else (*SEQUENTIAL, "parallel", "map")
    program = ("chain", "", *(plan(pick, depth, forms) for depth in (2, 3, 0)))
    names = [f"{side}-{seed}" for side in ("first", "second")]
    first, second = (Run(random.Random(name), scratch / name if fault == "file" else None, ambiguous) for name in names)
    await first.record(names[0], program)
    # An attempt that fails anyway returns nothing to spoil.
    sites = [site for site in first.calls if "first" not in site or fault not in ("output", "prompt")]
    second.fault, second.faulty_site = fault, pick.choice(sorted(sites, key=str))
    await second.record(names[1], program)
    found = await led.why(names[1], against=names[0])
    if fault != "skipped":
        return fault, found.origin is not None and found.origin.id == second.calls[second.faulty_site], found
    # Of several calls with one name and input, nothing says which was left out.
    ids = first.calls[second.faulty_site], found.against and found.against.id
    nodes = [await led.get_node(each) for each in ids if each]
    return fault, len(nodes) == 2 and nodes[0].input_fingerprint == nodes[1].input_fingerprint, found


async def rates(led, seeds, scratch, **options):
    counts = Counter()
    for seed in seeds:
        _, is_right, found = await trial(led, seed, scratch, **options)
        counts["right" if is_right else "wrong", "certain" if found.certain else "uncertain"] += 1
    return counts
