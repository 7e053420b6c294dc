"""Which events speak for a node's current input and output."""

from collections.abc import Sequence
from typing import NamedTuple

from blobstore import Digest
from blobstore.blob import index_key
from blobstore.sql import Session
from ledger.log import Log, Logged
from ledger.log.events import Call, CallStarted, Event, NodeUpdated, TaskStarted
from ledger.log.ids import NodeId, TaskId
from ledger.log.index import NodeRow


class Subject(NamedTuple):
    seq: int
    task: TaskId
    node: NodeId
    row: int
    """The node's key in the index."""
    values: dict[str, Digest]
    """By role."""


def _node_of(event: Event) -> NodeId | None:
    body = event.body
    if isinstance(body, Call) or (isinstance(body, NodeUpdated) and "output" in event.blobs):
        return body.id
    return body.root if isinstance(body, TaskStarted) else None


def _is_current(event: Event, row: NodeRow) -> bool:
    if type(event.body) is CallStarted:
        return row.number is None
    output = event.fingerprint("output")
    return row.output_key == (index_key(output) if output else None)


def subjects_of(log: Log, session: Session, events: Sequence[Logged]) -> list[Subject]:
    """Inside `Log.read`, keep the events that no later one has superseded."""
    about = [(logged, node) for logged in events if (node := _node_of(logged.event))]
    recent = log.state.index.nodes
    stored = session.execute_in("SELECT * FROM nodes WHERE id IN (?)", {n for _, n in about if n not in recent})
    rows = {row.id: row for row in (NodeRow.stored(columns) for columns in stored)}
    current = [
        (logged, row) for logged, n in about if (row := recent.get(n) or rows.get(n)) and _is_current(logged.event, row)
    ]
    updated = sorted({row.seq for logged, row in current if type(logged.event.body) is NodeUpdated})
    first_events = {_node_of(event): event for _, event in log.events_at(session, updated)}
    subjects = []
    for (seq, event), row in current:
        blobs = {**first_events[row.id].blobs, **event.blobs} if row.id in first_events else event.blobs
        values: dict[str, Digest] = {role: blobs[role] for role in ("input", "output") if role in blobs}
        subjects.append(Subject(seq, event.task, row.id, row.seq, values))
    return subjects
