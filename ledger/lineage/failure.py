"""Walking back from a failure to where it began."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from ledger.lineage.flow import Flow, Followed, Link
from ledger.lineage.graph import Graph, Vertex
from ledger.lineage.lineage import edge
from ledger.lineage.results import Edge, Explanation, Step
from ledger.log.events import FAULTY
from ledger.values.display import one_line

MAX_LISTED = 20

Trail = list[Link]
"""Nodes going upstream, each with how it bears on the one before."""
_Neighbours = Callable[[Vertex, Link | None], Awaitable[list[Link]]]


class CauseSearch:
    """A breadth-first walk upstream from one node, which remembers how it reached each other node."""

    def __init__(self, start: Vertex, links: _Neighbours, reach: int) -> None:
        self._start, self._links, self._reach = start, links, reach
        self._reached: dict[Vertex, tuple[Vertex, Link]] = {}
        self.truncated = False

    async def __aiter__(self) -> AsyncIterator[Vertex]:
        waiting: deque[tuple[Vertex, Link | None]] = deque([(self._start, None)])
        while waiting and not self.truncated:
            vertex, arrival = waiting.popleft()
            for link in await self._links(vertex, arrival):
                if link.vertex != self._start and link.vertex not in self._reached:
                    self._reached[link.vertex] = vertex, link
                    waiting.append((link.vertex, link))
                    yield link.vertex
            self.truncated = len(self._reached) > self._reach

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


def _went_wrong(vertex: Vertex) -> bool:
    return vertex.node.status in FAULTY or vertex.node.status == "cancelled" or vertex.unfinished


def _without_retried(callees: Sequence[Vertex]) -> list[Vertex]:
    """Return the calls, latest first, less the failures that a later call with the same input made good."""
    kept, succeeded = [], set()
    for vertex in sorted(callees, key=lambda each: (each.node.ended, each.node.added.seq), reverse=True):
        call = vertex.node.call.name, vertex.node.fingerprint("input")
        if not _went_wrong(vertex):
            succeeded.add(call)
        elif call in succeeded:
            continue
        kept.append(vertex)
    return kept


def _error_text(error: Any) -> str:
    """Return an error's type and message. The traceback is left out, since it differs in each caller."""
    if isinstance(error, Mapping) and "message" in error:
        return ": ".join(str(error[key]) for key in ("type", "message") if error.get(key))
    return "" if error is None else one_line(error, 200)


def describe_error(step: Step) -> str:
    return one_line(_error_text(step.error), 200)


async def _cause(flow: Flow, vertex: Vertex, passed: set[Vertex]) -> tuple[Trail, bool]:
    """Return the way to the nearest failure that bears on `vertex`, and whether the search was cut short."""
    graph = flow.graph
    calls = _without_retried(await graph.callees(vertex))
    callees = [each for each in calls if _went_wrong(each) and each not in passed]
    if callees:
        steps = await graph.steps([vertex, *callees])
        error = _error_text(steps[vertex].error)
        # Prefer the call whose error this node raised, then any to one that was merely cancelled along with it.
        chosen = min(
            callees, key=lambda c: (not error or _error_text(steps[c].error) != error, c.node.status == "cancelled")
        )
        return [Link(chosen, "returned")], False

    followed = Followed()

    async def links(near: Vertex, arrival: Link | None) -> list[Link]:
        found = await flow.sources(near, followed)
        if arrival is None or arrival.relation != "called":
            found += [Link(callee, "returned") for callee in _without_retried(await graph.callees(near))]
        found += [link for link in flow.parents(near) if arrival is None and _went_wrong(link.vertex)]
        return found + ([Link(caller, "called")] if (caller := await graph.caller(near)) else [])

    walk = CauseSearch(vertex, links, graph.reach)
    async for other in walk:
        # A caller that failed did so later, and is an effect.
        if _went_wrong(other) and other not in passed and (trail := walk.trail_to(other))[-1].relation != "called":
            return trail, False
    return [], walk.truncated


async def explain_failure(graph: Graph, reference: str) -> Explanation:
    flow, start = Flow(graph), await graph.find(reference)
    trail: Trail = []
    passed, origin = {start}, start
    while True:
        further, truncated = await _cause(flow, origin, passed)
        if not further:
            break
        trail += further
        passed.update(link.vertex for link in further)
        origin = further[-1].vertex
    earlier = (Vertex(start.task, node) for node in start.node.path())
    others = [vertex for vertex in earlier if vertex.node.status in FAULTY and vertex not in passed][-MAX_LISTED:]
    path, edges = path_and_edges(start, trail)
    steps = await graph.steps([*path, *others])
    unlinked = [steps[vertex] for vertex in others]
    if not _went_wrong(origin):
        summary = f"Nothing failed in or before {steps[start].reference} that bears on it. Compare it with a good run."
        return Explanation(steps[start], summary, other_failures=unlinked, truncated=truncated)
    first = steps[origin]
    outcome = "started and never finished" if origin.unfinished else f"ended as {first.status}"
    summary = f"It began at {first.reference}: {first.name} {outcome}" + (
        f" with {error}" if (error := describe_error(first)) else "."
    )
    path_steps = [steps[vertex] for vertex in path]
    return Explanation(steps[start], summary, first, path_steps, edges, other_failures=unlinked, truncated=truncated)
