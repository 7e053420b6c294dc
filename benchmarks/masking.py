"""The CPU time of masking. With NODELEDGER_BASELINE set to another checkout, that is measured by turns beside this."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, text

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = ROOT.parent / "shared" / "samples"


def sample_records() -> Iterator[Any]:
    """Yield the records of the public agent logs."""
    for path in sorted(SAMPLES.rglob("*.jsonl")):
        yield from (json.loads(line) for line in path.read_text().split("\n") if line.strip())
    for path in sorted([*SAMPLES.rglob("*.json"), *SAMPLES.rglob("*.traj")]):
        if "vectors" not in path.parts and path.parent != SAMPLES:
            yield json.loads(path.read_text())


def _measure() -> dict[str, float]:
    import re2  # noqa: F401 - Importing it is no part of masking.

    from ledger.values import Masker, encode

    def best(work: Callable[[Masker], object], rounds: int = 5) -> float:
        times = []
        for _ in range(rounds):
            masker, start = Masker(b"k" * 32), time.process_time()
            work(masker)
            times.append(time.process_time() - start)
        return min(times) * 1000

    def encoding(values: list[Any]) -> Callable[[Masker], object]:
        return lambda masker: [encode(value, masker, {}).exact for value in values]

    files = [text(number, 16384).encode() for number in range(500)]
    calls = [{"name": "run", "args": ["git", "show", f"HEAD~{n}"], "out": text(n), "ok": [n, 0]} for n in range(5000)]
    return {
        "Mask a process's first value": best(encoding(["hello"]), 1),
        "Mask its next 200 KB, while patterns are still being compiled": best(encoding(calls[::25]), 1),
        "Mask 5,000 tool calls of 1 KB": best(encoding(calls)),
        "Mask 8 MB of source files": best(lambda masker: [masker.data(file, {}, personal=False) for file in files]),
        **({"Mask the public agent logs": best(encoding(list(sample_records())))} if SAMPLES.is_dir() else {}),
    }


def _measure_in(checkout: str | Path) -> dict[str, float]:
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{ROOT}"}
    done = subprocess.run([sys.executable, "-P", __file__], env=environment, capture_output=True, check=True)
    return dict(json.loads(done.stdout))


def run(quick: bool) -> Iterator[Row]:
    checkouts = [ROOT, *filter(None, [os.environ.get("NODELEDGER_BASELINE")])]
    rounds = [[_measure_in(checkout) for checkout in checkouts] for _ in range(1 if quick else 4)]
    for work in rounds[0][0]:
        ours, *theirs = (min(each[work] for each in side) for side in zip(*rounds, strict=True))
        yield Row(work, "ms", ours, "baseline", theirs[0], 1 / 1.1) if theirs else Row(work, "ms", ours)


if __name__ == "__main__":
    print(json.dumps(_measure()))
