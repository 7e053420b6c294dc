"""Blame on a checkout: how often it is right, and its time over 1,000 tasks beside `git blame`."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import median

import ledger
from benchmarks.files import Git, edit, make_tree, timed
from benchmarks.harness import Row, scratch, text
from benchmarks.histories import History, recording_to

_FIRST_SEED = 1000  # The rules were tuned on lower ones.


class Repository:
    """Each task is a run in which a model's reply is saved into `file` and one other file. A commit follows it."""

    def __init__(self, folder: Path) -> None:
        self.url, self._work, self._random = folder / "ledger", folder / "work", Random(3)
        self._others, self.file = make_tree(self._work, 40, 8000), self._work / "module.py"
        self.file.write_text("\n".join(text(0, 100_000).split("\n")[:1000]))
        self.git, self._tasks = Git(self._work / ".git", self._work), 0
        self.git.commit()

    def add_task(self) -> None:
        random = self._random

        @ledger.skill(kind="model")
        def ask(request: int) -> list[str]:
            ledger.annotate(model="coder", prompt=f"request {request}")
            return [f"    value_{random.randrange(10**9)} = compute(value)" for _ in range(random.randint(1, 3))]

        @ledger.skill(kind="tool")
        def save(new_lines: list[str]) -> None:
            lines = self.file.read_text().split("\n")
            for line in new_lines:
                lines[random.randrange(len(lines))] = line
            self.file.write_text("\n".join(lines))
            edit(random, random.choice(self._others), 2)

        self._tasks += 1
        with ledger.run(f"task-{self._tasks}", workspace=self._work):
            save(ask(self._tasks))
        if random.random() < 0.1:  # A person's edit.
            edit(random, self.file, 1)
        self.git.commit()

    def blame(self) -> float:
        """Milliseconds to open the ledger and blame the file."""

        async def work() -> None:
            async with ledger.open(self.url) as led:
                assert sum(line.model == "coder" for line in await led.blame(self.file)) > self._tasks / 2

        return asyncio.run(timed(work))

    def command(self) -> float:
        started, environment = time.perf_counter(), os.environ | {"NODELEDGER_URL": str(self.url)}
        command = [sys.executable, "-m", "ledger", "blame", self.file]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        return (time.perf_counter() - started) * 1000

    def git_blame(self, *options: str) -> float:
        return median(self.git("blame", *options, "--", self.file.name) for _ in range(5))


def times(folder: Path, tasks: int) -> Iterator[Row]:
    repository, first, later = Repository(folder), [], []
    with recording_to(repository.url):
        for _ in range(tasks - 5):
            repository.add_task()
        for _ in range(3):
            shutil.rmtree(folder / "home" / "cache")
            first.append(repository.blame())
        for _ in range(5):
            repository.add_task()
            later.append(repository.blame())
    name, command = f"Blame a checkout, 1,000 lines, {tasks:,} tasks", median(repository.command() for _ in range(5))
    loose = repository.git_blame()
    repository.git("gc", "-q")
    yield Row(f"{name}, after one more", "ms", median(later), "git blame, loose", loose, 1)
    yield Row(f"{name}, after one more", "ms", median(later), "git blame, packed", repository.git_blame(), 1)
    yield Row(f"{name}, the whole command", "ms", command, "git blame, loose", loose, 1)
    following = repository.git_blame("-w", "-M", "-C")
    yield Row(f"{name}, the whole command", "ms", command, "git blame -w -M -C, packed", following)
    yield Row(f"{name}, with no cache", "ms", median(first), "git blame, loose", loose)


def accuracy(histories: int) -> Iterator[Row]:
    counts = Counter[str]()
    for seed in range(_FIRST_SEED, _FIRST_SEED + histories):
        with scratch() as folder:
            (history := History(folder, seed)).grow(30)
            counts += history.score()
    name = f"Of {counts['lines']:,} lines in {histories} histories, {counts['by agents']:,} by agents"
    yield Row(f"{name}: right", "%", 100 * counts["right"] / counts["lines"], "the goal", 99, 1, higher_is_better=True)
    for outcome in ("wrong", "left blank"):
        yield Row(f"{name}: {outcome}", "%", 100 * counts[outcome] / counts["lines"])


def run(quick: bool) -> Iterator[Row]:
    with scratch() as folder:
        yield from times(folder, 200 if quick else 1000)
    yield from accuracy(5 if quick else 40)
