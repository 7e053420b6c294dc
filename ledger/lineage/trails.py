"""Walking upstream from a node, and the path that a walk found."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import pairwise

from ledger.lineage.flow import Flow, Link
from ledger.lineage.graph import Vertex
from ledger.lineage.lineage import edge
from ledger.lineage.results import Edge

MAX_LISTED = 20
_INPUT_BYTES = 8 * 2**20
"""Each turn of a conversation holds all before it, so reading every input would take quadratic time."""

Trail = list[Link]
"""Nodes going upstream, each with how it bears on the one before."""


class Walk:
    """A breadth-first walk upstream from one node, which remembers how it reached each other node."""

    def __init__(self, flow: Flow, start: Vertex, links: Callable[[Vertex], Awaitable[list[Link]]]) -> None:
        self._flow, self._start, self._links = flow, start, links
        self._reached: dict[Vertex, tuple[Vertex, Link]] = {}
        self.truncated = False

    async def __aiter__(self) -> AsyncIterator[Vertex]:
        flow, waiting = self._flow, deque([self._start])
        most_bytes = flow.reader.bytes_read + _INPUT_BYTES
        while waiting and not self.truncated:
            vertex = waiting.popleft()
            for link in await self._links(vertex):
                if link.vertex != self._start and link.vertex not in self._reached:
                    self._reached[link.vertex] = vertex, link
                    waiting.append(link.vertex)
                    yield link.vertex
            self.truncated = len(self._reached) > flow.graph.reach or flow.reader.bytes_read > most_bytes

    def trail_to(self, vertex: Vertex) -> Trail:
        trail = []
        while vertex != self._start:
            vertex, link = self._reached[vertex]
            trail.append(link)
        return trail[::-1]


def path_and_edges(start: Vertex, trail: Trail) -> tuple[list[Vertex], list[Edge]]:
    """Turn a trail round, to run from cause to effect."""
    links = [Link(start, "parent"), *trail][::-1]
    return [link.vertex for link in links], [edge(a.vertex, b.vertex, a.relation) for a, b in pairwise(links)]
