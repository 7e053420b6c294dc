"""Adding one event to a task from a short-lived process, with the files of a directory as they are at that moment."""

import fcntl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from msgspec import structs

from ledger.files.snapshots import OutsideEdits, commit_with_scan, workspace_of
from ledger.log.ids import NodeId
from ledger.store.storage import Storage
from ledger.tasks.change import Change
from ledger.tasks.lookup import open_task
from ledger.tasks.spec import NodeSpec
from ledger.tasks.task import Task
from ledger.tasks.tree import TaskTree

_MOST_IN_FLIGHT = 64


def lock_path(storage: Storage, name: str) -> Path:
    folder = storage.store.home / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


class LockedTask:
    """A task whose lock this process holds, with its tree as it was when the lock was taken."""

    def __init__(self, task: Task, tree: TaskTree, directory: str | None) -> None:
        self.task, self.tree, self.directory = task, tree, directory

    async def note_edits(self, writing: Sequence[NodeId]) -> None:
        """Give changes that no call made a node of their own. While any call is `writing`, they may be its work."""
        if self.directory is None or writing:
            return
        head = await self.task.node(None)
        edits = OutsideEdits(self.directory, is_first=head.snapshot is None and len(self.tree.nodes) == 1)
        workspace = workspace_of(self.task, self.directory)
        await commit_with_scan(
            self.task, workspace, lambda change, scan: edits.record(change, head.snapshot, scan.root)
        )

    async def start(self, spec: NodeSpec) -> None:
        change = Change(self.task)
        change.start_call(spec)
        await change.commit()

    async def add(self, spec: NodeSpec, writing: Sequence[NodeId], *, writes: bool) -> str:
        """Add a node and return its label. If it `writes`, the changes to the files are credited to it."""
        if spec.id in self.tree.pending:
            _, event = self.tree.pending[spec.id]
            spec.announced, spec.started = True, spec.started or event.time
        if writes and self.directory is not None:
            spec.in_flight = writing[:_MOST_IN_FLIGHT]
            return await commit_with_scan(
                self.task,
                workspace_of(self.task, self.directory),
                lambda change, scan: change.add_node(structs.replace(spec, snapshot=scan.root)),
            )
        await self.note_edits(writing)
        change = Change(self.task)
        added = change.add_node(spec)
        return (await change.commit()).label(added)


@asynccontextmanager
async def lock_task(storage: Storage, name: str, directory: str | None, **start: Any) -> AsyncIterator[LockedTask]:
    """Processes of one machine take turns, so that parallel calls make one line of nodes and not a fork each."""
    with lock_path(storage, storage.alias(name)[:1].hex()).open("a") as lock:
        await anyio.to_thread.run_sync(fcntl.flock, lock, fcntl.LOCK_EX)
        task = await open_task(storage, name, **start)
        yield LockedTask(task, await task.tree(), directory)
