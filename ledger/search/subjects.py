"""Which events hold a node's current input, output and error."""

from collections.abc import Sequence
from typing import NamedTuple

from blobstore import Digest
from blobstore.blob import index_key
from blobstore.sql import Session
from ledger.log.events import CallEvent, CallStarted, Event, Logged, NodeUpdated, TaskStarted
from ledger.log.ids import NodeId, TaskId
from ledger.log.log import Log
from ledger.log.rows import NodeRow


class Subject(NamedTuple):
    """A node's current input, output and error, and the event that recorded them."""

    seq: int
    task: TaskId
    node: NodeId
    row: int
    """The node's key in the index."""
    values: dict[str, Digest]
    """By role."""


def _node_of(event: Event) -> NodeId | None:
    body = event.body
    if isinstance(body, CallEvent) or (isinstance(body, NodeUpdated) and {"output", "error"} & event.blobs.keys()):
        return body.id
    return body.root if isinstance(body, TaskStarted) else None


def _is_current(event: Event, row: NodeRow) -> bool:
    if type(event.body) is CallStarted:
        return row.number is None
    if type(event.body) is NodeUpdated and "output" not in event.blobs:
        return row.status != "completed"
    output = event.fingerprint("output")
    return row.output_key == (index_key(output) if output else None)


def values_of(log: Log, session: Session, events: Sequence[Logged]) -> dict[int, dict[str, Digest]]:
    """Inside `Log.read`, return by log index the input, output and error that each event left its node with."""
    updated = {event.body.id for _, event in events if type(event.body) is NodeUpdated and _node_of(event)}
    first = sorted(row.seq for row in log.state.index.nodes_among(session, updated).values())
    first_blobs = {_node_of(event): event.blobs for _, event in log.events_at(session, first)}
    values: dict[int, dict[str, Digest]] = {}
    for seq, event in events:
        if node := _node_of(event):
            blobs = first_blobs.get(node, {}) | event.blobs if type(event.body) is NodeUpdated else event.blobs
            values[seq] = {role: blobs[role] for role in ("input", "output", "error") if role in blobs}
    return values


def last_error_updates(log: Log, task: TaskId, session: Session) -> dict[NodeId, int]:
    """Inside `Log.query`, return the log index of the last update that gave each node of a task an error."""
    row = log.state.index.task(session, task)
    sql = "SELECT seq FROM task_events e WHERE task = ? AND NOT EXISTS (SELECT 1 FROM nodes n WHERE n.seq = e.seq)"
    later = log.events_at(session, sorted(seq for (seq,) in session.execute(sql, [row.id]))) if row else []
    return {event.body.id: seq for seq, event in later if type(event.body) is NodeUpdated and "error" in event.blobs}


def subjects_of(log: Log, session: Session, events: Sequence[Logged]) -> list[Subject]:
    """Inside `Log.read`, keep the events that no later one has superseded."""
    about = [(logged, node) for logged in events if (node := _node_of(logged.event))]
    rows = log.state.index.nodes_among(session, {node for _, node in about})
    current = [(logged, row) for logged, node in about if (row := rows.get(node)) and _is_current(logged.event, row)]
    values = values_of(log, session, [logged for logged, _ in current])
    for (seq, event), row in current:
        # Completing a node removes its error. An event that only gave an error may hold an earlier output.
        if row.status == "completed" and getattr(event.body, "status", None) != "completed":
            values[seq].pop("error", None)
        if "output" not in event.blobs and row.output_key != index_key(values[seq].get("output", bytes(8))):
            values[seq].pop("output", None)
    return [Subject(seq, event.task, row.id, row.seq, values[seq]) for (seq, event), row in current]
