"""Verifying for many callers at once, and telling each only of its own scope."""

from dataclasses import dataclass
from datetime import UTC, datetime

import anyio

from ledger.log.log import Log
from ledger.store.queries import ListTasks, TaskScope
from ledger.store.storage import Storage
from ledger.verify.report import VerifyReport


@dataclass(frozen=True)
class Verification:
    started_at: datetime
    report: VerifyReport


class Verifier:
    """Verifies the ledger, one run at a time because each reads all of it. Callers who waited share the next run."""

    def __init__(self, log: Log) -> None:
        self._log, self._lock = log, anyio.Lock()
        self._runs = 0
        self.last: Verification | None = None
        self._last_run = 0

    async def run(self) -> Verification:
        from ledger.verify.whole import verify

        begun_before = self._runs
        async with self._lock:
            if self.last is None or self._last_run <= begun_before:
                self._runs += 1
                self.last, self._last_run = Verification(datetime.now(UTC), await verify(self._log)), self._runs
            return self.last


async def limit_to_scope(storage: Storage, report: VerifyReport, scope: TaskScope) -> VerifyReport:
    """Keep the verdict, which is on the whole log, and count and name only what is in the scope."""
    if scope.is_everything:
        return report
    events = {row.name: row.events for row in await storage.query(ListTasks(scope=scope))}
    shown = VerifyReport(
        ok=report.ok,
        events=sum(events.values()),
        problems=[problem for problem in report.problems if problem.task in events],
        notes=["The whole ledger was checked. Only events and problems in the token's scope are counted."],
        key=report.key,
        checkpoint=report.checkpoint,
    )
    if len(shown.problems) < len(report.problems) + report.more_problems:
        shown.add("storage", "there are other problems, which a token with no scope can see")
    if report.notes or report.not_proved:
        shown.not_proved.append("the full report has notes or limits, which a token with no scope can see")
    return shown
