"""The graph of a task's file versions, which merge and blame walk, and what all operations on files share."""

from collections.abc import Iterable, Mapping
from heapq import heapify, heappop, heappush
from typing import NamedTuple
from uuid import UUID
from weakref import WeakKeyDictionary

from blobstore import Digest
from ledger.files.cache import TaskCache
from ledger.files.secrets import Reveal
from ledger.log.commits import FilesUnchanged
from ledger.log.ids import NodeId
from ledger.tasks.task import Task
from ledger.tasks.tree import Node, TaskTree
from ledger.values import unmask_bytes


class Revision(NamedTuple):
    """One state of one node's files. Saving a file on a node adds a revision, which its older children lack."""

    root: Digest | None
    parents: tuple[int, ...]
    """Numbers of the revisions that it continues: two for a merge, ours first."""


History = Mapping[int, Revision]
"""Revisions by number, from 0 with no gaps. Parents have lower numbers, and only the first has none."""

_OURS, _THEIRS, _BELOW_A_BASE = 1, 2, 4


def merge_bases(history: History, ours: Iterable[int], theirs: Iterable[int]) -> list[int]:
    """The common ancestors that are not ancestors of another one, newest first."""
    marks = dict.fromkeys(ours, _OURS)
    for number in theirs:
        marks[number] = marks.get(number, 0) | _THEIRS
    # Newest first, so a revision has all its marks when it is reached.
    queue = [-number for number in marks]
    heapify(queue)
    bases = []
    while any(not marks[-number] & _BELOW_A_BASE for number in queue):
        mark = marks[number := -heappop(queue)]
        if mark == _OURS | _THEIRS:
            bases.append(number)
            mark |= _BELOW_A_BASE
        for parent in history[number].parents:
            if parent not in marks:
                heappush(queue, -parent)
            marks[parent] = marks.get(parent, 0) | mark
    return bases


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

    def before(self, number: int) -> Digest | None:
        """The snapshot that a revision changed."""
        parents = self.history[number].parents
        return self.history[parents[0]].root if parents else None

    def inherited_by(self, node: Node) -> Digest | None:
        """The files that a node started from. Its parent may have had others saved on it since."""
        return self.before(self.nodes.index(node))


_REVISIONS: WeakKeyDictionary[TaskTree, Revisions] = WeakKeyDictionary()


def cache_of(task: Task) -> TaskCache:
    return TaskCache(task.storage.store.home, UUID(bytes=task.id))


def revealer(task: Task, *, exact: bool = False) -> Reveal:
    """Return a function that unmasks bytes if the view and the secret allow. If `exact`, it unmasks or raises."""

    async def reveal(stored: bytes) -> bytes:
        if b"[masked:" not in stored:
            return stored
        unmasks = exact or (task.reveal and task.storage.keys is not None)
        return unmask_bytes(stored, await task.originals() if unmasks else None)

    return reveal


def files_unchanged(tree: TaskTree, *nodes: Node) -> FilesUnchanged:
    """The precondition of a commit that is worked out from these nodes' files, as the tree has them now."""
    return FilesUnchanged(tree.last.event.task, tuple(node.id for node in nodes), tree.last.seq)
