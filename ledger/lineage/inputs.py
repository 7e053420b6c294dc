"""Which outputs of a task turn up in which of its inputs. An input is read once, and resolved only as far as asked."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from itertools import islice
from typing import NamedTuple

from blobstore import Digest
from ledger.lineage.graph import LoadedTask
from ledger.lineage.parts import Parts, Sizes
from ledger.store.interface import Blobs
from ledger.tasks.tree import Node, callers_of

# The shorter a value, the likelier that two nodes have it by chance. These are sizes as stored.
_ANYWHERE_IN_TASK = 10
_QUOTED = 20
ACROSS_TASKS = 32
_ARGUMENT_DEPTH = 3
_QUOTING_REACH = 16
_PRODUCERS_TRIED = 64
BATCH = 32


class _Input(NamedTuple):
    sizes: Sizes
    """Of its parts that are the output of some node of the task."""
    quoted: dict[Digest, Node]
    """The recent nodes whose text it quotes, by their output."""


def could_be_passed(size: int, depth: int) -> bool:
    """A very short value is taken for an earlier output only where it is an argument."""
    return size >= _ANYWHERE_IN_TASK or depth <= _ARGUMENT_DEPTH


def quotation(output: bytes) -> bytes | None:
    """Return what a longer text, such as a prompt, would hold if this output were pasted into it."""
    return output[1:-1] if len(output) >= _QUOTED and output.startswith(b'"') else None


def _recent(node: Node) -> list[Node]:
    found: list[Node] = []
    while node.parent is not None and len(found) < _QUOTING_REACH:
        found.append(node := node.parent)
    return found


class Inputs:
    """Matches the parts of a task's inputs with the outputs of its earlier nodes."""

    def __init__(self, task: LoadedTask) -> None:
        self._task: LoadedTask = weakref.proxy(task)
        self._read: dict[Node, _Input] = {}
        self._holders = defaultdict[Digest, list[Node]](list)
        self._all_read_after = len(task.nodes)

    @classmethod
    def of(cls, task: LoadedTask) -> "Inputs":
        """What was read lasts as long as the task is loaded, and unchanged."""
        return _KEPT.get(task) or _KEPT.setdefault(task, cls(task))

    async def read(self, blobs: Blobs, parts: Parts, nodes: Sequence[Node]) -> dict[Node, Sizes]:
        """Read some nodes' inputs, and return their parts. The other methods ask about nodes that were read."""
        recent = {node: _recent(node) for node in nodes if "input" in node.blobs}
        outputs = {each: each.blobs["output"] for each in set().union(*recent.values()) if each in self._task.outputs}
        stored = await blobs.get_many({*(node.blobs["input"] for node in recent), *outputs.values()})
        texts = {each: text for each, digest in outputs.items() if (text := quotation(stored[digest]))}
        found: dict[Node, Sizes] = {node: {} for node in nodes}
        for node, near in recent.items():
            given = stored[node.blobs["input"]]
            found[node] = parts.of(given)
            if node not in self._read:
                self._note(node, given, found[node], [(each, texts[each]) for each in near if each in texts])
        return found

    def producers(self, node: Node, besides: Set[Digest] = frozenset()) -> list[Node]:
        """Return the nodes whose output this one was given, latest first, leaving out some outputs."""
        sizes, quoted = self._read.get(node, ({}, {}))
        found = (self._source(node, output) for output in (sizes.keys() | quoted.keys()) - besides)
        direct = (each for each in set(found) if each and self._is_direct(each, node))
        return sorted(direct, key=lambda each: -each.call.number)

    async def consumers(self, blobs: Blobs, parts: Parts, node: Node, output: Digest) -> list[Node]:
        task, number = self._task, node.call.number
        if number < self._all_read_after:
            later = [*task.nodes[number + 1 : self._all_read_after + 1], *map(task.by_id.__getitem__, task.unfinished)]
            unread = [each for each in later if each not in self._read]
            for start in range(0, len(unread), BATCH):
                await self.read(blobs, parts, unread[start : start + BATCH])
            self._all_read_after = min(number, self._all_read_after)
        holders = self._holders.get(output, ())
        return [each for each in holders if self._source(each, output) is node and self._is_direct(node, each)]

    def unexplained(self, node: Node, outputs: Collection[Digest]) -> list[Digest]:
        """Return those of some large parts of a node's input that no node of its task had made."""
        made, logged = self._task.by_output, node.added.seq

        def was_made(output: Digest) -> bool:
            first = made[output][0]  # The first producer nearly always came before the node.
            return (first.added.seq < logged and self._came_before(first, node)) or bool(self._producer(node, output))

        return [output for output in outputs if output not in made or not was_made(output)]

    def _note(self, node: Node, given: bytes, parts: Sizes, texts: list[tuple[Node, bytes]]) -> None:
        task = self._task
        sizes, quoted = self._read[node] = _Input({key: parts[key] for key in parts.keys() & task.by_output.keys()}, {})
        for each, text in texts:
            output = task.outputs[each]
            # A long input is not searched for what it is known to hold as a part.
            if (output in sizes and self._producer(node, output)) or text not in given:
                continue
            if self._came_before(each, node):
                quoted.setdefault(output, each)
        for output in sizes.keys() | quoted.keys():
            self._holders[output].append(node)

    def _came_before(self, producer: Node, node: Node) -> bool:
        """Whether `producer` ended before `node` began: by time, or by log order if `node` has no start time."""
        started = node.call.started
        return self._task.ends[producer] <= started if started else producer.added.seq < node.changes[0].seq

    def _producer(self, node: Node, output: Digest) -> Node | None:
        """Choose the latest node whose output is this part of the input, on the node's own branch if there is one."""
        task, size = self._task, self._read[node].sizes.get(output)
        if size is None:
            return None
        other_branch, tried = None, 0
        for each in task.outputs_before(output, node):
            if self._came_before(each, node) and (size >= _ANYWHERE_IN_TASK or each.call.caller == node.call.caller):
                if task.is_ancestor(each, node):
                    return each
                other_branch, tried = other_branch or each, tried + 1
                if tried == _PRODUCERS_TRIED:
                    break
        return other_branch if size >= ACROSS_TASKS else None

    def _source(self, node: Node, output: Digest) -> Node | None:
        return self._producer(node, output) or self._read[node].quoted.get(output)

    def _is_direct(self, producer: Node, node: Node) -> bool:
        """False if a caller of `producer` also gave `node` its output, so that the data came by way of that caller."""
        for caller in islice(callers_of(producer, self._task.by_id), _QUOTING_REACH):
            if (output := self._task.outputs.get(caller)) and self._source(node, output) is caller:
                return False
        return True


_KEPT = weakref.WeakKeyDictionary[LoadedTask, Inputs]()
