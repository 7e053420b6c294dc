"""What an investigation found, as plain data."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from ledger.log.events import Kind, Status

Relation = Literal["called", "returned", "uses", "asked", "data", "parent", "guess"]
"""How an edge's source bears on its target.

`called`: the target ran inside the source. `returned`: the source ran inside the target, and handed its outcome back.
`uses`: the target declared that it used the source. `asked`: the source is the model call that asked for the target.
`data`: the source's output, or a part of it, is in the target's input. `parent`: the target carried on from the source.
`guess`: the source came just before the target, and the record proves no more.
"""


@dataclass(frozen=True)
class Step:
    """A node, with what identifies the skill, prompt and code behind it."""

    id: str
    task_id: str
    node_id: str | None
    """None for a call that has not finished."""
    name: str
    kind: Kind
    status: Status
    started_at: datetime | None
    """None if its source gave no time."""
    agent: str | None = None
    version: str | None = None
    model: Any = None
    prompt_hash: Any = None
    source_hash: Any = None
    git_commit: Any = None
    error: Any = None

    @property
    def reference(self) -> str:
        return f"{self.task_id}:{self.node_id}" if self.node_id else self.id


@dataclass(frozen=True)
class Edge:
    """From cause to effect, by the nodes' UUIDs."""

    source: str
    target: str
    relation: Relation


@dataclass(frozen=True)
class Lineage:
    """The nodes that one node came from or led to, and the edges between them."""

    node: Step
    direction: Literal["up", "down"]
    nodes: list[Step]
    """Nearest first, without `node`."""
    edges: list[Edge]
    """The first edge that names a node is the one by which it was reached."""
    unavailable: list[str] = field(default_factory=list)
    """Nodes that are named as a caller or as used, and were erased, never recorded, or are out of scope."""
    truncated: bool = False
    """The depth or the limit left nodes out."""


@dataclass(frozen=True)
class Difference:
    field: str
    """Such as `prompt`, or a path into a value: `input.arguments.query`."""
    left: Any
    right: Any
    diff: str | None = None
    """A unified diff, for texts of several lines."""
    missing: Literal["left", "right"] | None = None
    """The side that lacks the field, as opposed to having None in it."""


@dataclass(frozen=True)
class DifferingNode:
    """A node beside its counterpart. `left` is the value in the run compared against, and `right` this run's."""

    node: Step | None
    against: Step | None
    """Either is None for a call that only one run made."""
    differences: list[Difference]


@dataclass(frozen=True)
class Source:
    """A node that fed another."""

    node: Step
    relation: Relation


@dataclass(frozen=True)
class Explanation:
    """What `why` found."""

    node: Step
    summary: str
    origin: Step | None = None
    """The earliest failure or difference that the record leads back to. It is the cause only if `certain`."""
    path: list[Step] = field(default_factory=list)
    """From the origin to `node`."""
    edges: list[Edge] = field(default_factory=list)
    """Between each step of the path and the next."""
    against: Step | None = None
    """The origin's counterpart in the other run, or the call that only the other run made."""
    differences: list[Difference] = field(default_factory=list)
    """Between `against` (left) and the origin (right)."""
    other_changes: list[DifferingNode] = field(default_factory=list)
    """What else changed between the runs, and does not merely follow from a changed input."""
    other_failures: list[Step] = field(default_factory=list)
    """Earlier failures that the record does not link to `node`."""
    truncated: bool = False
    certain: bool = False
    """The record links the origin to `node` without a guess, and shows no other candidate."""
    surfaced: Step | None = None
    """The innermost call that raised the error."""
    fed_by: list[Source] = field(default_factory=list)
    """The nodes whose output the failed origin was given."""
    suspects: list[Step] = field(default_factory=list)
    """Failures of, or handled inside, the nodes of `fed_by`."""
    first_tool_call: DifferingNode | None = None
    """In a conversation, the first tool call whose name, arguments or result differs."""
    labels: tuple[str, str] = ("other", "this")
    """What to call the run compared against and this one: "good" and "bad" only if a status or a score says so."""
    omitted: int = 0
    """How many more items the lists would have, but for their limit of 20 each."""


@dataclass(frozen=True)
class ComparedField:
    name: str
    left: Any
    right: Any
    same: bool


@dataclass(frozen=True)
class NodeComparison:
    """Two nodes side by side, as `compare` gives them."""

    left: Step
    right: Step
    fields: list[ComparedField]
    differences: list[Difference]
    similarity: dict[str, float] | None = None
    """The cosine similarity of the two inputs, prompts and outputs, if it was asked for."""
