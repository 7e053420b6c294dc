"""Each feature through each interface: `python -m benchmarks.interfaces [--quick] [FOLDER_TO_IMPORT]`.

The same small task is added to ledgers of several sizes, and each figure is the median of a few calls on it.
Python and HTTP calls are to an open ledger. A command is a whole process, and its peak memory is given too.
"""

import asyncio
import inspect
import logging
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx

import ledger
from benchmarks.growth import built
from benchmarks.harness import scratch, text
from ledger.server import Server

CALLS = 7
COMMAND_CALLS = 3
TASK, NODE, OTHER = "subject", "subject:040", "subject:041"


class Feature(NamedTuple):
    name: str
    call: Callable
    """Takes a ledger and a trace, either async or blocking."""
    command: str | None
    route: str | None


def features(folder: Path) -> list[Feature]:
    work, out = folder / "work", folder / "out"
    step = {"type": "step", "arguments": {"text": text(1)}}
    return [
        Feature("tasks", lambda led, _: led.tasks(limit=50), "tasks --limit 50", "/v1/tasks?limit=50"),
        Feature("search", lambda led, _: led.search(name="edit"), "search --name edit", "/v1/search?name=edit"),
        Feature("search text", lambda led, _: led.search("marimba"), "search marimba", "/v1/search?text=marimba"),
        Feature("locate", lambda led, _: led.locate("marimba 7"), f"locate {folder / 'sought'}", None),
        Feature("node", lambda _, trace: trace.get_node("040"), f"trace {TASK} show 040", f"/v1/nodes/{NODE}"),
        Feature("resume", lambda _, trace: trace.get_resume_info("040"), f"resume {TASK} --at 040", None),
        Feature("lineage", lambda led, _: led.lineage(NODE), f"lineage {NODE}", f"/v1/nodes/{NODE}/lineage"),
        Feature("why", lambda led, _: led.why(NODE), f"why {NODE}", f"/v1/nodes/{NODE}/why"),
        Feature(
            "compare",
            lambda led, _: led.compare(NODE, OTHER),
            f"compare {NODE} {OTHER}",
            f"/v1/compare?left={NODE}&right={OTHER}",
        ),
        Feature(
            "diff",
            lambda _, trace: trace.diff_nodes("001", "040"),
            f"diff {TASK} 001 040",
            f"/v1/tasks/{TASK}/diff?a=001&b=040",
        ),
        Feature(
            "blame",
            lambda _, trace: trace.blame_file("040", "a.py"),
            f"blame {TASK} a.py --at 040",
            f"/v1/nodes/{NODE}/blame?path=a.py",
        ),
        Feature("restore", lambda _, trace: trace.restore("040", work), f"restore {TASK} 040 {work}", None),
        Feature("prove", lambda led, _: led.prove(NODE), f"prove {NODE}", f"/v1/nodes/{NODE}/proof"),
        Feature(
            "export", lambda led, _: led.export_to(TASK, "atif", out), f"export {TASK} --format atif -o {out}", None
        ),
        Feature("bundle", lambda led, _: led.bundle(TASK, out), f"bundle {TASK} -o {out}", None),
        Feature("erase, preview", lambda led, _: led.erase(TASK, dry_run=True), f"erase --task {TASK}", None),
        Feature("snapshot", lambda _, trace: trace.snapshot(work), f"snapshot {TASK} {work}", None),
        Feature("merge", lambda _, trace: trace.merge_nodes("040", "041"), f"merge {TASK} 040 041", None),
        Feature("append", lambda _, trace: trace.add_node(step, text(2)), None, "POST /v1/nodes"),
    ]


async def median_ms(call: Callable, count: int) -> float:
    times: list[float] = []
    while len(times) < count and sum(times) < 3000:
        start = time.perf_counter()
        if inspect.isawaitable(outcome := call()):
            await outcome
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def run_command(url: Path, words: str, peaks: list[float]) -> None:
    command = [str(Path(sys.executable).with_name("nodeledger")), "--ledger", str(url), *words.split()]
    # Started by a small parent: a child's peak counts the memory of the process that it was forked from.
    parent = (
        "import os, sys; pid = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ); _, status, use = os.wait4(pid, 0)"
    )
    parent += "; print(use.ru_maxrss); sys.exit(status != 0)"
    done = subprocess.run([sys.executable, "-S", "-c", parent, *command], check=True, capture_output=True)
    peaks.append(int(done.stdout.split()[-1]) / (2**20 if sys.platform == "darwin" else 2**10))


async def measure(url: Path, folder: Path) -> dict[str, list[float | None]]:
    (folder / "sought").write_text("marimba 7")
    figures: dict[str, list[float | None]] = {}
    async with ledger.open(url) as led, Server(led, port=0) as server:
        trace, lines = await led.trace(TASK, force=True), text(0, 20_000).splitlines(keepends=True)
        for number in range(41):
            lines[number * 7] = f"changed = {number}\n"
            action = {"type": "edit", "arguments": {"text": text(number)}}
            await trace.add_node(
                action, f"marimba {number}", files={"a.py": "".join(lines)}, parent="020" if number == 40 else None
            )
        token = await led.create_token(f"benchmark-{time.time_ns()}", "admin")
        client = httpx.AsyncClient(
            base_url=server.url, headers={"Authorization": f"Bearer {token.secret}"}, trust_env=False
        )
        twin = ledger.BlockingLedger(led)
        twin_trace, body = (
            twin.trace(TASK),
            {"task": TASK, "action": {"type": "step", "text": text(1)}, "result": text(2)},
        )

        async def request(route: str) -> None:
            (
                await (client.post(route[5:], json=body) if route.startswith("POST") else client.get(route))
            ).raise_for_status()

        async with client:
            for name, call, command, route in features(folder):
                peaks: list[float] = []
                figures[name] = [
                    await median_ms(partial(call, led, trace), CALLS),
                    await median_ms(partial(call, twin, twin_trace), CALLS),
                    await median_ms(partial(request, route), CALLS) if route else None,
                    await median_ms(partial(run_command, url, command, peaks), COMMAND_CALLS) if command else None,
                    max(peaks, default=None),
                ]
    return figures


@contextmanager
def imported(source: str | None) -> Iterator[Path]:
    with scratch() as folder:
        with ledger.open(folder / "ledger") as led:
            if source:
                led.import_files(source)
        yield folder / "ledger"


def main() -> None:
    logging.getLogger("ledger").setLevel(logging.ERROR)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sources = [word for word in sys.argv[1:] if word != "--quick"]
    ledgers = {"Empty": imported(None)} | ({"Imported runs": imported(sources[0])} if sources else {})
    ledgers |= {
        f"{size:,} events": built(size) for size in ((10_000,) if "--quick" in sys.argv else (10_000, 1_000_000))
    }
    columns = {}
    for heading, opening in ledgers.items():
        with opening as url, TemporaryDirectory() as folder:
            columns[heading] = asyncio.run(measure(url, Path(folder)))
    print("Each cell: ms async / blocking / HTTP / command, and the command's peak MB.\n")
    print(f"| Feature | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name in columns["Empty"]:
        cells = [
            ["–" if figure is None else f"{figure:.{int(figure < 10)}f}" for figure in column[name]]
            for column in columns.values()
        ]
        print(f"| {name} | {' | '.join(' / '.join(cell[:4]) + f' ({cell[4]})' for cell in cells)} |")


if __name__ == "__main__":
    main()
