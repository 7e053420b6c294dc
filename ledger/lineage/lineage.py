"""What a node came from, or what came of it."""

from collections import deque

from ledger.lineage.flow import Flow, Link
from ledger.lineage.graph import Graph, Spot
from ledger.lineage.results import Edge, Lineage, Relation
from ledger.log.ids import format_id


def edge(source: Spot, target: Spot, relation: Relation) -> Edge:
    return Edge(format_id(source.node.id), format_id(target.node.id), relation)


async def _upstream(flow: Flow, spot: Spot, whole: bool) -> list[Link]:
    caller = await flow.graph.caller(spot)
    links = [*([Link(caller, "called")] if caller else []), *await flow.sources(spot), *flow.parents(spot)]
    return links + (await flow.handed_back(spot, await flow.graph.callees(spot)) if whole else [])


async def _downstream(flow: Flow, spot: Spot, whole: bool) -> list[Link]:
    links = [Link(callee, "called") for callee in await flow.graph.callees(spot)] if whole else []
    links += [*await flow.consumers(spot), *flow.children(spot)]
    if (caller := await flow.graph.caller(spot)) and await flow.handed_back(caller, [spot]):
        links.append(Link(caller, "returned"))
    return links


async def lineage(graph: Graph, reference: str, *, down: bool, depth: int | None, limit: int) -> Lineage:
    flow, start = Flow(graph), await graph.find(reference)
    # Going up, a caller matters for what it was given; going down, for what it returned. Its other calls do not.
    partial = "returned" if down else "called"
    reached, expanded = {start: None}, {(start, True)}
    edges: dict[tuple[Spot, Spot], Relation] = {}
    waiting, truncated = deque([(start, True, 0)]), False
    while waiting and not (truncated and len(reached) > limit > 0):
        spot, whole, distance = waiting.popleft()
        for other, relation in await (_downstream if down else _upstream)(flow, spot, whole):
            if other not in reached and (distance == depth or len(reached) > limit > 0):
                truncated = True
                continue
            reached[other] = None
            if (other, spot) not in edges:
                edges.setdefault((spot, other), relation)
            if (state := (other, relation != partial)) not in expanded and (other, True) not in expanded:
                expanded.add(state)
                if distance != depth:
                    waiting.append((*state, distance + 1))
    steps = await graph.steps(reached)
    return Lineage(
        steps[start],
        "down" if down else "up",
        [steps[spot] for spot in reached if spot != start],
        [edge(*(pair if down else pair[::-1]), relation) for pair, relation in edges.items()],
        [format_id(identifier) for identifier in graph.unavailable],
        truncated,
    )
