"""The faults. Each is a generator that leaves files in place, and yields what it did and what was acknowledged."""

import asyncio
import json
import os
import random
import resource
import signal
from collections import Counter
from functools import cached_property, partial

from tests.faults.child import CHANGES, REPORT, SYNCS, WRITES, one_thread, run_child
from tests.faults.disk import Disk, everything, nothing, read_files, write_files


def judge(operation, reports):
    """Raise unless the storage keeps what was acknowledged, and the operation can be finished."""

    async def work():
        await operation.check(reports)
        more = []
        await operation.finish(lambda *facts: more.append(list(facts)))
        await operation.check([*reports, *more])
        await operation.check_can_be_written()

    asyncio.run(work())


def some(trials, limit, seed):
    return trials if limit is None or len(trials) <= limit else sorted(random.Random(seed).sample(trials, limit))


class Campaign:
    """One operation, from one starting state. `limit` caps the trials of each fault; without it all are made."""

    def __init__(self, kind, folder, seed, *, limit=None, kills=0, at=(), sabotage=()):
        self.root, self._trace = folder / "disk", folder / "trace"
        self._seed, self._limit, self._kills, self._sabotage = seed, limit, kills, sabotage
        self._at = set(at)
        self.root.mkdir(parents=True)
        os.environ["NODELEDGER_HOME"] = str(self.root / "home")
        self.operation = kind(self.root)
        asyncio.run(self.operation.prepare())
        self._start = read_files(self.root)
        self.judge([])  # This also imports, once, what each child will need.

    def judge(self, reports):
        with one_thread():
            judge(self.operation, reports)

    def fail_once(self):
        for index in self._some(self._places(CHANGES)):
            name, number = self._calls[index].name, self._counts(index)[self._calls[index].name] + 1
            outcome = self._run(trace_to=self._trace, inject=[f"{name}:error=EIO:when={number}"])
            if any(call.injected for call in outcome.calls):
                yield f"EIO at {name} {number}", outcome.reports
                if name in SYNCS and (files := self._cut_after_failed_sync(outcome.calls)):
                    write_files(self.root, files)
                    yield f"EIO at {name} {number}, and a power cut at the end", outcome.reports

    def fail_from(self):
        return self._fail_from(CHANGES, "EIO")

    def disk_full(self):
        return self._fail_from(WRITES, "ENOSPC")

    def short_write(self):
        """The kernel's own limit on a file's size, which cuts a write short before it refuses one."""
        largest = max(int(call.arguments[3]) + call.result for call in self._calls if call.name == "pwrite64")
        for size in self._some(range(100, largest, largest // 24)):
            yield f"files limited to {size} bytes", self._run(prepare=partial(_limit_files, size)).reports

    def power_cut(self):
        """Before each sync and after each acknowledgement, lose all, none and some of what is not synced."""
        places = self._places((*SYNCS, REPORT))
        cuts = [(index + (self._calls[index].name == REPORT), share) for index in places for share in (0, 0.5, 0.95, 1)]
        # A cut just after the last acknowledgement is the likeliest to show a missing sync.
        for stop, share in [(len(self._calls), 0), *self._some(cuts)]:
            disk, generator = Disk(self.root, self._start), random.Random(f"{self._seed} {stop} {share}")
            for call in self._calls[:stop]:
                disk.apply(call)
            write_files(self.root, disk.after_power_cut(lambda g=generator, share=share: g.random() < share))
            reports = [json.loads(call.arguments[1]) for call in self._calls[:stop] if call.name == REPORT]
            yield f"power cut after call {stop}, keeping {share:.0%} of what was not synced", reports

    def kill(self):
        """SIGKILL at a random moment, with the product's own threads. A run that finished first does not count."""
        generator, span, landed = random.Random(self._seed), self._run().seconds, 0
        while landed < self._kills:
            moment = generator.random() * span
            outcome = self._run(kill_after=moment)
            # The span follows the machine's load, so that about one run in ten finishes.
            if outcome.killed and ["finished"] not in outcome.reports:
                landed, span = landed + 1, span * 1.02
                yield f"killed after {moment:.4f} s", outcome.reports
            else:
                span *= 0.84

    @cached_property
    def _calls(self):
        """The calls of a run with no fault."""
        outcome = self._run(trace_to=self._trace, inject=self._sabotage)
        assert outcome.reports[-1] == ["finished"], outcome.reports[-1]
        disk = Disk(self.root, self._start)
        for call in outcome.calls:
            disk.apply(call)
        assert disk.after_power_cut(everything) == read_files(self.root), "the model of the disk missed a change"
        return [call for call in outcome.calls if not call.injected]

    def _run(self, **options):
        write_files(self.root, self._start)
        return run_child(self.operation.run, **options)

    def _places(self, names):
        return [
            index
            for index, (name, *_) in enumerate(self._calls)
            if name in names and (not self._at or self._at & {name, f"{name}:{self._counts(index)[name] + 1}"})
        ]

    def _counts(self, index):
        return Counter(call.name for call in self._calls[:index])

    def _some(self, trials):
        return some(trials, self._limit, self._seed)

    def _fail_from(self, names, error):
        for index in self._some(self._places(names)):
            counts, first = self._counts(index), self._calls[index].name
            rules = [f"{name}:error={error}:when={counts[name] + 1}+" for name in names]
            outcome = self._run(trace_to=self._trace, inject=rules)
            if any(call.injected for call in outcome.calls):
                yield f"{error} from {first} {counts[first] + 1} on", outcome.reports

    def _cut_after_failed_sync(self, calls):
        """Shows a failure that was ignored. SQLite does ignore that of a directory, so those are left out."""
        disk = Disk(self.root, self._start)
        for call in calls:
            if call.injected and call.name == "fdatasync" and disk.is_directory(call.arguments[0]):
                return None
            disk.apply(call)
        return disk.after_power_cut(nothing)


def _limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


FAULTS = {
    "power-cut": Campaign.power_cut,
    "kill": Campaign.kill,
    "fail-once": Campaign.fail_once,
    "fail-from": Campaign.fail_from,
    "disk-full": Campaign.disk_full,
    "short-write": Campaign.short_write,
}
