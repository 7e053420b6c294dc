"""Two nodes side by side."""

import difflib
from collections.abc import Iterator, Mapping
from itertools import islice, zip_longest
from typing import Any

import anyio

from blobstore import Digest
from ledger.lineage.graph import Graph, Vertex
from ledger.lineage.results import ComparedField, Difference, NodeComparison
from ledger.tasks.state import PROMPT
from ledger.tasks.tree import Node
from ledger.values import same

_MAX_DIFFERENCES = 50
_MAX_DIFFED_LINES = 2000
_EMBEDDED = ("input", "prompt", "output")
_ABSENT = object()


def system_prompts(node: Node) -> dict[str, Digest]:
    """Return what `save_system_prompt` kept on the node, by turn."""
    return {name.removeprefix(PROMPT): digest for name, digest in node.attachments.items() if name.startswith(PROMPT)}


async def fields_of(vertex: Vertex, *, contents: bool = True) -> dict[str, Any]:
    """Return a node's parts by name, with each entry of its context as one."""
    node, call = vertex.node, vertex.node.call
    roles = ("input", "output", "error", "metrics") if contents else ()
    prompts = system_prompts(node)
    values = await vertex.task.handle.values(
        [*(node.blobs.get(role) for role in ("context", *roles)), *prompts.values()],
        labels=(call.name, call.agent, call.version),
    )
    labels = {"name": call.name, "kind": call.kind, "status": node.status, "agent": call.agent, "version": call.version}
    fields: dict[str, Any] = {name: text and values.text(text) for name, text in labels.items()}
    context = values.get(node.blobs.get("context"), {})
    for name, value in context.items() if isinstance(context, Mapping) else [("context", context)]:
        taken = name in labels or name in ("input", "output", "error", "metrics")
        fields[f"context.{name}" if taken else str(name)] = value
    if prompts:
        fields["system_prompts"] = {turn: values.get(digest) for turn, digest in prompts.items()}
    return fields | {role: values.get(node.blobs.get(role)) for role in roles}


def _diff(left: object, right: object) -> str | None:
    if not isinstance(left, str) or not isinstance(right, str):
        return None
    lines = left.splitlines(), right.splitlines()
    if not 1 < max(map(len, lines)) <= _MAX_DIFFED_LINES:
        return None
    return "\n".join(islice(difflib.unified_diff(*lines, lineterm="", n=2), 2, None)) or None


def _differing(path: str, left: Any, right: Any) -> Iterator[Difference]:
    if left is _ABSENT or right is _ABSENT:
        yield Difference(path, None if left is _ABSENT else left, None if right is _ABSENT else right)
    elif type(left) is dict and type(right) is dict:
        for key in left | right:
            yield from _differing(f"{path}.{key}", left.get(key, _ABSENT), right.get(key, _ABSENT))
    elif type(left) is type(right) and type(left) in (list, tuple):
        for position, pair in enumerate(zip_longest(left, right, fillvalue=_ABSENT)):
            yield from _differing(f"{path}[{position}]", *pair)
    elif not same(left, right):
        yield Difference(path, left, right, _diff(left, right))


def differences(left: Mapping[str, Any], right: Mapping[str, Any], names: list[str]) -> list[Difference]:
    """Go down to the smallest parts that differ: the first 50 for each name."""
    return [
        found for name in names for found in islice(_differing(name, left.get(name), right.get(name)), _MAX_DIFFERENCES)
    ]


async def compare(graph: Graph, first: str, second: str, *, similarity: bool, model: str | None) -> NodeComparison:
    vertices = await graph.find(first), await graph.find(second)
    steps = await graph.steps(vertices)
    left, right = [await fields_of(vertex) for vertex in vertices]
    fields = [
        ComparedField(name, left.get(name), right.get(name), same(left.get(name), right.get(name)))
        for name in left | right
        if left.get(name) is not None or right.get(name) is not None
    ]
    scores = None
    if similarity or model:
        from ledger.lineage.similarity import similarities

        pairs = {f.name: (f.left, f.right) for f in fields if f.name in _EMBEDDED}
        scores = await anyio.to_thread.run_sync(similarities, pairs, model)
    changed = differences(left, right, [field.name for field in fields if not field.same])
    return NodeComparison(steps[vertices[0]], steps[vertices[1]], fields, changed, scores)
