"""The graph of file versions that merge and blame walk."""

from collections.abc import Iterable, Mapping
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from blobstore import Digest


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
