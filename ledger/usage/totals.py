"""Totals over many tasks, from the index."""

from collections.abc import Sequence
from dataclasses import dataclass

from ledger.log.log import Log
from ledger.search.nodes import TaskSummary
from ledger.store.queries import TaskScope
from ledger.store.sql import LISTED, all_of, within

_KEPT_DURATIONS = 20_000


@dataclass(frozen=True)
class Counts:
    tasks: int
    nodes: int
    tokens: int
    faults: int


async def count_within(log: Log, scope: TaskScope) -> Counts:
    where = all_of([LISTED, *within(scope)])
    sql = f"SELECT COUNT(*), SUM(t.nodes), SUM(t.tokens), SUM(t.faults) FROM tasks t WHERE {where.sql}"
    (totals,) = await log.query(lambda session: session.execute(sql, where.parameters))
    return Counts(*(int(total or 0) for total in totals))


class Durations:
    """From the start of a task's first node to the end of its last. Each is kept until its task changes."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._kept: dict[TaskSummary, float | None] = {}

    async def of(self, tasks: Sequence[TaskSummary]) -> dict[TaskSummary, float | None]:
        """Return milliseconds, or None for a task with no nodes."""
        found = {task: self._kept[task] for task in tasks if task in self._kept}
        if wanted := {task.cursor: task for task in tasks if task not in found}:
            sql = (
                "SELECT e.task, MAX(n.started + COALESCE(n.duration, 0)) - MIN(n.started) "
                "FROM task_events e CROSS JOIN nodes n WHERE n.seq = e.seq AND n.seq != e.task AND e.task IN (?) "
                "GROUP BY e.task"
            )
            spans: dict[int, int] = dict(await self._log.query(lambda session: session.execute_in(sql, wanted)))
            found |= {task: spans[key] / 1000 if key in spans else None for key, task in wanted.items()}
            self._kept = self._kept | found if len(self._kept) < _KEPT_DURATIONS else dict(found)
        return found
