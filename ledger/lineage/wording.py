"""Findings as lines of text."""

import re
from collections.abc import Iterator, Sequence

from rapidfuzz.distance import Postfix, Prefix

from ledger.lineage.compare import diff_items
from ledger.lineage.failure import describe_error
from ledger.lineage.results import Difference, DifferingNode, Explanation, Lineage, Relation, Step
from ledger.values.display import counted, json_text, one_line, printable

_UP = {
    "called": "called by",
    "returned": "returns the output of",
    "uses": "uses",
    "asked": "asked for by",
    "data": "input from",
    "parent": "follows",
    "guess": "perhaps (a guess) input from",
}
_DOWN = {
    "called": "calls",
    "returned": "returns to",
    "uses": "used by",
    "data": "input to",
    "parent": "followed by",
    "asked": "asks for",
    "guess": "perhaps (a guess) input to",
}
_MAX_INDENT = 20
_VALUE_WIDTH = 200
_DIFF_LINES = 40
_SHOWN = 50
_PASSAGES = 10
_CONTEXT, _CONTEXT_WORDS = 40, 12
_WORDS = re.compile(r"\s+|[^\s,]+|,")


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


def _more(count: int, noun: str) -> list[str]:
    return [f"… and {counted(count, f'more {noun}')}, which --json gives"] * (count > 0)


def _shortened(text: str) -> str:
    half = _VALUE_WIDTH // 2
    return text if len(text) <= _VALUE_WIDTH else f"{text[:half]}…[{len(text) - 2 * half:,} more]…{text[-half:]}"


def _passages(left: str, right: str) -> list[tuple[str, str]]:
    """Return each place in which two long texts differ, with a few words around it."""
    old, new, found = _WORDS.findall(left), _WORDS.findall(right), []
    spans: list[list[int]] = []
    for a, b, c, d in diff_items(old, new):
        if spans and a - spans[-1][1] <= _CONTEXT_WORDS:
            spans[-1][1::2] = b, d
        else:
            spans.append([a, b, c, d])
    for a, b, c, d in spans:
        sides = [
            "".join(words[max(start - _CONTEXT_WORDS, 0) : stop + _CONTEXT_WORDS])
            for words, start, stop in ((old, a, b), (new, c, d))
        ]
        start = max(Prefix.similarity(sides[0], sides[1]) - _CONTEXT, 0)  # One word can be longer than a line.
        cut = max(Postfix.similarity(sides[0][start:], sides[1][start:]) - _CONTEXT, 0)
        one, other = (f"…{_shortened(json_text(side[start : len(side) - cut])[1:-1])}…" for side in sides)
        found.append((one, other))
    return found


def _value_pairs(difference: Difference) -> list[tuple[str, str]]:
    """Values are shown as JSON, so that "1" differs from 1, a space from two, and null from nothing."""
    values = difference.left, difference.right
    left, right = (json_text(value) for value in values)
    if difference.missing:
        return [("(missing)", _shortened(right)) if difference.missing == "left" else (_shortened(left), "(missing)")]
    if left == right:
        return [
            (f"{_shortened(left)} ({type(values[0]).__name__})", f"{_shortened(right)} ({type(values[1]).__name__})")
        ]
    if max(len(left), len(right)) <= _VALUE_WIDTH:
        return [(left, right)]
    return _passages(*values) if all(isinstance(value, str) for value in values) else _passages(left, right)


def difference_lines(differences: Sequence[Difference], left: str, right: str, most: int = _SHOWN) -> Iterator[str]:
    width = max(len(left), len(right)) + 1
    for difference in differences[:most]:
        yield f"  {one_line(difference.field, _VALUE_WIDTH)}"
        lines = difference.diff.split("\n") if difference.diff else []
        if lines and all(len(line) <= _VALUE_WIDTH and line == line.rstrip() for line in lines):
            shown = [*map(printable, lines[:_DIFF_LINES]), *_more(len(lines) - _DIFF_LINES, "line")]
        else:
            pairs = _value_pairs(difference)
            sides = (side for pair in pairs[:_PASSAGES] for side in zip((left, right), pair, strict=True))
            shown = [
                *(f"{f'{name}:':<{width}} {text}" for name, text in sides),
                *_more(len(pairs) - _PASSAGES, "change"),
            ]
        yield from (f"    {line}" for line in shown)
    yield from (f"  {line}" for line in _more(len(differences) - most, "difference"))


def _change_lines(heading: str, change: DifferingNode, labels: tuple[str, str]) -> Iterator[str]:
    if change.node and change.against:
        yield f"{heading}: {step_line(change.node)}"
        yield from difference_lines(change.differences, *labels, most=3)
    elif lone := change.node or change.against:
        run = labels[1] if change.node else labels[0]
        yield f"{heading}: {step_line(lone)}, only in {'this' if run == 'this' else f'the {run}'} run"


def _failure_lines(heading: str, steps: Sequence[Step]) -> Iterator[str]:
    yield from [f"\n{heading}"] * bool(steps)
    yield from (f"  {step_line(step)}  {describe_error(step)}" for step in steps)


def explanation_lines(explanation: Explanation) -> Iterator[str]:
    yield printable(explanation.summary)
    if explanation.against and explanation.differences:
        yield f"\nAgainst {step_line(explanation.against)}:"
        yield from difference_lines(explanation.differences, *explanation.labels)
    if (call := explanation.first_tool_call) and call.node != explanation.origin:
        yield from _change_lines("\nFirst tool call that differs", call, explanation.labels)
    if explanation.fed_by:
        yield "\nWhat fed it:"
        yield from (f"  {_UP[source.relation]} {step_line(source.node)}" for source in explanation.fed_by)
    yield from _failure_lines("Failures in what fed it, which may or may not bear on it:", explanation.suspects)
    if explanation.path:
        yield "\nHow it spread:" if explanation.edges else ""
        path = [step_line(explanation.path[0])]
        path += [
            f"{_DOWN[e.relation]} {step_line(s)}" for e, s in zip(explanation.edges, explanation.path[1:], strict=True)
        ]
        if len(path) > _PASSAGES + 1:
            path[_PASSAGES - 1 : -1] = _more(len(path) - _PASSAGES, "node")
        yield from (f"  {line}" for line in path)
    yield from [""] * bool(explanation.other_changes)
    for change in explanation.other_changes:
        yield from _change_lines("Also different", change, explanation.labels)
    yield from _failure_lines("Earlier failures, with no known link to it:", explanation.other_failures)
    if explanation.omitted:
        yield f"… and {counted(explanation.omitted, 'more node')}, left out of these lists."
    if explanation.truncated:
        yield "\nThe search stopped at its limit of nodes, so an earlier cause may exist."
