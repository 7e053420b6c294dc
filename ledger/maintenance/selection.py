"""Which tasks an erasure takes, and which of them a hold keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

from blobstore.sql import Session
from ledger.errors import InvalidInputError, TraceNotInitializedError
from ledger.log.ids import TaskId, format_id, parse_id
from ledger.log.rows import TaskRow
from ledger.log.state import LogState
from ledger.maintenance.policies import Holds
from ledger.maintenance.tasks_with_baggage import TasksWithBaggage
from ledger.store.local import log_of
from ledger.store.queries import FindTask
from ledger.store.sql import Condition, all_of
from ledger.store.storage import Storage
from ledger.tasks.lookup import find_task_row, task_named
from ledger.times import moment

_PAGE = 512


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A task is selected if it passes every test that is given."""

    task: TaskRow | None = None
    terms: Sequence[int] = ()
    idle_since: int | None = None
    retention: int | None = None
    """The retention period in seconds, if the retention policy made this selection."""

    @property
    def cause(self) -> str:
        given = {"task": self.task, "baggage": self.terms, "age": self.idle_since is not None}
        return "retention" if self.retention else ", ".join(name for name, value in given.items() if value)

    def is_old_enough(self, task: TaskRow) -> bool:
        return self.idle_since is None or task.updated < self.idle_since


@dataclass(frozen=True)
class SelectedTask:
    """A task that an erasure selected, and the ids of any holds that keep it."""

    task_id: str
    """Masked."""
    id: str
    events: int
    updated_at: datetime
    holds: list[str]


class Chosen(NamedTuple):
    row: TaskRow
    holds: list[str]

    def described(self) -> SelectedTask:
        row = self.row
        return SelectedTask(row.name or "", format_id(row.uuid), row.events, moment(row.updated), self.holds)


Family = list[Chosen]
"""A task, after the earlier trees of its name that forced restarts replaced. They go in that order, or not at all."""


async def chosen_task(storage: Storage, reference: str, *, exact: bool) -> TaskRow:
    """With `exact`, a prefix is not enough: erasing `run-1` a second time must not take `run-10`."""
    row, uuid = await task_named(storage, reference), parse_id(reference)
    other = await storage.query(FindTask(TaskId(uuid))) if uuid else None
    if row and other and row.uuid != other.uuid:
        raise InvalidInputError(
            f"{reference} is the UUID of task {other.name}, and also the id of the task whose UUID is "
            f"{format_id(row.uuid)}; name the one that you mean in that other way"
        )
    if found := row or other:
        return found
    if not exact:
        return await find_task_row(storage, reference)
    advice = "erasing takes a task's whole id or its UUID"
    try:
        advice += f", and the one task that begins so is {(await find_task_row(storage, reference)).name!r}"
    except InvalidInputError as ambiguous:
        advice += f", and {ambiguous}"
    except TraceNotInitializedError:
        pass
    raise TraceNotInitializedError(f"there is no task {reference!r}; {advice}")


def with_holds(session: Session, holds: Holds, rows: Sequence[TaskRow]) -> Family:
    """A hold on one tree also keeps the later ones: without them, the name would lead to the replaced tree again."""
    keeping: dict[str, None] = {}
    family = []
    for row in rows:
        keeping |= dict.fromkeys(holds.on(session, row))
        family.append(Chosen(row, list(keeping)))
    return family


async def select(storage: Storage, selection: Selection, holds: Holds) -> tuple[list[Family], int]:
    """Return the selected tasks, oldest first, and how many others have baggage that cannot be matched."""
    log, matching = log_of(storage), TasksWithBaggage(selection.terms)
    await matching.read_earlier(storage)
    numbers = await log.query(partial(_matches, selection, matching, log.state))
    taken: set[int] = set()
    families: list[Family] = []

    def page(wanted: list[int], session: Session) -> None:
        rows = [TaskRow.stored(row) for row in session.execute_in("SELECT * FROM tasks WHERE id IN (?)", wanted)]
        holds.catch_up(session)
        for row in sorted(rows, key=lambda row: -row.id):
            if row.id not in taken:
                query = "SELECT * FROM tasks WHERE (alias = ? OR name = ?) AND replaced = 1 AND id < ? ORDER BY id"
                earlier = [TaskRow.stored(found) for found in session.execute(query, (row.alias, row.name, row.id))]
                taken.update(tree.id for tree in earlier)
                families.append(with_holds(session, holds, [*earlier, row]))

    for start in range(0, len(numbers), _PAGE):
        await log.read(partial(page, numbers[start : start + _PAGE]))
    return families[::-1], len(matching.unreadable - {tree.row.uuid for family in families for tree in family})


def _matches(selection: Selection, matching: TasksWithBaggage, state: LogState, session: Session) -> list[int]:
    conditions = [Condition("name IS NOT NULL")]
    if selection.task:
        conditions.append(Condition("id = ?", [selection.task.id]))
    if selection.idle_since is not None:
        conditions.append(Condition("updated < ?", [selection.idle_since]))
    where = all_of(conditions)
    if not selection.terms:
        query = f"SELECT id FROM tasks WHERE {where.sql} ORDER BY id DESC"
        return [number for (number,) in session.execute(query, where.parameters)]
    matching.catch_up(session, state)
    query = f"SELECT * FROM tasks WHERE {where.sql} AND id IN (?)"
    rows = map(TaskRow.stored, session.execute_in(query, matching.numbers(session), where.parameters))
    return sorted((row.id for row in rows if matching.terms_of(row).issuperset(selection.terms)), reverse=True)
