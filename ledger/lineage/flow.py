"""Data edges: declared with `uses`, or inferred when an output turns up in a later input."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import json

from blobstore import Digest
from blobstore.blob import index_key
from ledger.lineage.graph import Graph, LoadedTask, ReadAhead, Vertex
from ledger.lineage.inputs import ACROSS_TASKS, BATCH, Inputs, could_be_passed, quotation
from ledger.lineage.parts import Parts, Sizes
from ledger.lineage.results import Relation
from ledger.log.events import term
from ledger.log.ids import NodeId
from ledger.search.nodes import NodeQuery
from ledger.store.local import log_of
from ledger.store.sql import Condition
from ledger.tasks.tree import Node

_CONSUMERS_TRIED = 200
_NO_EARLIER_PRODUCER = (
    "NOT EXISTS (SELECT 1 FROM nodes o WHERE o.output_key = ? AND o.task = n.task "
    "AND o.seq < n.seq AND o.started + o.duration <= n.started)"
)


class Followed(defaultdict[LoadedTask, set[Digest]]):
    """By task, the outputs that a walk has followed to their only producer, and need not follow again."""

    def __init__(self) -> None:
        super().__init__(set)


class Link(NamedTuple):
    """A neighbouring node, and the kind of edge that leads to it."""

    vertex: Vertex
    relation: Relation


def _is_step(node: Node) -> bool:
    """Whether a node carries on from its parent. A timed call does not: its parent is just what ended last."""
    return node.call.caller is None and not node.call.announced and node.call.key is None


class Flow:
    """Finds the edges of a `Graph` along which data passed, and remembers what it has read."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._parts = Parts(could_be_passed)
        self._ahead = ReadAhead(BATCH)
        self._imports: dict[Node, list[Digest]] = {}
        """The large parts of each input that are the output of a node in another task, and of none in its own."""
        self._asked = defaultdict[LoadedTask, set[Digest]](set)
        self._made_elsewhere = defaultdict[LoadedTask, set[Digest]](set)
        self._last_producers: dict[tuple[LoadedTask, Digest], list[Vertex]] = {}

    async def declared(self, vertex: Vertex) -> list[Link]:
        return [Link(each, "uses") for each in dict.fromkeys(await self.graph.named(vertex, vertex.node.call.uses))]

    async def sources(self, vertex: Vertex, followed: Followed | None = None) -> list[Link]:
        """Return the nodes whose output this one consumed.

        Each turn of a conversation consumes all before it. A walk that wants each node once passes one `followed`.
        """
        task, node = vertex
        await self._read(vertex)
        producers = Inputs.of(task).producers(node, set() if followed is None else followed[task])
        if followed is not None:
            outputs = (task.outputs[each] for each in producers)
            followed[task].update(output for output in outputs if len(task.by_output[output]) == 1)
        inferred = [*(Vertex(task, each) for each in producers), *await self._elsewhere(vertex)]
        return _joined(await self.declared(vertex), inferred)

    async def outside_sources(self, vertex: Vertex) -> list[Link]:
        """As `sources`, but inferring only those in other tasks."""
        return _joined(await self.declared(vertex), await self._elsewhere(vertex))

    async def consumers(self, vertex: Vertex) -> list[Link]:
        """Return the nodes that consumed this one's output."""
        task, node = vertex
        named = await self.graph.select("n.seq IN (SELECT seq FROM terms WHERE term IN (?))", [term("uses", node.id)])
        found = []
        if output := node.fingerprint("output"):
            within = await Inputs.of(task).consumers(self.graph.storage.blobs, self._parts, node, output)
            found = [Vertex(task, each) for each in within]
            found += [each for each in await self._holding(vertex, output) if vertex in await self._elsewhere(each)]
        declared = [Link(each, "uses") for each in named if node.id in each.node.call.uses]
        return sorted(_joined(declared, found), key=lambda link: link.vertex.order)

    async def handed_back(self, caller: Vertex, callees: Sequence[Vertex]) -> list[Link]:
        """Return those of `callees` whose output is in their caller's."""
        output = caller.node.blobs.get("output")
        if output is None or not callees:
            return []
        blobs = self.graph.storage.blobs
        stored = await blobs.get(output)
        parts = Parts().of(stored)
        texts = await blobs.get_many(filter(None, (each.node.blobs.get("output") for each in callees[-BATCH:])))
        quoted = {digest for digest, text in texts.items() if (words := quotation(text)) and words in stored}
        return [
            Link(each, "returned")
            for each in callees
            if each.node.fingerprint("output") in parts or each.node.blobs.get("output") in quoted
        ]

    def parents(self, vertex: Vertex) -> list[Link]:
        task, node = vertex
        found = [node.parent] if node.parent and _is_step(node) and node.parent.call.caller != node.id else []
        found += [task.by_id[merged]] if (merged := node.call.merged) and merged in task.by_id else []
        return [Link(Vertex(task, each), "parent") for each in found]

    def children(self, vertex: Vertex) -> list[Link]:
        task, node = vertex
        following = [
            Vertex(task, each)
            for each in (*node.children, *task.merges.get(node.id, ()))
            if each.call.number < len(task.nodes)
        ]
        return [Link(each, "parent") for each in following if Link(vertex, "parent") in self.parents(each)]

    async def _read(self, vertex: Vertex) -> None:
        """Read a node's input. A long walk reads its neighbours too, since conversations are stored as edits."""
        task, node = vertex
        if node not in self._imports:
            parts = await Inputs.of(task).read(self.graph.storage.blobs, self._parts, self._ahead.around(vertex))
            made = await self._outputs_elsewhere(task, parts.values())
            for each, sizes in parts.items():
                self._imports[each] = Inputs.of(task).unexplained(each, sizes.keys() & made)

    async def _outputs_elsewhere(self, task: LoadedTask, inputs: Iterable[Sizes]) -> set[Digest]:
        """Ask the index about the parts that are new, and return all that it has found in tasks other than `task`."""
        asked = self._asked[task]
        new = {output for sizes in inputs for output in sizes.keys() - asked if sizes[output] >= ACROSS_TASKS}
        keys = {index_key(output): output for output in new}
        sql = (
            "SELECT DISTINCT output_key FROM nodes "
            "WHERE task NOT IN (SELECT id FROM tasks WHERE uuid = ?) AND output_key IN (?)"
        )
        if keys:
            log = log_of(self.graph.storage)
            rows = await log.query(lambda session: session.execute_in(sql, keys, [task.handle.id]))
            self._made_elsewhere[task].update(keys[key] for (key,) in rows)
        asked |= new
        return self._made_elsewhere[task]

    async def _elsewhere(self, vertex: Vertex) -> list[Vertex]:
        """Return the nodes of other tasks that produced parts of this input which no node of its own task did."""
        task, node = vertex
        await self._read(vertex)
        found = []
        for output in self._imports[node]:
            # The last to make it before this task's end is nearly always the last before this node too.
            if (task, output) not in self._last_producers:
                self._last_producers[task, output] = await self._last_producer(task, output, task.last_start)
            if producers := self._last_producers[task, output]:
                in_time = producers[0].node.ended <= node.started
                found += producers if in_time else await self._last_producer(task, output, node.started)
        return sorted(found, key=lambda each: each.order, reverse=True)

    async def _last_producer(self, task: LoadedTask, output: Digest, time: int) -> list[Vertex]:
        earlier = "n.output_key = ? AND n.started + n.duration <= ? AND t.uuid != ?"
        found = await self.graph.newest(Condition(earlier, [index_key(output), time, task.handle.id]))
        return [each for each in found if each.node.fingerprint("output") == output]

    async def _holding(self, vertex: Vertex, output: Digest) -> list[Vertex]:
        """Return later nodes of other tasks whose input holds this node's output, which their own had not made."""
        from ledger.search.candidates import Candidates, examine
        from ledger.search.likeness import ValueMatcher

        storage = self.graph.storage
        stored = await storage.blobs.get(vertex.node.blobs["output"])
        if len(stored) < ACROSS_TASKS:
            return []

        def holds(given: bytes) -> bool:
            return output in self._parts.of(given)

        foreign = Condition(f"t.uuid != ? AND {_NO_EARLIER_PRODUCER}", [vertex.task.handle.id, index_key(output)])
        query = NodeQuery(conditions=[foreign, *self.graph.scope])
        terms = ValueMatcher(json.decode(stored), loose=False).terms
        found: list[NodeId] = []
        async for page in Candidates(log_of(storage), terms, query, start=vertex.node.changes[0].seq).nodes():
            given = [s._replace(values={"input": s.values["input"]}) for s, _ in page if "input" in s.values]
            verdicts = await examine(log_of(storage), given, holds)
            found += [each.node for each in given if any(verdicts[each.values["input"]])]
            if len(found) >= _CONSUMERS_TRIED:
                break
        return await self.graph.select("n.id IN (?)", found[:_CONSUMERS_TRIED])


def _joined(declared: list[Link], inferred: list[Vertex]) -> list[Link]:
    named = {link.vertex for link in declared}
    return [*declared, *(Link(each, "data") for each in dict.fromkeys(inferred) if each not in named)]
