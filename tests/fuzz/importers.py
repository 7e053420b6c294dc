"""Fuzzers of the files that users bring."""

import io
import json
import shutil
from contextlib import suppress

import zstandard

import ledger
from tests.conftest import SAMPLES
from tests.faults.disk import read_files, write_files
from tests.formats.transcripts import (
    chat,
    claude_session,
    codex,
    codex_call,
    codex_turn,
    cursor_session,
    gemini_session,
    lines,
    otlp,
    resolver_output,
    span,
)
from tests.fuzz.mutations import mutate_bytes, mutate_json
from tests.fuzz.specimen import make_specimen, read_task

_LARGEST_SAMPLE = 30_000


def _public_samples():
    """Those that are small and sound, if the samples are there."""
    for kind in ("atif", "chat", "claude-code-codex", "openhands", "otlp", "swe-agent"):
        for path in sorted(SAMPLES.glob(f"{kind}/*.*")):
            if path.stat().st_size <= _LARGEST_SAMPLE:
                data = path.read_bytes()
                with suppress(ValueError):
                    for part in data.splitlines() if path.suffix == ".jsonl" else [data]:
                        json.loads(part)
                    yield data


async def _import(url, source):
    """Whatever is imported must be readable, and leave a ledger that verifies."""
    shutil.rmtree(url, ignore_errors=True)
    async with ledger.open(url) as led:
        try:
            await led.import_files(source)
        finally:
            for task in await led.tasks():
                await read_task(led, task.id)
            assert (await led.verify()).problems == []


async def transcripts(folder):
    await make_specimen(folder / "specimen")
    async with ledger.open(folder / "specimen") as led:
        seeds = [(await led.export("task", form)).encode() for form in ("atif", "otlp")]
    spans = otlp(span(1, attributes={"gen_ai.usage.input_tokens": 7}), span(2, 1, attributes={"input.value": "{}"}))
    seeds += [lines(chat()), lines(*claude_session()), lines(spans), *_public_samples()]
    header = codex("session_meta", id="t", parent_thread_id="p", history_base={"thread_id": "t"})
    spawn = codex_call(
        "c", "spawn_agent", '{"agent_id": "a"}', {"type": "exec_command_end", "call_id": "c", "exit_code": 1}
    )
    seeds += [lines(header, *codex_turn("one", ordinal=1), *spawn), lines(resolver_output())]
    seeds += [lines(*gemini_session(), {"$rewindTo": "g"}), lines(*cursor_session())]

    async def case(generator):
        data = mutate_json(generator, generator.choice(seeds))
        if generator.random() < 0.1:
            data = zstandard.compress(data)
            data = generator.choice([data, mutate_bytes(generator, data)])
        await _import(folder / "ledger", io.BytesIO(data))

    return case


async def task_folders(folder):
    await make_specimen(folder / "specimen")
    async with ledger.open(folder / "specimen") as led:
        await led.export_to("task", "akg", root := folder / "task")
    seeds = [read_files(root)]
    if (sample := SAMPLES / "akg" / "relu").is_dir():
        seeds.append({root / path.relative_to(sample): data for path, data in read_files(sample).items()})

    async def case(generator):
        files = generator.choice(seeds)
        path = generator.choice([root / "trace.json", generator.choice([p for p in files if p.suffix == ".json"])])
        write_files(root, files | {path: mutate_json(generator, files[path])})
        await _import(folder / "ledger", root)

    return case
