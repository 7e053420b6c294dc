"""Choosing which nodes of a tree to draw around a focus, and where each goes. No values are read here."""

from collections import deque
from collections.abc import Iterator
from heapq import nlargest
from typing import NamedTuple

from ledger.errors import InvalidInputError
from ledger.tasks.tree import Node, TaskTree

DEFAULT_DEPTH = 4
# The limits on branches and rows grow with the depth, so that enough depth shows any part of a tree.
_BRANCHES_PER_LEVEL = 2
_ROWS_PER_LEVEL = 10


class OutlineRow(NamedTuple):
    """A node that is drawn. `rails` is the branch lines to its left."""

    rails: str
    node: Node
    folded: int | None = None
    """If the row stands for a whole branch, how many nodes are hidden under it."""


class Gap(NamedTuple):
    """Nodes that are left out, and how many branches they make."""

    rails: str
    nodes: int
    branches: int
    earlier: bool = False


class Outline:
    """The path from `depth` nodes above the focus, and what lies up to `depth` below it.

    A branch that leaves the path above the focus is folded to its first node. The main line of a fork stays in its
    column, so a long path does not drift to the right.
    """

    def __init__(self, tree: TaskTree, focus: Node, current: Node, depth: int) -> None:
        if type(depth) is not int or depth < 0:
            raise InvalidInputError(f"a depth is a whole number, 0 or more, not {depth!r}")
        self._focus, self._depth = focus, depth
        self._sizes = [1] * len(tree.nodes)
        for node in reversed(tree.nodes):
            if node.parent is not None:
                self._sizes[node.parent.call.number] += self._sizes[node.call.number]
        path = focus.path()
        self._to_focus, self._to_current = set(path), set(current.path())
        self._shown: dict[Node, list[Node]] = {}
        above, top = path[: -depth - 1], path[-depth - 1 :]
        self._choose(top)
        self.lines: list[OutlineRow | Gap] = []
        if above:
            branches = sum(len(node.children) - 1 for node in above)
            self.lines.append(Gap("", len(tree.nodes) - self._size(top[0]), branches, earlier=True))
        self.lines += self._lay_out(top[0])

    @property
    def rows(self) -> list[OutlineRow]:
        return [line for line in self.lines if isinstance(line, OutlineRow)]

    @property
    def folded_branches(self) -> int:
        return sum(line.branches if isinstance(line, Gap) else line.folded is not None for line in self.lines)

    def _size(self, node: Node) -> int:
        return self._sizes[node.call.number]

    def _choose(self, path: list[Node]) -> None:
        """Pick the children to draw. Below the focus it goes level by level, so the rows go to the nearest."""
        levels = max(self._depth, DEFAULT_DEPTH)
        widest, rows = _BRANCHES_PER_LEVEL * levels, _ROWS_PER_LEVEL * levels
        for node in path[:-1]:
            self._shown[node] = self._top_children(node, widest // 2 + 1)
        waiting = deque([self._focus])
        while waiting and (node := waiting.popleft()).depth < self._focus.depth + self._depth:
            self._shown[node] = self._top_children(node, max(min(widest, rows), node in self._to_current))
            rows -= len(self._shown[node])
            waiting += self._shown[node]

    def _rank(self, node: Node) -> tuple[bool, bool, int]:
        return node in self._to_focus, node in self._to_current, self._size(node)

    def _top_children(self, node: Node, count: int) -> list[Node]:
        return sorted(nlargest(count, node.children, key=self._rank), key=lambda child: child.call.number)

    def _main_line(self, children: list[Node]) -> Node | None:
        """The child that outranks all others, if one does."""
        best = nlargest(2, children, key=self._rank)
        return best[0] if best and (len(best) == 1 or self._rank(best[0]) > self._rank(best[1])) else None

    def _lay_out(self, top: Node) -> Iterator[OutlineRow | Gap]:
        # A stack, because a path can be far deeper than Python's recursion limit.
        stack: list[tuple[str, str, Node] | OutlineRow | Gap] = [("", "", top)]
        while stack:
            item = stack.pop()
            if isinstance(item, OutlineRow | Gap):
                yield item
            else:
                rails, below, node = item
                yield OutlineRow(rails, node)
                stack += reversed(self._under(node, below))

    def _under(self, node: Node, rails: str) -> list[tuple[str, str, Node] | OutlineRow | Gap]:
        shown = self._shown.get(node, [])
        hidden_nodes = self._size(node) - 1 - sum(map(self._size, shown))
        hidden_branches = len(node.children) - len(shown)
        if not shown:
            return [Gap(rails, hidden_nodes, hidden_branches if hidden_branches > 1 else 0)] if hidden_nodes else []
        main = self._main_line(shown)
        items: list[tuple[str, str, Node] | OutlineRow | Gap] = []
        for child in shown:
            last = child is shown[-1] and main is None and not hidden_branches
            if child is main:
                continue
            if node.depth < self._focus.depth:
                items.append(OutlineRow(f"{rails}├─ ", child, self._size(child) - 1))
            else:
                items.append((f"{rails}└─ ", f"{rails}   ", child) if last else (f"{rails}├─ ", f"{rails}│  ", child))
        if hidden_branches:
            items.append(Gap(rails + ("├─ " if main else "└─ "), hidden_nodes, hidden_branches))
        return [*items, (rails, rails, main)] if main else items
