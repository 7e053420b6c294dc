"""What a node came from, or what came of it."""

from collections import deque

from ledger.lineage.flow import Flow, Link
from ledger.lineage.graph import Graph, Vertex
from ledger.lineage.results import Edge, Lineage, Relation
from ledger.log.ids import format_id


def edge(source: Vertex, target: Vertex, relation: Relation) -> Edge:
    return Edge(format_id(source.node.id), format_id(target.node.id), relation)


async def _upstream(flow: Flow, vertex: Vertex, whole: bool) -> list[Link]:
    caller = await flow.graph.caller(vertex)
    links = [*([Link(caller, "called")] if caller else []), *await flow.sources(vertex), *flow.parents(vertex)]
    return links + (await flow.handed_back(vertex, await flow.graph.callees(vertex)) if whole else [])


async def _downstream(flow: Flow, vertex: Vertex, whole: bool) -> list[Link]:
    links = [Link(callee, "called") for callee in await flow.graph.callees(vertex)] if whole else []
    links += [*await flow.consumers(vertex), *flow.children(vertex)]
    if (caller := await flow.graph.caller(vertex)) and await flow.handed_back(caller, [vertex]):
        links.append(Link(caller, "returned"))
    return links


async def lineage(graph: Graph, reference: str, *, down: bool, depth: int | None, limit: int) -> Lineage:
    flow, start = Flow(graph), await graph.find(reference)
    # Going up, a caller matters for what it was given; going down, for what it returned. Its other calls do not.
    partial = "returned" if down else "called"
    reached, expanded = {start: None}, {(start, True)}
    edges: dict[tuple[Vertex, Vertex], Relation] = {}
    waiting, truncated = deque([(start, True, 0)]), False
    while waiting and not (truncated and len(reached) > limit > 0):
        vertex, whole, distance = waiting.popleft()
        for other, relation in await (_downstream if down else _upstream)(flow, vertex, whole):
            if other not in reached and (distance == depth or len(reached) > limit > 0):
                truncated = True
                continue
            reached[other] = None
            if (other, vertex) not in edges:
                edges.setdefault((vertex, other), relation)
            if (state := (other, relation != partial)) not in expanded and (other, True) not in expanded:
                expanded.add(state)
                if distance != depth:
                    waiting.append((*state, distance + 1))
    steps = await graph.steps(reached)
    return Lineage(
        steps[start],
        "down" if down else "up",
        [steps[vertex] for vertex in reached if vertex != start],
        [edge(*(pair if down else pair[::-1]), relation) for pair, relation in edges.items()],
        [format_id(identifier) for identifier in graph.unavailable],
        truncated,
    )
