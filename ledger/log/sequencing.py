"""Checking a draft's events and giving them their positions and numbers, under the write lock."""

import asyncio
from collections.abc import Callable, Sequence

from msgspec import Struct

from blobstore import Blob
from blobstore.sql import Session
from ledger.errors import InvalidNodeStateError, LimitError, NodeNotFoundError, TraceNotInitializedError
from ledger.log.events import (
    MAX_EVENT_SIZE,
    Attached,
    Body,
    CallEvent,
    Event,
    HeadMoved,
    NodeAdded,
    NodeUpdated,
    TaskStarted,
    encode_event,
)
from ledger.log.ids import NodeId, TaskId, format_id, is_stream
from ledger.log.index import LogIndex, NodeRow


class Head(Struct, eq=False, gc=False):
    """Where one writer is in a task. It moves under the write lock, so a draft that fails takes no other with it."""

    durable: NodeId
    admitted: NodeId
    """Ahead of `durable` only while a commit is being made."""


class Draft(Struct, eq=False, gc=False):
    """Events and their blobs, which are committed together or not at all."""

    events: list[Event]
    blobs: Sequence[Blob] = ()
    generation: int | None = None
    """Set it if the events refer to blobs that are not in `blobs`: see `BlobStore.check_generation`."""
    once: bool = False
    """Pass over tasks, calls and nodes that exist. Needed whenever ids are not freshly random."""
    decide: Callable[[Session], bool] | None = None
    """Runs under the lock, before anything else, and must not write. It may edit `events`, raise, or say False."""
    heads: dict[TaskId, Head] = {}
    """A call with no parent goes under its task's head, or with none here under the task's current node."""
    after: Callable[[Session], None] | None = None
    """Runs in the same transaction once the events are stored. If it raises, the whole commit fails."""
    added: int = 0
    """On return, how many events were appended."""
    error: BaseException | None = None
    done: bool = False
    waiter: "asyncio.Future[None] | None" = None
    hung: list[CallEvent] = []

    def hang(self) -> None:
        """Give a parent to each call that has none."""
        moved: dict[TaskId, NodeId] = {}
        for event in self.events:
            body = event.body
            if isinstance(body, CallEvent) and body.parent is None and event.task in self.heads:
                body.parent = moved.get(event.task) or self.heads[event.task].admitted
                self.hung.append(body)
            if node := head_after(body):
                moved[event.task] = node

    def unhang(self) -> None:
        while self.hung:
            self.hung.pop().parent = None


def head_after(body: Body) -> NodeId | None:
    if type(body) is NodeAdded:
        return body.id if body.moves_head else None
    return body.id if type(body) is HeadMoved else None


def sequence(session: Session, index: LogIndex, draft: Draft) -> list[tuple[Event, bytes]]:
    """Return the events to append, with their bytes. `index` is left alone, so a bad draft fails alone."""
    counters: dict[TaskId, tuple[int, int, int, NodeId | None]] = {}
    fresh: dict[NodeId, int | None] = {}
    sequenced = []
    if draft.once:
        known = index.nodes_among(
            session, {event.body.id for event in draft.events if isinstance(event.body, CallEvent)}
        )
    for event in draft.events:
        body, state = event.body, counters.get(event.task)
        if state is None and (event.task in index.tasks or type(body) is not TaskStarted or draft.once):
            row = index.task(session, event.task)
            if row and row.replaced:
                raise TraceNotInitializedError(f"task {row.name} was started afresh by another writer; open it again")
            state = (row.id, row.events, row.nodes, row.current) if row else None
        if type(body) is TaskStarted:
            if state is not None:
                continue
            state, fresh[body.root] = (-1, 0, 0, body.root), 0
        elif state is None:
            if not is_stream(event.task):
                raise TraceNotInitializedError(f"task {format_id(event.task)} does not exist; it may have been erased")
            state = (-1, 0, 0, None)
        task, event.position, nodes, current = state
        referred = None
        if isinstance(body, CallEvent):
            if draft.once and _is_repeat(body, task, fresh, known):
                continue
            if type(body) is NodeAdded:
                nodes = body.number = nodes + 1
                referred = body.parent = body.parent or current
            fresh[body.id] = body.number or None
        elif isinstance(body, NodeUpdated | Attached | HeadMoved):
            referred = body.id
        if referred is not None and referred != current and fresh.get(referred) is None:
            node = index.node(session, referred)
            if node is None or node.task != task or node.number is None:
                raise NodeNotFoundError(f"node {format_id(referred)} is not in this task's tree")
        current = head_after(body) or current
        entry = encode_event(event)
        if len(entry) > MAX_EVENT_SIZE:
            raise LimitError(f"an event takes {len(entry)} bytes and the limit is {MAX_EVENT_SIZE}: too many links?")
        counters[event.task] = (task, event.position + 1, nodes, current)
        sequenced.append((event, entry))
    return sequenced


def _is_repeat(call: CallEvent, task: int, fresh: dict[NodeId, int | None], known: dict[NodeId, NodeRow]) -> bool:
    """Say whether the call is already on record. If so, give it the number that it has there."""
    if call.id in fresh:
        number = fresh[call.id]
    elif row := known.get(call.id):
        if row.task != task:
            raise InvalidNodeStateError(f"node {format_id(call.id)} exists in another task")
        number = row.number
    else:
        return False
    if number is None and type(call) is NodeAdded:
        call.announced = True
        return False
    call.number = number or 0
    return True
