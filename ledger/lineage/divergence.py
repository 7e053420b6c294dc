"""Lining a bad run up with a good one, to find the first node that differs."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ledger.lineage.compare import differences, fields_of, system_prompts
from ledger.lineage.failure import MAX_LISTED, CauseSearch, Trail, path_and_edges
from ledger.lineage.flow import Flow, Followed, Link
from ledger.lineage.graph import Graph, Vertex
from ledger.lineage.results import Difference, DifferingNode, Explanation
from ledger.tasks.tree import Node, common_ancestor
from ledger.values import same

# The entries of a context that are compared. Most others, such as a request's id, differ between any two runs.
_SETTINGS = (
    *("prompt", "prompt_hash", "system_prompt", "system_prompts", "model", "parameters", "tools", "description"),
    *("version", "temperature", "top_p", "top_k", "max_tokens", "stop", "seed", "reasoning_effort"),
)
_CODE = "source_hash"
_WORDS = {
    "prompt_hash": "prompt",
    "system_prompt": "system prompt",
    "system_prompts": "system prompt",
    _CODE: "source code",
}


class Pair(NamedTuple):
    """The same call in the bad and the good run. One side is None if only the other run made it."""

    bad: Vertex | None
    good: Vertex | None


class Finding(NamedTuple):
    """How the two calls of a pair differ."""

    pair: Pair
    causes: list[str]
    """What the node was given, or was set up with, that differs."""
    effects: list[str]
    time: int


def _match(bad: Sequence[Vertex], good: Sequence[Vertex]) -> list[Pair]:
    """Pair equal calls, whatever order they ran in. Then pair what is left by name, in start order."""
    keys: list[Callable[[Vertex], Hashable]] = [
        lambda vertex: (vertex.node.call.name, vertex.node.fingerprint("input")),
        lambda vertex: vertex.node.call.name,
    ]
    paired: dict[Vertex, Vertex] = {}
    for key in keys:
        taken, free = set(paired.values()), defaultdict[Hashable, deque[Vertex]](deque)
        for vertex in good:
            if vertex not in taken:
                free[key(vertex)].append(vertex)
        for vertex in bad:
            if vertex not in paired and free[key(vertex)]:
                paired[vertex] = free[key(vertex)].popleft()
    taken = set(paired.values())
    only_good = [Pair(None, vertex) for vertex in good if vertex not in taken]
    return [Pair(vertex, paired.get(vertex)) for vertex in bad] + only_good


def _preceding(bad: Vertex, good: Vertex) -> tuple[list[Vertex], list[Vertex]]:
    """Return the outermost nodes that came before each of two outermost nodes, in its own run."""

    def outermost(vertex: Vertex, after: Node | None) -> list[Vertex]:
        path = vertex.node.path()[after.depth + 1 if after else 0 : -1]
        return [Vertex(vertex.task, node) for node in path if node.call.caller not in vertex.task.by_id]

    if bad.task is not good.task:
        return outermost(bad, None), outermost(good, None)
    fork = common_ancestor(bad.node, good.node)
    if fork is not good.node and fork is not bad.node:
        return outermost(bad, fork), outermost(good, fork)
    # One run carried on from the other, so nothing marks where either began. Go back while the names agree.
    runs = [outermost(vertex, None if vertex.node is fork else fork) for vertex in (bad, good)]
    count = 0
    while count < min(map(len, runs)) and runs[0][-1 - count].node.call.name == runs[1][-1 - count].node.call.name:
        count += 1
    return runs[0][len(runs[0]) - count :], runs[1][len(runs[1]) - count :]


async def _align(flow: Flow, bad: Vertex, good: Vertex) -> tuple[list[Pair], set[Vertex], bool]:
    """Pair what ran before the two nodes ended. Also return the bad one with its callers, and if pairs are left out."""
    graph = flow.graph
    chains = [bad, *await graph.callers(bad)], [good, *await graph.callers(good)]
    enclosing = [Pair(*vertices) for vertices in zip(*chains, strict=False)]
    waiting = deque([*enclosing, *_match(*_preceding(chains[0][-1], chains[1][-1]))])
    pairs, seen = list[Pair](), set[Vertex | None]()

    async def around(vertex: Vertex, end: Vertex, *, alike: bool) -> tuple[list[Vertex], list[Vertex]]:
        callees = [c for c in await graph.callees(vertex) if end.unfinished or c.node.started <= end.node.ended]
        if alike:  # No difference came in by way of two equal inputs, so those are not read.
            links = await flow.declared(vertex)
        else:
            links = await (flow.outside_sources(vertex) if vertex.task is end.task else flow.sources(vertex))
        sources = [link.vertex for link in links if link.relation == "uses" or link.vertex.task is not end.task]
        return [each for each in callees if each not in placed], sources

    placed = {vertex for pair in enclosing for vertex in pair}
    while waiting and len(pairs) < graph.reach:
        pair = waiting.popleft()
        if (pair.bad or pair.good) in seen or pair.bad == pair.good:
            continue
        seen.add(pair.bad or pair.good)
        pairs.append(pair)
        if pair.bad and pair.good:
            alike = pair.bad.node.fingerprint("input") == pair.good.node.fingerprint("input")
            bad_calls, bad_sources = await around(pair.bad, bad, alike=alike)
            good_calls, good_sources = await around(pair.good, good, alike=alike)
            waiting += _match(bad_calls, good_calls)
            # A value that merely equals one of the other run's outputs did not come from there.
            ours, theirs = (
                [s for s in sources if s.task is not other.task or bad.task is good.task]
                for sources, other in ((bad_sources, good), (good_sources, bad))
            )
            waiting += [each for each in _match(ours, theirs) if each.bad and each.good]
    return pairs, set(chains[0]), bool(waiting)


async def _examine(pair: Pair, end: Vertex) -> Finding:
    if pair.bad is None or pair.good is None:
        return Finding(pair, [], ["call"], pair.bad.node.started if pair.bad else end.node.ended - 1)
    bad, good = pair.bad.node, pair.good.node
    effects = ["status"] * (bad.status != good.status)
    effects += ["output"] * (bad.fingerprint("output") != good.fingerprint("output"))
    causes: list[str] = []
    setups = [(node.blobs.get("context"), node.call.version, system_prompts(node)) for node in (bad, good)]
    if setups[0] != setups[1]:
        ours, theirs = await fields_of(pair.bad, contents=False), await fields_of(pair.good, contents=False)
        causes = [name for name in (*_SETTINGS, _CODE) if not same(ours.get(name), theirs.get(name))]
    causes += ["input"] * (bad.fingerprint("input") != good.fingerprint("input"))
    # Any edit changes the hash of the source, so it counts only once the calls inside have been ruled out.
    return Finding(pair, causes, effects, bad.ended if causes in ([], [_CODE]) else bad.started)


async def _differences(finding: Finding) -> list[Difference]:
    bad, good = finding.pair
    if bad is None or good is None:
        return []
    names = [name for name in finding.causes if name != "prompt_hash" or "prompt" not in finding.causes]
    names += [*finding.effects, *["error"] * ("status" in finding.effects)]
    return differences(await fields_of(good), await fields_of(bad), names)


async def _trail(flow: Flow, start: Vertex, origin: Vertex, affected: set[Vertex | None]) -> Trail:
    """Find how a difference spread: by data and returns if it can, and otherwise through a shared caller."""
    graph, followed, followed_again = flow.graph, Followed(), Followed()

    async def direct(vertex: Vertex, _: Link | None) -> list[Link]:
        sources = [link for link in await flow.sources(vertex, followed) if link.vertex in affected]
        callees, among_callees = [each for each in await graph.callees(vertex) if each in affected], Followed()
        # A call whose output went into a later one reached its caller that way.
        passed_on = {link.vertex for callee in callees for link in await flow.sources(callee, among_callees)}
        return [*sources, *(Link(each, "returned") for each in callees if each not in passed_on)]

    async def through_callers(vertex: Vertex, _: Link | None) -> list[Link]:
        found = await flow.sources(vertex, followed_again)
        found += [Link(each, "returned") for each in await graph.callees(vertex)]
        caller = await graph.caller(vertex)
        return [*found, *([Link(caller, "called")] if caller else []), *flow.parents(vertex)]

    for links in (direct, through_callers):
        walk = CauseSearch(start, links, graph.reach)
        async for vertex in walk:
            if vertex == origin:
                return walk.trail_to(origin)
    return [Link(origin, "parent")]


def _summary(finding: Finding, where: str, name: str) -> str:
    if finding.causes:
        changed = ", ".join(dict.fromkeys(_WORDS.get(cause, cause) for cause in finding.causes))
        return f"It began at {where}: {name} differs from the good run in its {changed}."
    if finding.effects != ["call"]:
        return f"It began at {where}: {name} had the same input and settings, and another {finding.effects[0]}."
    if finding.pair.bad:
        return f"It began at {where}: the good run did not call {name}."
    return f"The good run called {name} at {where}, and this one did not."


async def explain_difference(graph: Graph, reference: str, against: str) -> Explanation:
    flow, start, good = Flow(graph), await graph.find(reference), await graph.find(against)
    pairs, enclosing, truncated = await _align(flow, start, good)
    findings = [finding for pair in pairs if (finding := await _examine(pair, start)).causes or finding.effects]
    findings.sort(key=lambda finding: (finding.time, finding.pair.bad.order if finding.pair.bad else (0, 0)))
    if not findings:
        step = (await graph.steps([start]))[start]
        return Explanation(step, "The two runs do not differ up to these nodes.", truncated=truncated)

    def rank(finding: Finding) -> int:
        """Causes that changed an outcome come first, then unexplained outcomes, then causes with no visible effect."""
        bad = finding.pair.bad
        mattered = finding.effects or bad in enclosing or (bad and bad.node.parent is None)
        return (0 if mattered else 2) if finding.causes else 1

    first = min(findings, key=rank)
    origin, counterpart = first.pair
    # Past the origin, other inputs and outputs are only to be expected.
    others = [
        finding
        for finding in findings
        if finding is not first
        and (set(finding.causes) - {"input"} or finding.effects == ["call"] or finding.time < first.time)
    ][:MAX_LISTED]
    trail: Trail = []
    if origin and origin != start:
        trail = await _trail(flow, start, origin, {finding.pair.bad for finding in findings})
    path, edges = path_and_edges(start, trail)
    steps = await graph.steps([*path, *(vertex for each in (first, *others) for vertex in each.pair if vertex)])
    named = steps[origin or counterpart or start]
    return Explanation(
        steps[start],
        _summary(first, named.reference, named.name),
        steps[origin or start],
        [steps[vertex] for vertex in path],
        edges,
        counterpart and steps[counterpart],
        await _differences(first),
        [
            DifferingNode(
                each.pair.bad and steps[each.pair.bad],
                each.pair.good and steps[each.pair.good],
                await _differences(each),
            )
            for each in others
        ],
        truncated=truncated,
    )
