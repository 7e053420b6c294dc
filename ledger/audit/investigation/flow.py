"""Data edges: declared with `uses`, or inferred when an output turns up in a later input."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from msgspec import json

from blobstore import Digest
from blobstore.blob import index_key
from ledger.audit.investigation.graph import Graph, LoadedTask, Spot
from ledger.audit.investigation.parts import Part, Parts
from ledger.audit.investigation.results import Relation
from ledger.log.events import term
from ledger.projections.search import Condition, NodeQuery
from ledger.projections.tree import Node

# The shorter a value, the likelier that two nodes have it by chance. These are sizes as stored.
_ANYWHERE_IN_TASK = 10
_QUOTED = 20
_ACROSS_TASKS = 32
_ARGUMENT_DEPTH = 3
_QUOTING_REACH = 16
_PRODUCERS_TRIED = 64
_CONSUMERS_TRIED = 200
_BATCH = 32
_LONG_WALK = 8


class Link(NamedTuple):
    spot: Spot
    relation: Relation


def _ancestors(node: Node) -> Iterator[Node]:
    while node.parent is not None:
        yield (node := node.parent)


def _callers(home: LoadedTask, node: Node) -> Iterator[Node]:
    while node.call.caller and (caller := home.by_id.get(node.call.caller)):
        yield (node := caller)


def _came_before(producer: Node, node: Node) -> bool:
    """By the clock, or for a node with no times of its own, by the log."""
    return producer.ended <= node.started if node.call.started else producer.added.seq < node.changes[0].seq


def _is_step(node: Node) -> bool:
    """A step by hand or a message carries on from its parent. A timed call's parent is just what ended last."""
    return node.call.caller is None and not node.call.announced and node.call.key is None


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._parts = Parts()
        self._ahead: dict[Node, tuple[list[Node], list[Part]]] = {}
        self._visits = Counter[LoadedTask]()
        self._unmade: set[Digest] = set()
        """Fingerprints that no node anywhere has as its output."""
        self._sources: dict[Spot, list[Link]] = {}

    async def sources(self, spot: Spot) -> list[Link]:
        """Return the nodes whose output this one consumed."""
        if spot not in self._sources:
            home, node = spot
            links = dict.fromkeys(await self.graph.named(spot, node.call.uses), "uses")
            producers, unexplained = await self._matched(spot)
            for producer in [*(Spot(home, each) for each in producers), *await self._elsewhere(spot, unexplained)]:
                links.setdefault(producer, "data")
            self._sources[spot] = [Link(*pair) for pair in links.items()]  # type: ignore[arg-type]
        return self._sources[spot]

    async def consumers(self, spot: Spot) -> list[Link]:
        """Return the nodes that consumed this one's output."""
        home, node = spot
        declared = await self.graph.select(
            "n.seq IN (SELECT seq FROM terms WHERE term IN (?))", [term("uses", node.id)]
        )
        links = {each: Link(each, "uses") for each in declared if node.id in each.node.call.uses}
        if node.fingerprint("output"):
            found = [Spot(home, each) for each in (await self._consumers_within(home)).get(node, ())]
            for each in await self._mentioning(spot):
                if each.home is not home and Link(spot, "data") in await self.sources(each):
                    found.append(each)
            for each in found:
                links.setdefault(each, Link(each, "data"))
        return sorted(links.values(), key=lambda link: link.spot.order)

    async def handed_back(self, caller: Spot, callees: Sequence[Spot]) -> list[Link]:
        """Return those of `callees` whose output is in their caller's."""
        output = caller.node.blobs.get("output")
        if output is None or not callees:
            return []
        blobs = self.graph.storage.blobs
        stored = await blobs.get(output)
        parts = {part.fingerprint for part in self._parts.of(stored)}
        texts = await blobs.get_many(filter(None, (each.node.blobs.get("output") for each in callees[-_BATCH:])))
        return [
            Link(each, "returned")
            for each in callees
            if each.node.fingerprint("output") in parts or _quotes(stored, each.node, texts)
        ]

    def parents(self, spot: Spot) -> list[Link]:
        home, node = spot
        found: list[Node] = (
            [node.parent] if node.parent and _is_step(node) and node.parent.call.caller != node.id else []
        )
        found += [home.by_id[merged]] if (merged := node.call.merged) and merged in home.by_id else []
        return [Link(Spot(home, each), "parent") for each in found]

    def children(self, spot: Spot) -> list[Link]:
        home, node = spot
        following = [
            Spot(home, each)
            for each in (*node.children, *home.merges.get(node.id, ()))
            if each.call.number < len(home.nodes)
        ]
        return [Link(each, "parent") for each in following if Link(spot, "parent") in self.parents(each)]

    async def _matched(self, spot: Spot) -> tuple[list[Node], list[Part]]:
        """A long walk back reads neighbours together, oldest first: a conversation is stored as a chain of edits."""
        home, node = spot
        if node not in self._ahead:
            self._visits[home] += 1
            nodes = [node]
            if self._visits[home] > _LONG_WALK and not spot.unfinished:
                start = node.call.number - node.call.number % _BATCH
                nodes = home.nodes[start : start + _BATCH]
            self._ahead |= dict(zip(nodes, await self._within_task(home, nodes), strict=True))
        return self._ahead.pop(node)

    async def _within_task(self, home: LoadedTask, nodes: Sequence[Node]) -> list[tuple[list[Node], list[Part]]]:
        """For each node, return its producers in its task, and the large parts of its input that have none."""
        recent = {node: list(islice(_ancestors(node), _QUOTING_REACH)) for node in nodes if "input" in node.blobs}
        wanted = {node.blobs["input"] for node in recent}
        wanted.update(each.blobs["output"] for near in recent.values() for each in near if "output" in each.blobs)
        stored = await self.graph.storage.blobs.get_many(wanted)
        return [self._match(home, node, recent[node], stored) if node in recent else ([], []) for node in nodes]

    def _match(
        self, home: LoadedTask, node: Node, recent: list[Node], stored: dict[Digest, bytes]
    ) -> tuple[list[Node], list[Part]]:
        given, by_output = stored[node.blobs["input"]], home.by_output
        producers: dict[Digest | None, Node] = {}
        unexplained = []
        for part in self._parts.of(given):
            if part.fingerprint in by_output and (producer := self._producer(home, node, part)):
                producers[part.fingerprint] = producer
            elif part.size >= _ACROSS_TASKS:
                unexplained.append(part)
        for each in recent:
            if (
                each.fingerprint("output") not in producers
                and _came_before(each, node)
                and _quotes(given, each, stored)
            ):
                producers[each.fingerprint("output")] = each
        # The output of a call inside another producer came by way of that one.
        found = set(producers.values())
        direct = [each for each in found if found.isdisjoint(islice(_callers(home, each), _QUOTING_REACH))]
        return sorted(direct, key=lambda each: -each.call.number), unexplained

    def _producer(self, home: LoadedTask, node: Node, part: Part) -> Node | None:
        """Choose the latest node with this output, on the node's own branch if there is one."""
        earlier = (each for each in home.outputs_before(part.fingerprint, node) if _came_before(each, node))
        if part.size < _ANYWHERE_IN_TASK:
            if part.depth > _ARGUMENT_DEPTH:
                return None
            earlier = (each for each in earlier if each.call.caller == node.call.caller)
        other_branch = None
        for each in islice(earlier, _PRODUCERS_TRIED):
            if home.is_ancestor(each, node):
                return each
            other_branch = other_branch or each
        return other_branch if part.size >= _ACROSS_TASKS else None

    async def _elsewhere(self, spot: Spot, parts: Sequence[Part]) -> list[Spot]:
        keys = {index_key(part.fingerprint): part.fingerprint for part in parts if part.fingerprint not in self._unmade}
        self._unmade.update(keys.values())
        sql = "SELECT DISTINCT output_key FROM nodes WHERE output_key IN (?)"
        found = []
        for (key,) in await self.graph.storage.log.query(lambda session: session.execute_in(sql, keys)) if keys else ():
            self._unmade.discard(keys[key])
            earlier = Condition(
                "n.output_key = ? AND n.started + n.duration <= ? AND t.uuid != ?",
                [key, spot.node.started, spot.home.task.id],
            )
            found += [s for s in await self.graph.newest([earlier], 1) if s.node.fingerprint("output") == keys[key]]
        return found

    async def _consumers_within(self, home: LoadedTask) -> dict[Node, list[Node]]:
        if home.consumers is None:
            consumers: dict[Node, list[Node]] = {}
            nodes = list(home.by_id.values())
            for start in range(0, len(nodes), _BATCH):
                batch = nodes[start : start + _BATCH]
                for node, (producers, _) in zip(batch, await self._within_task(home, batch), strict=True):
                    for producer in producers:
                        consumers.setdefault(producer, []).append(node)
            home.consumers = consumers
        return home.consumers

    async def _mentioning(self, spot: Spot) -> list[Spot]:
        """Return later nodes of other tasks whose input may hold this node's output."""
        from ledger.audit.finding.locate import suggest_consumers

        stored = await self.graph.storage.blobs.get(spot.node.blobs["output"])
        if len(stored) < _ACROSS_TASKS:
            return []
        query = NodeQuery(conditions=[Condition("t.uuid != ?", [spot.home.task.id]), *self.graph.scope], roots=True)
        found = await suggest_consumers(
            self.graph.storage, json.decode(stored), query, spot.node.changes[0].seq, _CONSUMERS_TRIED
        )
        return await self.graph.select("n.id IN (?)", found)


def _quotes(value: bytes, producer: Node, stored: dict[Digest, bytes]) -> bool:
    """Say whether the producer's output is a text that was pasted into `value`, as into a prompt."""
    text = stored.get(producer.blobs["output"], b"") if "output" in producer.blobs else b""
    return len(text) >= _QUOTED and text.startswith(b'"') and text[1:-1] in value
