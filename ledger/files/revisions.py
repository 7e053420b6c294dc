"""A task's files through time, and what every operation on them shares."""

from uuid import UUID
from weakref import WeakKeyDictionary

from ledger.files.cache import TaskCache
from ledger.files.revision_graph import Revision
from ledger.files.secrets import Reveal
from ledger.log.commits import FilesUnchanged
from ledger.log.ids import NodeId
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
    return TaskCache(task.storage.store.home, UUID(bytes=task.id))


def revealer(task: Task, *, exact: bool = False) -> Reveal:
    """Tokens stay in a masked view and without the secret. If `exact`, they are replaced or it raises."""

    async def reveal(stored: bytes) -> bytes:
        if b"[masked:" not in stored:
            return stored
        unmasks = exact or (task.reveal and task.storage.keys is not None)
        return unmask_bytes(stored, await task.originals() if unmasks else None)

    return reveal


def files_unchanged(tree: TaskTree, *nodes: Node) -> FilesUnchanged:
    """The precondition of a commit that is worked out from these nodes' files, as the tree has them now."""
    return FilesUnchanged(tree.last.event.task, tuple(node.id for node in nodes), tree.last.seq)
