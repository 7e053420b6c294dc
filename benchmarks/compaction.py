"""Disk after `compact`, and what compaction and erasure cost."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path

import ledger
from benchmarks.harness import Row, disk_usage, scratch, text


async def _conversation(path: Path, turns: int) -> None:
    """Each turn sends the whole conversation so far, and gets one more message of 1 KiB."""
    async with ledger.open(path) as led:
        trace = await led.trace("chat")
        messages: list[dict[str, str]] = []
        for turn in range(turns):
            reply = {"role": ("user", "assistant")[turn % 2], "content": text(turn)}
            await trace.add_node(action={"type": "chat", "arguments": {"messages": messages}}, result=reply)
            messages.append(reply)


async def _tasks(path: Path, tasks: int, steps: int) -> None:
    async def fill(number: int) -> None:
        trace = await led.trace(f"task-{number}")
        for piece in range(number * steps * 2, (number + 1) * steps * 2, 2):
            await trace.add_node(action={"type": "step", "text": text(piece)}, result=text(piece + 1))

    async with ledger.open(path) as led:
        await asyncio.gather(*map(fill, range(tasks)))


def _seconds(path: Path, method: str, *arguments: str) -> float:
    with ledger.open(path) as led:
        start = time.perf_counter()
        getattr(led, method)(*arguments)
        elapsed = time.perf_counter() - start
        if not led.verify().ok:
            raise SystemExit(f"the ledger does not verify after {method}")
    return elapsed


def run(quick: bool) -> Iterator[Row]:
    turns = 1000
    with scratch() as folder:
        path = folder / "chat"
        asyncio.run(_conversation(path, turns))
        _seconds(path, "compact")
        ratio = disk_usage(path) / (turns * 1024)
        work = f"Disk after compact, {turns:,} turns of one 1 KiB message"
        yield Row(work, "× unique bytes", ratio, "the allowance", 0.75, 1.0)

        path, tasks, steps = folder / "tasks", 100, 20 if quick else 200
        asyncio.run(_tasks(path, tasks, steps))
        size, before = f"{tasks * steps:,} events", disk_usage(path)
        yield Row(f"First compact, {size}", "s", _seconds(path, "compact"))
        yield Row(f"Disk after compact, {size}", "MB", disk_usage(path) / 1e6, "as written", before / 1e6)
        yield Row(f"Compact with nothing to do, {size}", "s", _seconds(path, "compact"))
        yield Row(f"Erase one task of {tasks}, {size}", "s", _seconds(path, "erase", "task-7"))
