"""What an investigation found, as plain data."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from ledger.log.events import Kind, Status

Relation = Literal["called", "returned", "uses", "data", "parent"]
"""How an edge's source bears on its target.

`called`: the target ran inside the source. `returned`: the source ran inside the target, and handed its outcome back.
`uses`: the target declared that it used the source. `data`: the source's output is in the target's input.
`parent`: the target carried on from the source.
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
    started_at: datetime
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


@dataclass(frozen=True)
class DifferingNode:
    """A node of the bad run beside its counterpart. `left` is the good run's value, and `right` the bad run's."""

    node: Step | None
    against: Step | None
    """Either is None for a call that only one run made."""
    differences: list[Difference]


@dataclass(frozen=True)
class Explanation:
    """What `why` found."""

    node: Step
    summary: str
    origin: Step | None = None
    """Where the failure or the difference began. None if there is none."""
    path: list[Step] = field(default_factory=list)
    """From the origin to `node`."""
    edges: list[Edge] = field(default_factory=list)
    """Between each step of the path and the next."""
    against: Step | None = None
    """The origin's counterpart in the good run."""
    differences: list[Difference] = field(default_factory=list)
    """Between `against` (left) and the origin (right)."""
    other_changes: list[DifferingNode] = field(default_factory=list)
    """What else changed between the runs, and does not merely follow from a changed input."""
    other_failures: list[Step] = field(default_factory=list)
    """Earlier failures that were retried with success, or that no edge links to `node`."""
    truncated: bool = False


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
