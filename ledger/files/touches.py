"""Which revisions changed each path, so that blaming every file does not walk the whole history for each."""

from bisect import bisect_right
from collections import defaultdict

from ledger.files.revision_graph import History
from ledger.files.tree import Trees


class Touches:
    """Covers one revision and its ancestors."""

    def __init__(self) -> None:
        self._by_path: defaultdict[bytes, list[int]] = defaultdict(list)
        self._spans: dict[int, range] = {}

    @classmethod
    async def up_to(cls, trees: Trees, history: History, newest: int) -> "Touches":
        sizes = {newest: 1}
        for number in range(newest, -1, -1):
            for order, parent in enumerate(history[number].parents if number in sizes else ()):
                sizes[parent] = sizes.get(parent, 1) + (0 if order else sizes[number])
        # Each revision gets a span that holds the spans of all that descend from it by first parents.
        touches, free = cls(), dict[int | None, int]()
        for number in sorted(sizes):
            root, parents = history[number]
            first = parents[0] if parents else None
            start = free.get(first, 0)
            touches._spans[number] = range(start, start + sizes[number])
            free[first], free[number] = start + sizes[number], start + 1
            if root != (before := None if first is None else history[first].root):
                for change in await trees.compare(before, root):
                    touches._by_path[change.path].append(number)
        return touches

    def last(self, number: int, path: bytes) -> int | None:
        """The newest of `number` and its first parents that changed `path`."""
        touched, place = self._by_path.get(path, []), self._spans[number].start
        earlier = (touched[index] for index in reversed(range(bisect_right(touched, number))))
        return next((other for other in earlier if place in self._spans[other]), None)
