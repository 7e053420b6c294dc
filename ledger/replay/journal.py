"""Committing a run's events, with snapshots of its directory. Whatever is waiting goes into one commit."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from blobstore import CollectedError, Digest
from blobstore.sql import Session
from ledger.errors import FileSystemStateError, InvalidInputError, LedgerError
from ledger.files.directory import Scan
from ledger.files.snapshots import add_capture
from ledger.log.events import NodeAdded
from ledger.log.ids import NodeId, label_of, new_node_id
from ledger.recording.call import Call
from ledger.recording.nodes import add_call
from ledger.replay.directory import RunDirectory
from ledger.tasks.change import Change, NodeSpec, commit_blocking
from ledger.tasks.task import Task
from ledger.tasks.tree import Node
from ledger.values import Originals

logger = logging.getLogger("ledger")


@dataclass(eq=False, slots=True)
class JournalEntry:
    """A call's start or finish, a look at the directory, or any other events."""

    call: Call | None = None
    spec: NodeSpec | None = None
    originals: Originals = field(default_factory=dict)
    wants_files: bool = False
    edits: NodeSpec | None = None
    """The node to add first, if the files have changed since the last one."""
    is_first: bool = False
    """The task has only its root, which takes the files in place of that node."""
    prelude: Callable[[Change], None] | None = None
    adopted: bool = False
    """The call's id is that of a start which an earlier attempt left pending."""
    done: bool = False
    error: BaseException | None = None


class _TakenError(LedgerError):
    """Another attempt has finished the same pending call."""


class Journal:
    def __init__(self, task: Task, files: RunDirectory | None) -> None:
        self._task, self._files = task, files
        self.snapshot: Digest | None = None
        """The files of the head."""
        self.last: tuple[NodeId, str] | None = None
        """The id and label of the head, as this journal last knew it."""
        self.before_scanning: Callable[[], None] | None = None
        self.lock = files.lock if files else threading.RLock()
        self._waiting: deque[JournalEntry] = deque()

    def continue_from(self, node: Node) -> None:
        self._task.head = node.id
        self.snapshot, self.last = node.snapshot, (node.id, node.label)

    def post(self, entry: JournalEntry) -> Callable[[], None]:
        """Queue the entry. Return a function that blocks until it is durable."""
        self._waiting.append(entry)

        def wait() -> None:
            if not entry.done:
                self.drain()
            if entry.error:
                raise entry.error

        return wait

    def drain(self) -> None:
        with self.lock:
            batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
            try:
                while batch and not self._commit(batch):
                    pass
            except BaseException as error:
                interrupted = FileSystemStateError("the commit was interrupted, and may or may not have happened")
                for entry in batch:
                    entry.error = error if isinstance(error, Exception) else interrupted
                if not isinstance(error, Exception):
                    raise
            finally:
                for entry in batch:
                    entry.done = True

    def _scan(self, files: RunDirectory) -> Scan | None:
        if self.before_scanning:
            self.before_scanning()
        try:
            return files.scan()
        except (FileSystemStateError, InvalidInputError) as error:  # The call has happened, so it is still recorded.
            logger.error("the workspace could not be snapshotted: %s", error)
            return None

    def _commit(self, batch: list[JournalEntry]) -> bool:
        """Return False if it has to be tried again."""
        files, change = self._files, Change(self._task)
        scan = self._scan(files) if files and any(entry.wants_files for entry in batch) else None
        if scan:
            add_capture(change, scan)
        added, snapshot = None, self.snapshot
        for entry in batch:
            change.originals.update(entry.originals)
            if entry.prelude:
                entry.prelude(change)
            if entry.edits and scan and scan.root != snapshot:
                snapshot = entry.edits.snapshot = scan.root
                if entry.is_first:
                    change.update(self._task.head, snapshot=scan.root)
                else:
                    added = change.add_node(entry.edits)
            if entry.call and entry.spec:
                if scan and entry.spec.ended:
                    snapshot = entry.spec.snapshot = scan.root
                if type(body := add_call(change, entry.call, entry.spec)) is NodeAdded:
                    added = body
        adopted = [entry.spec for entry in batch if entry.adopted and entry.spec]
        try:
            if change.events:
                commit_blocking(
                    change, decide=(lambda session: self._are_pending(session, adopted)) if adopted else None
                )
        except (CollectedError, _TakenError):
            return False
        self.snapshot = snapshot
        if added:
            self.last = added.id, label_of(added.number)
        if files and scan and scan.root == snapshot and self.last:
            files.workspace.accept(scan, self.last[1])
        return True

    def _are_pending(self, session: Session, specs: list[NodeSpec]) -> bool:
        for spec in specs:
            row = self._task.storage.log.state.index.node(session, spec.id) if spec.id else None
            if row and row.number is not None:
                spec.id, spec.announced = new_node_id(), False
                raise _TakenError
        return True
