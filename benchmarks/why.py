"""How often `why --against` is right, and how its cost grows. The programs are those of the tests."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path

import ledger
from benchmarks.harness import Row, scratch
from tests.conftest import SAMPLES
from tests.lineage.conversations import record_tool_loop
from tests.lineage.planted import rates
from tests.lineage.trials import as_named, trial_pairs


async def _planted(folder: Path, count: int) -> list[Row]:
    rows = []
    ledger.configure(folder / "planted")
    async with ledger.open(folder / "planted") as led:
        for work, seeds, ambiguous in (
            ("One fault", range(7000, 7000 + count), False),
            ("One fault, in an ambiguous record", range(8000, 8000 + count * 3 // 10), True),
        ):
            counts = await rates(led, seeds, folder, ambiguous=ambiguous)
            for verdict in ("right", "wrong"):
                rows += [
                    Row(f"{work}: {verdict}, {how}", "programs", counts[verdict, how])
                    for how in ("certain", "uncertain")
                ]
    ledger.configure()
    return rows


async def _trials(folder: Path) -> list[Row]:
    async with ledger.open(folder / "trials") as led:
        await led.import_files(path := SAMPLES / "chat" / "tau-bench-gpt-4o-airline.json")
        equal = [list(as_named(await led.why(bad, against=good))) == rest for bad, good, *rest in trial_pairs(path)]
    return [Row(f"Of {len(equal)} pairs of real trials, named as by a simple comparison", "pairs", sum(equal))]


async def _growth(folder: Path, turns: int) -> list[Row]:
    changes = {"first": 0, "middle": turns // 2, "last": turns - 1}
    async with ledger.open(folder / str(turns)) as led:
        await record_tool_loop(led, "baseline", turns)
        for name, turn in changes.items():
            await record_tool_loop(led, name, turns, changed=turn)
        await led.search(limit=1)  # Settles the index, which the first reader would otherwise pay for.
    rows = []
    for name, against in (*((name, "baseline") for name in changes), ("middle", None)):
        async with ledger.open(folder / str(turns)) as led:
            start = time.process_time()
            await led.why(name, against=against)
            work = f"--against, changed at the {name} turn" if against else "on a failure"
            rows.append(Row(f"why {work}, {turns:,} turns", "ms of CPU", 1000 * (time.process_time() - start)))
    return rows


def run(quick: bool) -> Iterator[Row]:
    with scratch() as folder:
        for turns in (50, 500) if quick else (200, 1000, 2000):
            yield from asyncio.run(_growth(folder, turns))
        if SAMPLES.is_dir():
            yield from asyncio.run(_trials(folder))
        yield from asyncio.run(_planted(folder, 100 if quick else 1000))
