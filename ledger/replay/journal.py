"""Committing a run's events, with snapshots of its directory. Whatever is waiting goes into one commit."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from blobstore import Digest
from blobstore.outdated import retry_if_outdated
from ledger.batching import GroupCommit
from ledger.errors import FileSystemStateError, InvalidInputError
from ledger.files.directory import Scan
from ledger.files.snapshots import OutsideEdits, add_capture
from ledger.log.commits import NoSuchNode, PreconditionError
from ledger.log.ids import NodeId, new_node_id
from ledger.recording.nodes import add_call
from ledger.replay.directory import RunDirectory
from ledger.tasks.change import Change, commit_blocking
from ledger.tasks.spec import NodeSpec
from ledger.tasks.task import Task
from ledger.tasks.tree import Node
from ledger.values import Originals

logger = logging.getLogger("ledger")


@dataclass(eq=False, slots=True)
class JournalEntry:
    """A call's start or finish, a look at the directory, or any other events."""

    spec: NodeSpec | None = None
    originals: Originals = field(default_factory=dict)
    wants_files: bool = False
    edits: OutsideEdits | None = None
    """What to record first, if the files have changed since the last node."""
    prelude: Callable[[Change], None] | None = None
    adopted: bool = False
    """The call's id is that of a start which an earlier attempt left pending."""


class Journal(GroupCommit[JournalEntry, None]):
    """The entries that wait together share one commit, and one scan of the directory."""

    def __init__(self, task: Task, files: RunDirectory | None) -> None:
        super().__init__(files.lock if files else None)
        self._task, self._files = task, files
        self.snapshot: Digest | None = None
        """The files of the head."""
        self.last: tuple[NodeId, str] | None = None
        """The id and label of the head, as this journal last knew it."""
        self.before_scanning: Callable[[], None] | None = None

    def continue_from(self, node: Node) -> None:
        self._task.head = node.id
        self.snapshot, self.last = node.snapshot, (node.id, node.label)

    def add(self, entry: JournalEntry) -> Callable[[], None]:
        """Queue the entry. Return a function that blocks until it is durable."""
        return partial(self.wait, self.post(entry))

    def _scan(self, files: RunDirectory) -> Scan | None:
        if self.before_scanning:
            self.before_scanning()
        try:
            return files.scan()
        except (FileSystemStateError, InvalidInputError) as error:  # The call has happened, so it is still recorded.
            logger.error("the workspace could not be snapshotted: %s", error)
            return None

    @retry_if_outdated
    def _commit_batch(self, items: list[JournalEntry]) -> list[None]:
        files, change = self._files, Change(self._task)
        scan = self._scan(files) if files and any(entry.wants_files for entry in items) else None
        if scan:
            add_capture(change, scan)
        added, snapshot, adopted = None, self.snapshot, {}
        for entry in items:
            change.originals.update(entry.originals)
            if entry.prelude:
                entry.prelude(change)
            if entry.edits and scan:
                added, snapshot = entry.edits.record(change, snapshot, scan.root) or added, scan.root
            if spec := entry.spec:
                if scan and spec.ended:
                    snapshot = spec.snapshot = scan.root
                node = add_call(change, spec)
                added = node if spec.ended else added
                if entry.adopted:
                    adopted[NoSuchNode(node)] = spec
        try:
            if change.events:
                committed = commit_blocking(change, require=list(adopted))
        except PreconditionError as error:  # Another attempt has finished the same pending call.
            assert isinstance(error.failed, NoSuchNode)
            adopted[error.failed].id, adopted[error.failed].announced = new_node_id(), False
            raise
        self.snapshot = snapshot
        if added:
            self.last = added, committed.label(added)
        if files and scan and scan.root == snapshot and self.last:
            files.workspace.accept(scan, self.last[1])
        return [None] * len(items)
