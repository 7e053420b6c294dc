"""A task's files through time, and what every operation on them shares."""

from collections.abc import Collection
from uuid import UUID
from weakref import WeakKeyDictionary

from blobstore.sql import Session
from ledger.errors import LedgerError
from ledger.files.cache import TaskCache
from ledger.files.revision_graph import Revision
from ledger.files.secrets import Reveal
from ledger.log import Logged
from ledger.log.events import NodeAdded, NodeUpdated
from ledger.log.ids import NodeId
from ledger.tasks.change import Change, commit
from ledger.tasks.task import Task
from ledger.tasks.tree import Node, TaskTree
from ledger.values import unmask_bytes


class Revisions:
    """The graph of a task's snapshots. A revision's number is its place in `TaskTree.snapshots`."""

    def __init__(self) -> None:
        self.history: dict[int, Revision] = {}
        self.nodes: list[Node] = []
        self.latest: dict[NodeId | None, int] = {}

    @classmethod
    def of(cls, tree: TaskTree) -> "Revisions":
        revisions = _REVISIONS.setdefault(tree, cls())
        for node, root, joined in tree.snapshots[len(revisions.nodes) :]:
            continued = (node.call.parent, node.call.merged) if joined else (node.id,)
            parents = tuple(revisions.latest[other] for other in continued if other in revisions.latest)
            revisions.latest[node.id] = number = len(revisions.nodes)
            revisions.history[number] = Revision(root, parents)
            revisions.nodes.append(node)
        return revisions


_REVISIONS: WeakKeyDictionary[TaskTree, Revisions] = WeakKeyDictionary()


def cache_of(task: Task) -> TaskCache:
    return TaskCache(task.storage.log.guard.keyring.home, UUID(bytes=task.id))


def revealer(task: Task, *, exact: bool = False) -> Reveal:
    """Tokens stay in a masked view and without the secret. If `exact`, they are replaced or it raises."""

    async def reveal(stored: bytes) -> bytes:
        if b"[masked:" not in stored:
            return stored
        unmasks = exact or (task.reveal and task.storage.secret is not None)
        return unmask_bytes(stored, await task.originals() if unmasks else None)

    return reveal


async def commit_unless_outdated(change: Change, seen: Logged, nodes: Collection[Node], *, once: bool = False) -> bool:
    """Commit what was worked out from the files of `nodes`, unless another writer changed them after `seen`."""
    log, body = change.task.storage.log, change.events[0].body

    def decide(session: Session) -> bool:
        row = log.state.index.task(session, change.task.id)
        has_news = row and row.events > seen.event.position + 1
        later = log.state.index.events_of(session, row.id, seen.seq) if row and has_news else []
        # A node that was added meanwhile with the same files is as good a parent.
        same_files: set[NodeId | None] = {node.id for node in nodes}
        for _, event in log.events_at(session, later) if later else ():
            if isinstance(event.body, NodeUpdated) and "snapshot" in event.blobs and event.body.id in same_files:
                raise _OutdatedError
            if isinstance(event.body, NodeAdded) and "snapshot" not in event.blobs and event.body.parent in same_files:
                same_files.add(event.body.id)
        if isinstance(body, NodeAdded) and body.parent not in same_files:
            raise _OutdatedError
        return True

    try:
        await commit(change, once=once, decide=decide)
    except _OutdatedError:
        return False
    return True


class _OutdatedError(LedgerError):
    """Fails the draft, so that it can be worked out again."""
