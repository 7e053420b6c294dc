"""Turning values into events. Every write to a task goes through a `Change`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import UNSET, Struct

from blobstore import Blob, CollectedError, Digest
from blobstore.sharing import MIN_SPLICED
from blobstore.sql import Session
from ledger.bridge import run_blocking
from ledger.errors import InvalidInputError, LimitError
from ledger.log import Draft
from ledger.log.events import (
    KINDS,
    STATUSES,
    Attached,
    Body,
    CallStarted,
    Event,
    HeadMoved,
    Kind,
    NodeAdded,
    NodeUpdated,
    Noted,
    Status,
    TaskStarted,
    new_event,
)
from ledger.log.ids import NodeId, TaskId, new_node_id
from ledger.tasks.metrics import tokens_of
from ledger.tasks.task import Task
from ledger.values import Encoded, Originals, encode, seal

MAX_NAME = 512
_MAX_STORED_NAME = 2600  # PostgreSQL cannot index much more.
_LATEST_TIME = 253_402_300_799_999_999  # The end of the year 9999.
C = TypeVar("C", CallStarted, NodeAdded)


class NodeSpec(Struct, kw_only=True, gc=False):
    """A node to record. Texts are unmasked, times are microseconds, and a value may already be `Encoded`."""

    name: str
    action: Any = UNSET
    result: Any = UNSET
    kind: Kind = "step"
    status: Status = "completed"
    id: NodeId | None = None
    parent: NodeId | None = None
    """By default, the handle's head at the moment of the commit."""
    error: Any = None
    metrics: Mapping[str, Any] | None = None
    context: Any = None
    baggage: Mapping[str, Any] | None = None
    state: Any = None
    snapshot: Digest | None = None
    agent: str | None = None
    version: str | None = None
    started: int | None = None
    ended: int | None = None
    caller: NodeId | None = None
    """Need not be stored yet, or ever."""
    uses: Sequence[NodeId] = ()
    merged: NodeId | None = None
    trace_id: bytes | None = None
    span_id: bytes | None = None
    announced: bool = False
    """Must be true if `start_call` recorded this id, unless the commit is made with `once`."""
    key: bytes | None = None
    occurrence: int = 0
    in_flight: Sequence[NodeId] = ()
    moves_head: bool = True


class Change:
    """Events for one task that will be committed together. Building one captures the values, and does no I/O."""

    __slots__ = ("_first_masked", "blobs", "events", "generation", "originals", "task")

    def __init__(self, task: Task) -> None:
        task.storage.require_secret()
        self.task = task
        self.events: list[Event] = []
        self.blobs: list[Blob] = []
        self.originals: Originals = {}
        """Add to it whatever is masked by other means, before adding the event that refers to it."""
        self.generation: int | None = None
        """Set it to the store's generation before relying on any stored blob that is not in `blobs`."""
        self._first_masked: int | None = None

    def encode(self, value: object) -> Encoded:
        encoded = (
            value if type(value) is Encoded else encode(value, self.task.storage.masker, self.originals, self.task.id)
        )
        self.blobs.append(encoded.blob)
        return encoded

    def label(self, text: str, what: str = "a name") -> str:
        if not isinstance(text, str) or not text:
            raise InvalidInputError(f"{what} must be text that is not empty, not {text!r}")
        if len(text) > MAX_NAME:
            raise LimitError(f"{what} has {len(text)} characters and the limit is {MAX_NAME}")
        stored = self.task.storage.masker.label(str.__str__(text), self.originals)
        if len(stored) > MAX_NAME and len(stored.encode()) > _MAX_STORED_NAME:
            raise LimitError(f"{what} takes more than {_MAX_STORED_NAME} bytes once it is masked")
        return stored

    def start_task(
        self,
        name: str,
        *,
        task_input: Any = None,
        agent: str | None = None,
        context: Any = None,
        baggage: Mapping[str, Any] | None = None,
        started: int | None = None,
        replaces: TaskId | None = None,
    ) -> None:
        """Create the task of a handle made by `Task.new`. This does not check that the name is free."""
        task = self.task
        task.name, task.agent = self.label(name, "a task id"), self.label(agent, "an agent") if agent else None
        body = TaskStarted(
            task.name, task.storage.alias(name), task.head, None, task.agent, replaces, (), _time(started)
        )
        blobs = {
            role: self._digest(_as_dict(value)) for role, value in (("context", context), ("baggage", baggage)) if value
        }
        if task_input is not None:
            body.input_fingerprint, _ = self._place(blobs, "input", task_input)
        if baggage:
            body.terms = task.storage.baggage_terms(_as_dict(baggage))
        self.add(body, blobs)

    def add_node(self, spec: NodeSpec) -> NodeAdded:
        """Return the event's body, whose `number` is set once it is committed."""
        return self._add_call(NodeAdded, spec, spec.status)

    def start_call(self, spec: NodeSpec) -> CallStarted:
        return self._add_call(CallStarted, spec, "running")

    def update(
        self,
        node: NodeId,
        *,
        status: Status | None = None,
        result: Any = UNSET,
        ended: int | None = None,
        snapshot: Digest | None = None,
        **roles: Any,
    ) -> None:
        """Replace parts of a node. `roles` are error, metrics, context and state; None leaves one as it is."""
        if status is not None and status not in STATUSES:
            raise InvalidInputError(f"a status is one of {', '.join(STATUSES)}, not {status!r}")
        body = NodeUpdated(node, status, ended=_time(ended))
        blobs = {role: self._digest(value) for role, value in roles.items() if value is not None}
        if result is not UNSET:
            body.output_fingerprint, _ = self._place(blobs, "output", result)
        if "metrics" in blobs:
            body.tokens = tokens_of(roles["metrics"])
        self.add(body, blobs | {"snapshot": snapshot} if snapshot else blobs)

    def attach(self, node: NodeId, name: str, value: Any = UNSET) -> None:
        """Keep a value on a node under `name`, which is stored as given. With no value, remove it."""
        self.add(Attached(node, name), {} if value is UNSET else {"value": self._digest(value)})

    def move_head(self, node: NodeId) -> None:
        self.add(HeadMoved(node), {})

    def note(self, topic: str, facts: dict[str, Any], value: Any = UNSET) -> None:
        """Record a fact about the task. `facts` are not masked, so users' text belongs in `value`."""
        self.add(Noted(topic, facts), {} if value is UNSET else {"value": self._digest(value)})

    def add(self, body: Body, blobs: dict[str, Digest]) -> None:
        if self.originals and self._first_masked is None:
            self._first_masked = len(self.events)
        self.events.append(new_event(self.task.id, body, blobs))

    async def commit(self, *, once: bool = False) -> Draft:
        return await commit(self, once=once)

    def _digest(self, value: object) -> Digest:
        return self.encode(value).blob.digest

    def _place(self, blobs: dict[str, Digest], role: str, value: object) -> tuple[Digest | None, bool]:
        """Give the value a role. Return its fingerprint, unless that is its digest, and whether it is exact."""
        encoded = self.encode(value)
        digest = blobs[role] = encoded.blob.digest
        return None if encoded.fingerprint == digest else encoded.fingerprint, encoded.exact

    def _add_call(self, body: type[C], spec: NodeSpec, status: Status) -> C:
        if spec.kind not in KINDS or spec.status not in STATUSES:
            raise InvalidInputError(
                f"kind {spec.kind!r} must be one of {', '.join(KINDS)}, "
                f"and status {spec.status!r} one of {', '.join(STATUSES)}"
            )
        call = body(
            spec.id or new_node_id(spec.started),
            self.label(spec.name),
            spec.kind,
            status,
            parent=spec.parent,
            agent=self.label(spec.agent, "an agent") if spec.agent else self.task.agent,
            caller=spec.caller,
            announced=spec.announced,
            key=spec.key,
            occurrence=spec.occurrence,
            trace_id=spec.trace_id,
            span_id=spec.span_id,
            merged=spec.merged,
            moves_head=spec.moves_head,
        )
        blobs: dict[str, Digest] = {}
        if spec.action is not UNSET:
            call.input_fingerprint, _ = self._place(blobs, "input", _as_dict(spec.action))
        if spec.result is not UNSET:
            call.output_fingerprint, call.replayable = self._place(blobs, "output", spec.result)
        if spec.error is not None:
            blobs["error"] = self._digest(spec.error)
        if spec.metrics is not None:
            blobs["metrics"], call.tokens = self._digest(_as_dict(spec.metrics)), tokens_of(spec.metrics)
        if spec.context is not None:
            blobs["context"] = self._digest(_as_dict(spec.context))
        if spec.baggage is not None:
            blobs["baggage"] = self._digest(_as_dict(spec.baggage))
            if spec.baggage and not spec.announced:
                call.terms = self.task.storage.baggage_terms(_as_dict(spec.baggage))
        if spec.state is not None:
            blobs["state"] = self._digest(spec.state)
        if spec.snapshot:
            blobs["snapshot"] = spec.snapshot
        if spec.version:
            call.version = self.label(spec.version, "a version")
        if spec.started or spec.ended:
            call.started, call.ended = _time(spec.started or spec.ended), _time(spec.ended)
        if spec.uses or spec.in_flight:
            call.uses, call.in_flight = tuple(spec.uses), tuple(spec.in_flight)
        self.add(call, blobs)
        return call

    def _seal(self) -> None:
        task, secret = self.task, self.task.storage.require_secret()
        for event in self.events:
            event.blobs.pop("sealed", None)  # From an earlier attempt at this commit.
        if new := {token: original for token, original in self.originals.items() if token not in task.sealed_tokens}:
            blob = Blob.of(seal(new, secret.sealing_key, task.id))
            self.blobs.append(blob)
            # On each event that may need it: any one of them could turn out to be a repeat, and be passed over.
            for event in self.events[self._first_masked or 0 :]:
                event.blobs["sealed"] = blob.digest


def _as_dict(value: Any) -> Any:
    """The ledger reads some parts itself, so a `ChainMap` or a dict subclass there must come back as a mapping."""
    return value if type(value) is dict or not isinstance(value, Mapping) else dict(value)


def _time(microseconds: int | None) -> int | None:
    if microseconds is not None and not (isinstance(microseconds, int) and 0 <= microseconds <= _LATEST_TIME):
        raise InvalidInputError(f"{microseconds!r} is not a time between 1970 and 9999, in whole microseconds")
    return microseconds


Decision = Callable[[Session], bool]


def _draft(changes: Sequence[Change], once: bool, decide: Decision | None) -> Draft:
    events: list[Event] = []
    blobs: list[Blob] = []
    generation, heads = None, {}
    for change in changes:
        task = change.task
        task.has_written, heads[task.id] = True, task.position
        if change.originals:
            change._seal()
        events += change.events
        blobs += change.blobs
        if change.generation is not None and (generation is None or change.generation < generation):
            generation = change.generation
    return Draft(events, blobs, generation, once, decide, heads)


def _is_small(draft: Draft) -> bool:
    size = 0
    for blob in draft.blobs:
        size += len(blob.data)
    return size < 2 * MIN_SPLICED


def _unprimed(changes: Sequence[Change]) -> list[Task]:
    return [change.task for change in changes if not change.task.primed]


async def commit(*changes: Change, once: bool = False, decide: Decision | None = None) -> Draft:
    """Append the changes, all or none, and return when they are durable. See `Draft` for the options.

    If the caller is cancelled while it waits, the commit still happens.
    """
    draft = _draft(changes, once, decide)
    if _is_small(draft):
        await changes[0].task.storage.log.writer.append(draft)
    else:
        draft = await _commit_sizeable(changes, draft)
    return _committed(changes, draft)


def _committed(changes: Sequence[Change], draft: Draft) -> Draft:
    if draft.added == len(draft.events):  # Otherwise the events that carried the sealed blob may be the ones left out.
        for change in changes:
            if change.originals and change.events:
                change.task.sealed_tokens.update(change.originals)
    return draft


async def _commit_sizeable(changes: Sequence[Change], draft: Draft) -> Draft:
    blobs, writer = changes[0].task.storage.blobs, changes[0].task.storage.log.writer
    for task in _unprimed(changes):
        await task.prime()
    if blobs.fits_inline(draft.blobs):
        await writer.append(draft)
        return draft
    while True:
        # Blobs first: a crash here strands bytes, never a reference.
        generation = await blobs.current_generation() if draft.generation is None else draft.generation
        await blobs.put_many(draft.blobs)
        referring = Draft(draft.events, (), generation, draft.once, draft.decide, draft.heads)
        try:
            await writer.append(referring)
            return referring
        except CollectedError:
            if draft.generation is not None:  # What the caller relied on is not ours to write again.
                raise


def commit_blocking(
    *changes: Change, once: bool = False, decide: Decision | None = None, inline: bool = False
) -> Draft:
    """Like `commit`. It runs on the calling thread, with no loop, unless large blobs need one.

    With `inline`, those go into the database too, as they must when the interpreter is exiting.
    """
    storage = changes[0].task.storage
    draft = _draft(changes, once, decide)
    if not inline and not _is_small(draft) and (_unprimed(changes) or not storage.blobs.fits_inline(draft.blobs)):
        draft = run_blocking(_commit_sizeable(changes, draft))
    else:
        storage.log.writer.append_blocking(draft)
    return _committed(changes, draft)
