"""Finding and creating tasks by the names that users give."""

from typing import Any

from blobstore.outdated import retry_if_outdated
from ledger.errors import InvalidInputError, NodeNotFoundError, TraceAlreadyExistsError, TraceNotInitializedError
from ledger.log.commits import NameLeadsTo
from ledger.log.ids import NodeId, TaskId, parse_id
from ledger.log.rows import TaskRow
from ledger.store.queries import FindTask, ListTasks
from ledger.store.storage import Storage
from ledger.tasks.change import Change
from ledger.tasks.task import Task
from ledger.tasks.tree import Node
from ledger.values import UNMASKED


def named(storage: Storage, name: str, *, or_uuid: bool = False) -> FindTask:
    """Ask for the newest task with this real name, or with this masked one as listings show it.

    With `or_uuid` the UUID comes first, so that a task that is named after another's UUID cannot stand in for it.
    """
    if not isinstance(name, str):
        raise InvalidInputError(f"a task id must be text, not {name!r}")
    uuid = parse_id(name) if or_uuid else None
    return FindTask(TaskId(uuid) if uuid else None, storage.alias(name) if storage.keys else None, _stored(name))


def name_leads_to(storage: Storage, name: str, task: TaskId | None) -> NameLeadsTo:
    """The precondition that `named` would still find this task or, with None, nothing."""
    return NameLeadsTo(storage.alias(name), _stored(name), task)


def _stored(name: str) -> str:
    return name if "[masked:" in name and name.isprintable() else UNMASKED.label(name, {})


async def task_named(storage: Storage, name: str, *, or_uuid: bool = False) -> TaskRow | None:
    keys = storage.keys
    row = await storage.query(named(storage, name, or_uuid=or_uuid))
    # The query may have brought other keys, and the alias depends on them.
    return row if storage.keys is keys else await task_named(storage, name, or_uuid=or_uuid)


@retry_if_outdated
async def open_task(
    storage: Storage, name: str, *, exist_ok: bool = True, force: bool = False, reveal: bool = True, **start: Any
) -> Task:
    """Resume the task, or create it with the arguments of `Change.start_task`. `force` starts a new tree."""
    await storage.unlock()
    row = await task_named(storage, name)
    if row and not force:
        task = Task.of(storage, row, reveal=reveal)
        if not exist_ok:
            raise TraceAlreadyExistsError(f"task {task.name} already exists")
        task.baggage = dict(start.get("baggage") or {})
        return task
    change, replaces = Change(Task.new(storage, reveal=reveal)), row.uuid if row else None
    change.start_task(name, replaces=replaces, **start)
    await change.commit(name_leads_to(storage, name, replaces))
    change.task.has_written = False
    return change.task


async def find_task_row(storage: Storage, reference: str) -> TaskRow:
    """Find a task by its id, its UUID, or a prefix that only one id has."""
    if row := await task_named(storage, reference, or_uuid=True):
        return row
    prefix = reference if reference.isprintable() else UNMASKED.label(reference, {})
    matches = await storage.query(ListTasks(prefix=prefix, limit=6)) if reference else []
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = ", ".join(str(match.name) for match in matches[-5:])
        raise InvalidInputError(f"more than one task starts with {reference!r}: {names}{', …' * (len(matches) > 5)}")
    raise TraceNotInitializedError(f"there is no task {reference!r}; `nodeledger tasks` lists them")


async def find_task(storage: Storage, reference: str, *, reveal: bool = True) -> Task:
    return Task.of(storage, await find_task_row(storage, reference), reveal=reveal)


def split_reference(reference: str) -> tuple[str, str]:
    """Read `TASK:ID`."""
    name, separator, label = str(reference).rpartition(":")
    if not separator:
        raise InvalidInputError(f"a node is a UUID or TASK:ID, such as my_task:005, not {reference!r:.600}")
    return name, label


async def find_call(storage: Storage, reference: str, *, reveal: bool = True) -> tuple[Task, NodeId]:
    """Find a node of any task by its UUID or as `TASK:ID`, or a call that has not finished by its UUID."""
    if uuid := parse_id(reference):
        if (row := await storage.query(FindTask(node=NodeId(uuid)))) is None:
            raise NodeNotFoundError(f"there is no node {reference}")
        return Task.of(storage, row, reveal=reveal), NodeId(uuid)
    name, label = split_reference(reference)
    task = await find_task(storage, name, reveal=reveal)
    return task, (await task.node(label)).id


async def find_node(storage: Storage, reference: str, *, reveal: bool = True) -> tuple[Task, Node]:
    """Find a node of any task by its UUID, or as `TASK:ID`."""
    task, call = await find_call(storage, reference, reveal=reveal)
    tree = await task.tree()
    if call in tree.pending:
        raise NodeNotFoundError(f"call {reference} of task {task.name} started and has not finished")
    return task, tree.find(call)
