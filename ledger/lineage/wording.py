"""Findings as lines of text."""

from collections.abc import Iterator, Sequence

from rapidfuzz.distance import Prefix

from ledger.lineage.failure import describe_error
from ledger.lineage.results import Difference, Explanation, Lineage, Relation, Step
from ledger.values.display import one_line

_UP = {
    "called": "called by",
    "returned": "returns the output of",
    "uses": "uses",
    "data": "input from",
    "parent": "follows",
}
_DOWN = {"called": "calls", "returned": "returns to", "uses": "used by", "data": "input to", "parent": "followed by"}
_MAX_INDENT = 20
_VALUE_WIDTH = 200
_DIFF_LINES = 40


def step_line(step: Step) -> str:
    facts = [("version", step.version), ("model", step.model)]
    facts += [
        (name, str(value)[:12])
        for name, value in (("prompt", step.prompt_hash), ("commit", step.git_commit))
        if value is not None
    ]
    known = ", ".join(f"{name} {one_line(value, 40)}" for name, value in facts if value is not None)
    status = "" if step.status == "completed" else step.status if step.node_id else "unfinished"
    parts = (one_line(step.reference, 1024), one_line(step.name), status and f"[{status}]", known and f"({known})")
    return "  ".join(filter(None, parts))


def lineage_lines(lineage: Lineage) -> Iterator[str]:
    down = lineage.direction == "down"
    unplaced = {step.id: step for step in lineage.nodes}
    below: dict[str, list[tuple[Step, Relation]]] = {}
    for edge in lineage.edges:
        near, far = (edge.source, edge.target) if down else (edge.target, edge.source)
        if far in unplaced:
            below.setdefault(near, []).append((unplaced.pop(far), edge.relation))
    waiting = [(lineage.node, "", 0)]
    while waiting:
        step, words, level = waiting.pop()
        yield f"{'  ' * min(level, _MAX_INDENT)}{words}{step_line(step)}"
        further = reversed(below.get(step.id, []))
        waiting += [(other, f"{(_DOWN if down else _UP)[relation]} ", level + 1) for other, relation in further]
    if not lineage.nodes and not lineage.truncated:
        yield "  It called nothing, and nothing used it." if down else "  It has no caller and no recorded source."
    for identifier in lineage.unavailable:
        yield f"Also names {identifier}, which was erased or never recorded."


def difference_lines(differences: Sequence[Difference], left: str, right: str) -> Iterator[str]:
    width = max(len(left), len(right)) + 1
    for difference in differences:
        yield f"  {one_line(difference.field)}"
        if difference.diff:
            lines = difference.diff.split("\n")
            yield from (f"    {line[:_VALUE_WIDTH]}" for line in lines[:_DIFF_LINES])
            yield from [f"    … {len(lines) - _DIFF_LINES} more lines"] * (len(lines) > _DIFF_LINES)
            continue
        values = [difference.left, difference.right]
        # Two long texts may be alike for longer than a line.
        if (
            all(isinstance(value, str) for value in values)
            and (shared := Prefix.similarity(values[0], values[1])) > _VALUE_WIDTH / 2
        ):
            values = [f"…{value[shared - 40 :]}" for value in values]
        for name, value in zip((left, right), values, strict=True):
            yield f"    {f'{name}:':<{width}} {one_line(value, _VALUE_WIDTH)}"


def explanation_lines(explanation: Explanation) -> Iterator[str]:
    yield explanation.summary
    if explanation.against and explanation.differences:
        yield f"\nAgainst {step_line(explanation.against)}:"
        yield from difference_lines(explanation.differences, "good", "bad")
    if explanation.path:
        yield "\nHow it spread:" if explanation.edges else ""
        yield f"  {step_line(explanation.path[0])}"
        for edge, step in zip(explanation.edges, explanation.path[1:], strict=True):
            yield f"  {_DOWN[edge.relation]} {step_line(step)}"
    for change in explanation.other_changes:
        if change.node and change.against:
            yield f"\nAlso different: {step_line(change.node)}"
            yield from difference_lines(change.differences[:3], "good", "bad")
        elif lone := change.node or change.against:
            yield f"\nOnly in the {'bad' if change.node else 'good'} run: {step_line(lone)}"
    if explanation.other_failures:
        yield "\nEarlier failures that were retried, or have no known link to it:"
        yield from (f"  {step_line(step)}  {describe_error(step)}" for step in explanation.other_failures)
    if explanation.truncated:
        yield "\nThe search stopped at its limit of nodes, so an earlier cause may exist."
