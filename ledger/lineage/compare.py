"""Two nodes side by side."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from itertools import zip_longest
from typing import Any

import anyio

from blobstore import Digest
from ledger.files.lines import Hunk, diff_lines
from ledger.lineage.files import differing_files, files_of
from ledger.lineage.graph import Graph, Vertex
from ledger.lineage.results import ComparedField, Difference, NodeComparison
from ledger.tasks.state import PROMPT
from ledger.tasks.tree import Node
from ledger.values import StoredObject, same

_ROLES = ("input", "output", "error", "metrics")
_EMBEDDED = ("input", "prompt", "output")
_ABSENT = object()


def system_prompts(node: Node) -> dict[str, Digest]:
    """Return what `save_system_prompt` kept on the node, by turn."""
    return {name.removeprefix(PROMPT): digest for name, digest in node.attachments.items() if name.startswith(PROMPT)}


async def fields_of(vertex: Vertex, roles: Sequence[str] = _ROLES) -> dict[str, Any]:
    """Return a node's parts by name, with each entry of its context as one. A part that it lacks is left out."""
    node, call = vertex.node, vertex.node.call
    prompts = system_prompts(node)
    values = await vertex.task.handle.values(
        [*(node.blobs.get(role) for role in ("context", *roles)), *prompts.values()],
        labels=(call.name, call.agent, call.version),
    )
    labels = {"name": call.name, "kind": call.kind, "status": node.status, "agent": call.agent, "version": call.version}
    fields: dict[str, Any] = {name: values.text(text) for name, text in labels.items() if text}
    context = values.get(node.blobs.get("context"), {})
    for name, value in context.items() if isinstance(context, Mapping) else [("context", context)]:
        taken = name in labels or name in _ROLES
        fields[f"context.{name}" if taken else str(name)] = value
    if prompts:
        fields["system_prompts"] = {turn: values.get(digest) for turn, digest in prompts.items()}
    return fields | {role: values.get(node.blobs[role]) for role in roles if role in node.blobs}


def diff_items(old: Sequence[str], new: Sequence[str]) -> list[Hunk]:
    """Diff any texts, such as words or names, by writing each as one line."""
    return diff_lines(*([item.encode("unicode_escape") + b"\n" for item in side] for side in (old, new)))


def _diff(left: object, right: object) -> str | None:
    """Return a unified diff with no context lines."""
    if not isinstance(left, str) or not isinstance(right, str) or not ("\n" in left or "\n" in right):
        return None
    old, new, lines = left.split("\n"), right.split("\n"), []
    for a, b, c, d in diff_items(old, new):
        lines.append(f"@@ -{a + (a < b)},{b - a} +{c + (c < d)},{d - c} @@")
        lines += [*(f"-{line}" for line in old[a:b]), *(f"+{line}" for line in new[c:d])]
    return "\n".join(lines)


def _differing(path: str, left: Any, right: Any) -> Iterator[Difference]:
    if left is _ABSENT or right is _ABSENT:
        yield (
            Difference(path, None, right, missing="left")
            if left is _ABSENT
            else Difference(path, left, None, missing="right")
        )
    elif not same(left, right):
        yield from list(_inside(path, left, right)) or [Difference(path, left, right, _diff(left, right))]


def _inside(path: str, left: Any, right: Any) -> Iterator[Difference]:
    if type(left) is not type(right):
        return
    if type(left) is dict:
        for key in left | right:
            yield from _differing(f"{path}.{key}", left.get(key, _ABSENT), right.get(key, _ABSENT))
    elif type(left) in (list, tuple):
        for position, pair in enumerate(zip_longest(left, right, fillvalue=_ABSENT)):
            yield from _differing(f"{path}[{position}]", *pair)
    elif type(left) is StoredObject:
        yield from _inside(path, left.value, right.value) if left.class_name == right.class_name else ()
    elif is_dataclass(left):
        yield from _inside(path, getattr(left, "__dict__", {}), getattr(right, "__dict__", {}))


def differences(left: Mapping[str, Any], right: Mapping[str, Any], names: Sequence[str]) -> list[Difference]:
    """Go down to the smallest parts that differ in each of these fields."""
    held = (name for name in names if name in left or name in right)
    return [found for name in held for found in _differing(name, left.get(name, _ABSENT), right.get(name, _ABSENT))]


async def compare(graph: Graph, first: str, second: str, *, similarity: bool, model: str | None) -> NodeComparison:
    vertices = await graph.find(first), await graph.find(second)
    steps = await graph.steps(vertices)
    left, right = [await fields_of(vertex) for vertex in vertices]
    changed = {name: differences(left, right, [name]) for name in left | right}
    fields = [ComparedField(name, left.get(name), right.get(name), not found) for name, found in changed.items()]
    found = [each for field in changed.values() for each in field]
    files = await files_of(vertices, await differing_files(*vertices))
    found += differences(files[0], files[1], list(files[0] | files[1]))
    scores = None
    if similarity or model:
        from ledger.lineage.similarity import similarities

        pairs = {f.name: (f.left, f.right) for f in fields if f.name in _EMBEDDED}
        scores = await anyio.to_thread.run_sync(similarities, pairs, model)
    return NodeComparison(steps[vertices[0]], steps[vertices[1]], fields, found, scores)
