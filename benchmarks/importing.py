"""How fast `nodeledger import` reads a Claude Code transcript, and in how much memory."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from uuid import UUID

from benchmarks.harness import Row, scratch, text

# Most tool results are short, and a few are whole files.
RESULT_SIZES = (100, 300, 200, 1500, 150, 4000, 600, 120, 12000, 900)
SETTINGS = {"isSidechain": False, "userType": "external", "cwd": "/work/app", "version": "2.1.0", "gitBranch": "main"}
MEASURED = """
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from ledger.cli import cli
assert not cli(standalone_mode=False)
print(getrusage(RUSAGE_SELF).ru_maxrss + getrusage(RUSAGE_CHILDREN).ru_maxrss)
"""


def turn(number: int) -> Iterator[dict[str, object]]:
    """A reply on two lines, the second a tool call, and its result, which the format writes twice."""
    usage = {"input_tokens": 4, "cache_creation_input_tokens": number % 900, "cache_read_input_tokens": 20_000 + number}
    usage |= {"output_tokens": 90 + number % 200, "service_tier": "standard"}
    reply = {"id": f"msg_{number:024x}", "type": "message", "role": "assistant", "model": "claude", "usage": usage}
    call, output = f"toolu_{number:024x}", text(number, RESULT_SIZES[number % len(RESULT_SIZES)])
    for block in (
        {"type": "text", "text": text(number, 250)},
        {"type": "tool_use", "id": call, "name": "Bash", "input": {"command": text(number, 180)}},
    ):
        yield {"type": "assistant", "requestId": f"req_{number:024x}", "message": reply | {"content": [block]}}
    result = {"type": "tool_result", "tool_use_id": call, "content": output}
    details = {"stdout": output, "stderr": "", "interrupted": False}
    yield {"type": "user", "message": {"role": "user", "content": [result]}, "toolUseResult": details}


def write_transcript(path: Path, size: int) -> None:
    began, parent = datetime(2026, 1, 1, tzinfo=UTC), None
    with path.open("w") as file:
        for line, record in enumerate(record for number in count() for record in turn(number)):
            uuid, timestamp = str(UUID(int=line + 1)), (began + timedelta(seconds=line)).isoformat()
            record |= {"uuid": uuid, "parentUuid": parent, "sessionId": "session", "timestamp": timestamp}
            size -= file.write(json.dumps(SETTINGS | record, separators=(",", ":")) + "\n")
            parent = uuid
            if size <= 0:
                return


def timed_import(path: Path, ledger: Path) -> tuple[float, float]:
    """Return the command's seconds, and the peak resident megabytes of its two processes added together."""
    began = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, "--ledger", str(ledger), "import", str(path)]
    peak = subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]
    return time.perf_counter() - began, int(peak) / (1e6 if sys.platform == "darwin" else 1e3)


def run(quick: bool) -> Iterator[Row]:
    megabytes = 50 if quick else 1000
    with scratch() as folder:
        write_transcript(path := folder / "session.jsonl", megabytes * 10**6)
        seconds, memory = timed_import(path, folder / "ledger")
        work = f"Import a {megabytes:,} MB Claude Code transcript"
        yield Row(work, "MB/s", megabytes / seconds, "the goal", 20, 1, higher_is_better=True)
        yield Row(f"{work}, peak memory", "MB", memory, "the limit", 300, 1)
