"""Finding and creating tasks by the names that users give."""

from typing import Any

from blobstore.sql import Session
from ledger.errors import InvalidInputError, NodeNotFoundError, TraceAlreadyExistsError, TraceNotInitializedError
from ledger.log.ids import NodeId, TaskId, parse_id
from ledger.log.index import TaskRow
from ledger.search.nodes import find_tasks, name_starts_with
from ledger.store.storage import Storage
from ledger.tasks.change import Change, commit
from ledger.tasks.task import Task
from ledger.tasks.tree import Node
from ledger.values import UNMASKED


def task_named(storage: Storage, session: Session, name: str) -> TaskRow | None:
    """Inside a transaction, find the newest task by its real name, or by the masked one that listings show."""
    if not isinstance(name, str):
        raise InvalidInputError(f"a task id must be text, not {name!r}")
    index = storage.log.state.index
    storage.use(storage.log.guard.secret)
    found = index.task_named(session, storage.alias(name)) if storage.secret else None
    return found or index.task_named(
        session, name if "[masked:" in name and name.isprintable() else UNMASKED.label(name, {})
    )


async def open_task(
    storage: Storage, name: str, *, exist_ok: bool = True, force: bool = False, reveal: bool = True, **start: Any
) -> Task:
    """Resume the task, or create it with the arguments of `Change.start_task`. `force` starts a new tree."""

    def existing(session: Session) -> Task | None:
        row = task_named(storage, session, name)
        return Task.of(storage, row, reveal=reveal) if row else None

    while True:
        found = await storage.log.read(existing)
        if found and not force:
            if not exist_ok:
                raise TraceAlreadyExistsError(f"task {found.name} already exists")
            found.baggage = dict(start.get("baggage") or {})
            return found
        replaces = found.id if found else None

        def name_is_still_free(session: Session, replaces: TaskId | None = replaces) -> bool:
            return ((row := task_named(storage, session, name)) and row.uuid) == replaces

        change = Change(Task.new(storage, reveal=reveal))
        change.start_task(name, replaces=replaces, **start)
        if (await commit(change, decide=name_is_still_free)).added:
            change.task.has_written = False
            return change.task


async def find_task_row(storage: Storage, reference: str) -> TaskRow:
    """Find a task by its id, its UUID, or a prefix that only one id has."""

    def exact(session: Session) -> TaskRow | None:
        # The UUID first, or a task that is named after another's UUID could stand in for it.
        storage.use(storage.log.guard.secret)
        uuid = parse_id(reference)
        row = storage.log.state.index.task(session, TaskId(uuid)) if uuid else None
        return row if row and row.name is not None else task_named(storage, session, reference)

    row = await storage.log.read(exact)
    if row and row.name is not None:
        return row
    prefix = name_starts_with(UNMASKED.label(reference, {}) if not reference.isprintable() else reference)
    matches = await storage.log.query(lambda session: find_tasks(session, [prefix], limit=6)) if reference else []
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = ", ".join(str(match.name) for match in matches[-5:])
        raise InvalidInputError(f"more than one task starts with {reference!r}: {names}{', …' * (len(matches) > 5)}")
    raise TraceNotInitializedError(f"there is no task {reference!r}; `nodeledger tasks` lists them")


async def find_task(storage: Storage, reference: str, *, reveal: bool = True) -> Task:
    return Task.of(storage, await find_task_row(storage, reference), reveal=reveal)


async def find_node(storage: Storage, reference: str, *, reveal: bool = True) -> tuple[Task, Node]:
    """Find a node of any task by its UUID, or as `TASK:LABEL`."""
    if uuid := parse_id(reference):

        def owner(session: Session) -> Task | None:
            storage.use(storage.log.guard.secret)
            node = storage.log.state.index.node(session, NodeId(uuid))
            row = storage.log.state.index.task_numbered(session, node.task) if node else None
            return Task.of(storage, row, reveal=reveal) if row else None

        if (task := await storage.log.read(owner)) is None:
            raise NodeNotFoundError(f"there is no node {reference}")
        tree = await task.tree()
        if uuid in tree.pending:
            raise NodeNotFoundError(f"call {reference} of task {task.name} started and has not finished")
        return task, tree.find(NodeId(uuid))
    name, separator, label = str(reference).rpartition(":")
    if not separator:
        raise InvalidInputError(f"a node is a UUID or TASK:ID, such as my_task:005, not {reference!r}")
    task = await find_task(storage, name, reveal=reveal)
    return task, await task.node(label)
