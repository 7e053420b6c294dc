"""Adding one event to a task from a short-lived process, with the files of a directory as they are at that moment."""

import fcntl
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from msgspec import structs

from blobstore import CollectedError, Digest
from ledger.files.snapshots import add_capture, workspace_of
from ledger.log.ids import NodeId, label_of
from ledger.store.storage import Storage
from ledger.tasks.change import Change, NodeSpec
from ledger.tasks.lookup import open_task
from ledger.tasks.task import Task
from ledger.tasks.tree import TaskTree

_MOST_IN_FLIGHT = 64


def lock_path(storage: Storage, name: str) -> Path:
    folder = storage.log.guard.keyring.home / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


class Turn:
    def __init__(self, task: Task, tree: TaskTree, directory: str | None) -> None:
        self.task, self.tree, self.directory = task, tree, directory

    async def note_edits(self, writing: Sequence[NodeId]) -> None:
        """Give changes that no call made a node of their own. While any call is `writing`, they may be its work."""
        if self.directory is None or writing:
            return
        head = await self.task.node(None)

        def record(change: Change, root: Digest) -> None:
            if head.snapshot is None and len(self.tree.nodes) == 1:
                change.update(head.id, snapshot=root)
            elif root != head.snapshot:
                action = {"type": "external_edit", "arguments": {"directory": self.directory}}
                change.add_node(NodeSpec(name="external_edit", action=action, kind="external", snapshot=root))

        await self._commit_with_files(self.directory, record)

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
            return await self._commit_with_files(
                self.directory, lambda change, root: change.add_node(structs.replace(spec, snapshot=root))
            )
        await self.note_edits(writing)
        change = Change(self.task)
        added = change.add_node(spec)
        await change.commit()
        return label_of(added.number)

    async def _commit_with_files(self, directory: str, record: Callable[[Change, Digest], object]) -> str:
        workspace = workspace_of(self.task, directory)
        while True:
            with suppress(CollectedError):  # A collection may have taken blobs that were written ahead.
                scan, change = await workspace.scan(self.task.storage.masker), Change(self.task)
                add_capture(change, scan)
                record(change, scan.root)
                if change.events:
                    await change.commit()
                label = (await self.task.node(None)).label
                workspace.accept(scan, label)
                return label


@asynccontextmanager
async def take_turn(storage: Storage, name: str, directory: str | None, **start: Any) -> AsyncIterator[Turn]:
    """Processes of one machine take turns, so that parallel calls make one line of nodes and not a fork each."""
    with lock_path(storage, storage.alias(name)[:1].hex()).open("a") as lock:
        await anyio.to_thread.run_sync(fcntl.flock, lock, fcntl.LOCK_EX)
        task = await open_task(storage, name, **start)
        yield Turn(task, await task.tree(), directory)
