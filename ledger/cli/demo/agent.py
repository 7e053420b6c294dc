"""A small coding agent. Its model is scripted, so that it needs no network."""

import os
import runpy
import sys
from pathlib import Path

import ledger

FILE = "stats.py"
CRASH_STATUS = 70
SOURCE = """\
def mean(values):
    return sum(values) // len(values)


def spread(values):
    return max(values) - min(values)
"""
FIX, DOCUMENT = "fix the mean", "document the spread"
REQUEST = f"{FIX} for ann@example.com, with api_key=demo-0123456789"
_ANSWERS = {
    FIX: {"old": "sum(values) // len", "new": "sum(values) / len"},
    DOCUMENT: {"old": "    return max", "new": '    """The width of the range."""\n    return max'},
}


@ledger.skill(exclude=["folder"], key=lambda folder, name: name)
def read_file(folder: Path, name: str) -> str:
    """Return a file's text."""
    return (folder / name).read_text()


@ledger.skill(kind="model", context={"model": "scripted"})
def ask_model(goal: str, source: str) -> dict[str, str]:
    """Propose an edit."""
    ledger.annotate(prompt="You are a careful programmer.", metrics={"total_tokens": len((goal + source).split())})
    return _ANSWERS[goal]


@ledger.skill(exclude=["folder"], key=lambda folder, name, old, new: [name, old, new])
def edit_file(folder: Path, name: str, old: str, new: str) -> None:
    """Replace text in a file."""
    (folder / name).write_text((folder / name).read_text().replace(old, new))


@ledger.skill(exclude=["folder"], key=lambda folder, crash: FILE, idempotent=True)
def run_tests(folder: Path, crash: bool) -> str:
    """Check the mean."""
    if crash:
        os._exit(CRASH_STATUS)
    if (mean := runpy.run_path(str(folder / FILE))["mean"]([1, 2])) != 1.5:
        raise AssertionError(f"the mean of 1 and 2 came out as {mean}")
    return "passed"


def work(folder: Path, goal: str, *, crash: bool = False) -> str:
    edit_file(folder, FILE, **ask_model(goal, read_file(folder, FILE)))
    return run_tests(folder, crash)


if __name__ == "__main__":
    with ledger.run(sys.argv[1], workspace=sys.argv[2], agent="fixer", task_input=REQUEST):
        work(Path(sys.argv[2]), FIX, crash=True)
