"""`nodeledger stats` by model and day, beside DuckDB on a Parquet file of the same rows. Each is a new process."""

import asyncio
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import ledger
from benchmarks.harness import Row, scratch
from ledger.tasks.change import Change, commit
from ledger.tasks.spec import NodeSpec
from ledger.tasks.task import Task

MODELS = ("claude-sonnet-4-5", "claude-haiku-4-5", "gpt-5", "gpt-4o-mini", "gemini-2.5-pro")
START, DAYS = 1_780_000_000 * 10**6, 30
QUERY = """
    SELECT model, strftime(started_at, '%Y-%m-%d') AS day, count(*), count_if(status = 'failed'), sum(input_tokens),
        sum(output_tokens), sum(cache_read_tokens), sum(cache_write_tokens), sum(total_tokens), sum(cost_usd),
        quantile_cont(duration_ms, [0.5, 0.95])
    FROM '{}' GROUP BY ALL ORDER BY ALL
"""
DUCKDB = "import duckdb, json, sys; print(json.dumps(duckdb.sql(sys.argv[1]).fetchall()))"


def step(rng: random.Random, number: int, events: int) -> NodeSpec:
    """Model calls and tool calls take turns."""
    started = START + number * DAYS * 86_400 * 10**6 // events
    spec = NodeSpec(name=f"tool_{rng.randrange(9)}", kind="tool", arguments={"step": number % 100}, result="done")
    spec.started, spec.ended = started, started + int(rng.lognormvariate(13, 1))
    spec.status = "failed" if rng.random() < 0.02 else "completed"
    if number % 2:
        given, made = rng.randrange(500, 50_000), rng.randrange(10, 2000)
        spec.name, spec.kind = "chat", "model"
        spec.metrics = {"input_tokens": given, "output_tokens": made, "cached_tokens": rng.randrange(given)}
        spec.context = {"model": rng.choice(MODELS), "response_id": f"msg_{number:024}"}
    return spec


async def build(url: Path, events: int) -> None:
    import duckdb

    rng = random.Random(1)
    async with ledger.open(url) as led:
        for first in range(0, events // 100, 20):
            changes = [Change(Task.new(led.storage)) for _ in range(20)]
            for number, change in enumerate(changes, first):
                change.start_task(f"task-{number}")
                for place in range(1, 100):
                    change.add_node(step(rng, number * 100 + place, events))
            await commit(*changes)
        began = time.process_time()
        await led.stats()
        indexing = time.process_time() - began
        await led.export_rows(rows := url.with_suffix(".jsonl"))
    duckdb.sql(f"COPY (FROM read_json('{rows}')) TO '{url.with_suffix('.parquet')}'")
    rows.unlink()
    url.with_suffix(".indexing").write_text(str(indexing))


def timed(*arguments: str) -> tuple[float, list]:
    began = time.perf_counter()
    printed = subprocess.run([sys.executable, *arguments], capture_output=True, check=True).stdout
    return time.perf_counter() - began, json.loads(printed)


def run(quick: bool) -> Iterator[Row]:
    """BENCH_LEDGERS can name a folder that keeps the ledger between runs."""
    events = 100_000 if quick else 1_000_000
    with scratch() as folder, patch.dict(os.environ, NODELEDGER_KEY="a key for benchmarks, and not a secret"):
        url = Path(os.environ.get("BENCH_LEDGERS") or folder) / f"usage-{events}"
        if not url.with_suffix(".indexing").exists():
            shutil.rmtree(url, ignore_errors=True)
            asyncio.run(build(url, events))
        ours = ("-m", "ledger", "--ledger", str(url), "stats", "--by", "model", "--by", "day", "--json")
        theirs = ("-c", DUCKDB, QUERY.format(url.with_suffix(".parquet")))
        rounds = [(timed(*ours), timed(*theirs)) for _ in range(7)]
        (_, our_rows), (_, their_rows) = rounds[0]
        assert [[row[name] for name in ("model", "day", "calls", "total_tokens")] for row in our_rows] == [
            [*row[:3], row[8]] for row in their_rows
        ]
        mine, duck = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
        yield Row(f"stats by model and day, {events:,} events", "s", mine, "DuckDB on Parquet", duck, 0.5)
        first = float(url.with_suffix(".indexing").read_text())
        yield Row(f"First report, which indexes all {events:,} events", "s of CPU", first)
