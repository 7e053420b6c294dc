"""A run's directory: claimed for as long as the run lasts, and kept in step with the record during a replay."""

import fcntl
import logging
import os
import threading
from collections.abc import Collection
from contextlib import suppress

from ledger.bridge import run_blocking
from ledger.errors import FileSystemStateError, InvalidInputError
from ledger.files.directory import Scan
from ledger.files.snapshots import restore_node, workspace_of
from ledger.replay.untracked import UntrackedFiles
from ledger.tasks.task import Task
from ledger.tasks.tree import Node, TaskTree

logger = logging.getLogger("ledger")
_claims: set[int] = set()


def _drop_inherited_claims() -> None:
    """Or a worker that outlives a crashed run would keep the directory from being resumed."""
    while _claims:
        os.close(_claims.pop())


os.register_at_fork(after_in_child=_drop_inherited_claims)


def _edits_before(node: Node, since: Node) -> list[Node]:
    """The `external` nodes, later than `since`, that came just before the call began and just before it ended."""
    at_start = at_end = node.parent or node
    while at_start.parent and at_start.depth > since.depth and at_start.added.seq > node.changes[0].seq:
        at_start = at_start.parent
    before = dict.fromkeys((at_start, at_end))
    return [each for each in before if each.call.kind == "external" and each.depth > since.depth]


class RunDirectory:
    """Every method blocks."""

    def __init__(self, task: Task, directory: str | os.PathLike[str]) -> None:
        self._task, self.workspace = task, workspace_of(task, directory)
        self.directory = self.workspace.directory
        self.lock = threading.RLock()
        self._at: Node | None = None
        self._strays = UntrackedFiles(task, self.workspace)
        self._knows_strays = True
        try:
            os.makedirs(self.directory, exist_ok=True)
            self._claim = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise InvalidInputError(f"{self.directory!r} cannot be a workspace: {error.strerror}") from error
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._claim)
            raise InvalidInputError(f"another run is using {self.directory!r}; give each its own workspace") from None
        except OSError as error:  # Some network file systems have no locks.
            logger.warning("other runs cannot be kept out of %r: %s", self.directory, error.strerror)
        _claims.add(self._claim)

    def release(self) -> None:
        if self._claim in _claims:
            _claims.discard(self._claim)
            os.close(self._claim)

    def is_unused(self) -> bool:
        return not os.listdir(self.directory) and run_blocking(self.workspace.synced()).root is None

    def scan(self) -> Scan:
        scan = run_blocking(self.workspace.scan(self._task.storage.masker))
        if self._strays.are_away:
            run_blocking(self._strays.see(run_blocking(self.workspace.synced()).root, scan.root, scan.blobs))
        return scan

    def enter(self, tree: TaskTree, start: Node | None, keep: Collection[bytes], *, resumes: bool) -> None:
        """Note that a run has the directory, and give that the files of `start`, if there is one."""
        strays = self._strays
        run_blocking(strays.recall(tree, may_have_moved=resumes))
        if start and start.snapshot:
            run_blocking(strays.gather(start, keep))
        elif start:
            self._knows_strays = False
        run_blocking(strays.note(running=True))
        if start:
            self.restore(start)
        if strays.are_away:
            run_blocking(strays.put_back_kept())
            if not start:
                self.put_back()

    @property
    def has_strays_away(self) -> bool:
        return self._strays.are_away

    def put_back(self) -> None:
        with self.lock:
            if self._strays.are_away:
                run_blocking(self._strays.put_back())
                run_blocking(self._strays.note(running=True))

    def leave(self, *, is_snapshotted: bool) -> None:
        """Note that what appears in the directory from now on is not the run's work."""
        with self.lock:
            is_accounted_for = True
            try:
                if not is_snapshotted and self._knows_strays:
                    run_blocking(self._strays.claim_new_files())
            except (FileSystemStateError, InvalidInputError) as error:  # It must not hide why the run ended.
                logger.error("the workspace could not be snapshotted: %s", error)
                is_accounted_for = False
            if self._strays.are_away:
                run_blocking(self._strays.put_back(has_run=is_snapshotted))
            run_blocking(self._strays.note(running=not is_accounted_for))

    def restore(self, node: Node) -> None:
        """Give the directory the node's files. Unsaved edits are kept in a node of their own first."""
        with self.lock:
            if node.snapshot is not None:
                report = run_blocking(restore_node(self._task, node, self.directory))
                if report.unsaved:
                    logger.warning("unsaved edits to %d files are kept in %s", len(report.unsaved), report.undo)
            if self._strays.are_away:
                run_blocking(self._strays.see(None, node.snapshot))
            self._at = node

    def advance(self, node: Node) -> None:
        """Apply what changed on the way to a later node of the same path."""
        with self.lock:
            if self._at is None or node.depth <= self._at.depth:
                return
            # The program has just made the edits between calls again. Passing through them shows they are saved.
            via = _edits_before(node, self._at)
            if self._strays.are_away:
                run_blocking(self._strays.see(self._at.snapshot, node.snapshot))
                if via:  # Such a node may also hold strays that were back then, so the directory itself has to tell.
                    with suppress(FileSystemStateError, InvalidInputError):
                        self.scan()
            for step in (*via, node):
                if step.snapshot not in (None, self._at.snapshot):
                    run_blocking(restore_node(self._task, step, self.directory, changes_only=True))
                self._at = step

    def catch_up(self, end: Node, path: list[Node]) -> None:
        """Go to the record's end, and on through what no call did, such as a merge or a person's edit."""
        with self.lock:
            self.advance(end)
            if self._at is None:
                return
            rest = path[self._at.depth + 1 :]
            if any(node.call.key is None and node.snapshot != path[node.depth - 1].snapshot for node in rest):
                self.advance(path[-1])
            elif rest and rest[0].call.kind == "external":
                if run_blocking(self._strays.is_as(self._at)):
                    self.advance(rest[0])
                else:
                    run_blocking(self._strays.put_back_as_in(rest[0]))
            self._at = None

    def stop_following(self) -> None:
        self._at = None
