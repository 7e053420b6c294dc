"""The one model that every reader produces: tasks and nodes that are not stored yet."""

from itertools import count
from typing import Any, NewType

from msgspec import Struct, field

from ledger.log.events import Kind, Status
from ledger.values import Encoded, Masker, Originals, encode

Key = NewType("Key", int)
"""Identifies a node within its task. The same record always gives the same key."""

KEY_BITS = 128
"""The bits of a key above these hold the node's time, if it has one, so that its UUID can be time-ordered."""

Json = dict[str, Any]


class TaskDraft(Struct, kw_only=True, eq=False):
    """A run found in a file. Its identity finds it again under any file name."""

    name: str
    identity: str
    agent: str | None = None
    metadata: Json = {}
    anonymous: bool = False
    """The format gives no id, so `identity` is only how the run opens, and other runs may share it."""
    joins: bool = False
    """The nodes belong in the task of this name, whoever made it."""
    serial: int = field(default_factory=count().__next__)


class Captured(Struct, gc=False):
    """A node's larger values, masked and encoded."""

    action: Encoded
    result: Encoded | None
    context: Encoded | None
    originals: Originals


class NodeDraft(Struct, eq=False):
    """One action. Times are microseconds since the epoch."""

    task: TaskDraft
    key: Key
    name: str
    kind: Kind
    parent: Key | None = None
    """None is the root, unless `follows_head` is set."""
    follows_head: bool = False
    in_subagent: bool = False
    """The node is a sub-agent's work, so the task's head does not move to it."""
    caller: Key | None = None
    status: Status = "completed"
    agent: str | None = None
    start: int | None = None
    end: int | None = None
    arguments: Any = None
    result: Any = None
    error: str | None = None
    metrics: Json = {}
    context: Json = {}
    baggage: Json = {}
    trace_id: str | None = None
    span_id: str | None = None
    captured: Captured | None = None
    """If set, it stands for `arguments`, `result` and `context`."""
    sent: bool = False
    revised: bool = False
    """It has changed since it was first sent."""


def capture(node: NodeDraft, masker: Masker) -> Captured:
    originals: Originals = {}
    return node.captured or Captured(
        encode({"type": node.name, "arguments": node.arguments or {}}, masker, originals),
        None if node.result is None else encode(node.result, masker, originals),
        encode(node.context, masker, originals) if node.context else None,
        originals,
    )


class Outbox:
    """Nodes that wait to be stored. Readers complete them in place, so most are written once."""

    def __init__(self) -> None:
        self.nodes: list[NodeDraft] = []
        self.unread_time: Any = None
        """The first timestamp that was in no known form."""

    def revise(self, node: NodeDraft) -> None:
        """Note a change to a node. If the node was already taken to be stored, it is queued again."""
        if node.sent:
            node.sent, node.revised = False, True
            self.nodes.append(node)

    def take(self) -> list[NodeDraft]:
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            node.sent = True
        return nodes
