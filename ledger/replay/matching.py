"""Deciding, call by call, whether the record stands in for it, and in what order recorded calls return."""

import difflib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn, cast

from msgspec import json

from ledger.bridge import run_blocking
from ledger.errors import ReplayError
from ledger.recording.arguments import CHANGED, classes_among
from ledger.recording.call import Call, Pause, Replayed
from ledger.recording.steps import Steps, Wait
from ledger.replay.records import TIMEOUT, RecordedCall, RecordedCalls
from ledger.tasks.task import Task
from ledger.tasks.tree import Node
from ledger.values import ClassRegistry, StoredObject
from ledger.values.classes import REBUILDERS, flatten
from ledger.values.display import printable

OnPending = Literal["raise", "retry"]
OnMismatch = Literal["raise", "fork"]

logger = logging.getLogger("ledger")
_TURN_TIMEOUT = 0.25
_SHOWN_LINES, _SHOWN_WIDTH = 40, 200
_OWN_CLASSES = ClassRegistry(Pause)


@dataclass(frozen=True)
class Divergence:
    """Where a run left its record. Texts are masked."""

    after: str
    """The last node that was replayed."""
    called: str | None
    """The call that the program made, or None if it ended."""
    expected: str | None
    """The call that is on record there, or None if the record has ended."""
    node_id: str | None
    difference: str = ""

    def __str__(self) -> str:
        did = f"called {self.called}" if self.called else "ended"
        had = f"{self.expected} ({self.node_id or 'unfinished'})" if self.expected else "no such call"
        return f"after {self.after} the run {did}, and the record has {had}\n{self.difference}".rstrip()


@dataclass(frozen=True)
class ReplayOptions:
    strict: bool = False
    on_pending: OnPending = "raise"
    on_mismatch: OnMismatch = "raise"


class Replay:
    """Safe to use from several threads. Nothing here writes to the ledger."""

    def __init__(
        self,
        task: Task,
        records: RecordedCalls,
        options: ReplayOptions,
        is_concurrent: Callable[[Call], bool],
        deliver: Callable[[Call, RecordedCall], Steps],
    ) -> None:
        self._task, self._options, self._is_concurrent, self._deliver = task, options, is_concurrent, deliver
        self._lock = threading.RLock()
        self._later: list[bytes] = []
        self.count = 0
        self.is_live = self.has_forked = False
        self.divergences: list[Divergence] = []
        self.passed_over: list[RecordedCall] = []
        self.refusal: ReplayError | None = None
        self._follow(records)

    def _follow(self, records: RecordedCalls) -> None:
        required = [record for record in records.by_slot.values() if record.required]
        self.records, self._frontier, self.outstanding = records, 0, len(required)
        self._in_order = sorted((r for r in required if r.node and not r.retried), key=_finish_of)
        for position, record in enumerate(self._in_order):
            record.position = position
        self._caught_up: Future[None] = Future()
        self.reached = self._start_node()
        """The furthest node that has been replayed."""

    @property
    def end(self) -> Node:
        """The last node that is expected to be replayed."""
        return (self._in_order[-1].node if self._in_order else None) or self.reached

    def look_back(self, digest: bytes) -> bool:
        """A program whose first call is an earlier session's replays every session from that one on."""
        records = self.records
        session = records.session_with(digest)
        if session is None or session == records.session:
            return False
        earlier = RecordedCalls(records.tree, records.target, session)
        if any(record.node is None for record in earlier.by_slot.values()):
            return False  # It was left in mid-call, and entering that call would not lead to the later sessions.
        self._later = records.sessions[records.sessions.index(session) + 1 :]
        self._follow(earlier)
        return True

    def move_on(self, call: Call) -> Steps:
        """Go to the next session, if there is one and the program has made every call of this one."""
        if self._later:
            records = self.records
            yield from self.let_others_catch_up(call)
            with self._lock:
                if self.records is records and self._later and not self.outstanding:
                    self._next_session()

    def _next_session(self) -> None:
        self._follow(RecordedCalls(self.records.tree, self.records.target, self._later.pop(0)))

    def _start_node(self) -> Node:
        session, path = self.records.session, self.records.path
        first = next((node for node in path if node.call.key and node.call.key.startswith(session)), None)
        return first.parent if first and first.parent else path[-1]

    def decide(self, call: Call, slot: bytes, *, is_exact: bool) -> Steps:
        """Set `call.replayed`, or leave the call to run, or raise `ReplayError`."""
        with self._lock:
            record = self.records.by_slot.get(slot)
            if record is not None:
                record.claimed = True
        if record is None:
            call.is_new = True
            if not call.definition.observed:
                yield from self._unrecorded(call, is_exact=is_exact)
            call.silent = self._options.strict
            call.continues = call.definition.observed and self.outstanding > 0 and not self.is_live
        elif record.node is None or (record.retried and not self._options.strict):
            yield from self._run_again(call, record)
        elif call.definition.observed or (call.definition.idempotent and not self._has_result(record)):
            call.node, call.silent = record.call.id, True
            self._settle(record)
        elif record.status == "cancelled" and call.is_async and call.chunks is None:
            self._settle(record, inside_too=True)
            yield from record.await_cancellation()
            yield from self._run_again(call, record)
        elif not is_exact:
            self._cannot_match(call, record)
        else:
            yield lambda: self._load(call, record)

    def await_turn(self, call: Call, record: RecordedCall) -> Steps:
        """Calls that overlapped return in the order in which they first did, so the program sees the same order."""
        while (earlier := self._blocker(record)) and self._is_concurrent(call):
            before = self.outstanding
            with self._lock:
                returned = earlier.returned
                if earlier.done:
                    continue
            yield Wait(returned, TIMEOUT if earlier.claimed else _TURN_TIMEOUT)
            if self.outstanding == before:
                return

    def returned(self, record: RecordedCall) -> None:
        assert record.node is not None
        with self._lock:
            self.count += 1
            if record.node.depth > self.reached.depth and record.call.moves_head:
                self.reached = record.node
            self._settle(record, inside_too=True)

    def check_nothing_is_left(self) -> None:
        if self._later and not self.outstanding:
            self._next_session()
        left = [record for record in self._in_order if not record.claimed and not record.done]
        if left and not self.has_forked and not self.divergences:
            self.divergences.append(Divergence(self.reached.label, None, left[0].call.name, left[0].label))
            if self._options.strict:
                raise ReplayError(str(self.divergences[-1]))

    def _blocker(self, record: RecordedCall) -> RecordedCall | None:
        for position in range(record.position - 1, self._frontier - 1, -1):
            earlier = self._in_order[position]
            if _finish_of(earlier) < record.began:
                break
            if not earlier.done and not self._is_inside(earlier, record):
                return earlier
        return None

    def _is_inside(self, record: RecordedCall | None, outer: RecordedCall) -> bool:
        while record is not None and record is not outer:
            record = self.records.by_slot.get(record.key.caller)
        return record is outer

    def _settle(self, record: RecordedCall, *, inside_too: bool = False) -> None:
        with self._lock:
            waiting = [record]
            while waiting:
                each = waiting.pop()
                if inside_too:
                    waiting += self.records.inside.get(each.slot, ())
                if not each.done:
                    each.done = True
                    self.outstanding -= each.required
                    if "returned" in vars(each):
                        each.returned.set_result(None)
            while self._frontier < len(self._in_order) and self._in_order[self._frontier].done:
                self._frontier += 1
            if not self.outstanding and not self._caught_up.done():
                self._caught_up.set_result(None)

    def let_others_catch_up(self, call: Call) -> Steps:
        """One branch of a parallel program may come to the end of its record long before the others."""
        before = -1
        while self.outstanding not in (0, before) and self._is_concurrent(call):
            before = self.outstanding
            yield Wait(self._caught_up, TIMEOUT)

    def _run_again(self, call: Call, record: RecordedCall) -> Steps:
        is_entered = call.definition.observed or self.records.has_begun_others(record)
        if not is_entered:
            if self._options.strict:
                self._refuse(f"{call.name} never finished when it was recorded, and a strict replay runs nothing")
            is_unknown = record.status in ("running", "cancelled")
            if is_unknown and not call.definition.may_repeat and self._options.on_pending != "retry":
                self._settle(record)
                self._refuse(
                    f"{call.name} started and never finished, so its outcome is unknown. Check whether it took "
                    'effect. To run it again, pass on_pending="retry" or mark the skill idempotent=True'
                )
        if record.is_pending:
            call.node, call.announced = record.call.id, True
        call.continues, call.silent = is_entered, self._options.strict
        self._settle(record)
        if not is_entered and not self.is_live:
            yield from self.let_others_catch_up(call)
            self.is_live = True

    def _expected(self, call: Call) -> list[RecordedCall]:
        """The recorded calls that this one's caller has yet to make."""
        assert call.caller is not None
        records = self.records.inside.get(call.caller.slot, ()) if self.outstanding else ()
        return [record for record in records if record.required and not record.claimed and not record.done]

    def _may_be_dropped(self, record: RecordedCall) -> bool:
        """A call that may run again may also give way to another."""
        is_unfinished = (record.node is None or record.retried) and not self.records.has_begun_others(record)
        return is_unfinished and (self._options.on_pending == "retry" or record.call.kind == "model")

    def _unrecorded(self, call: Call, *, is_exact: bool) -> Steps:
        strict = self._options.strict
        if not strict and (not self.is_live or self._expected(call)):
            yield from self.let_others_catch_up(call)
        expected = self._expected(call)
        rivals = [record for record in expected if not self._may_be_dropped(record)]
        if rivals or strict:
            rival = min(rivals, key=lambda r: (r.call.name != call.name, r.began), default=None)
            if rival and not is_exact and rival.call.name == call.name and self._options.on_mismatch != "fork":
                self._cannot_match(call, rival)  # It may be the same call, so forking is no remedy.
            yield lambda: self._diverge(call, rival)
        else:
            self.passed_over += expected
            for record in expected:
                self._settle(record)
        self.is_live = True

    def _diverge(self, call: Call, rival: RecordedCall | None) -> None:
        with self._lock:
            if self.has_forked:
                return
            name = self._task.storage.as_stored(call.name)
            if rival is None:
                divergence = Divergence(self.reached.label, name, None, None)
            else:
                node_id = rival.node.label if rival.node else None
                divergence = Divergence(self.reached.label, name, rival.call.name, node_id, self._compare(call, rival))
            self.divergences.append(divergence)
            if self._options.strict:
                self._refuse(str(divergence))
            if self._options.on_mismatch != "fork":
                self._refuse(f'{divergence}\nTo go on from here as a new branch, pass on_mismatch="fork"')
            logger.warning("the run forks here: %s", divergence)
            self._fork()

    def _fork(self) -> None:
        self.has_forked, self._later = True, []
        for slot, record in list(self.records.by_slot.items()):
            if not record.claimed and not record.done:
                self._settle(record)
                self.passed_over.append(record)
                if record.node and record.node.depth > self.reached.depth:
                    del self.records.by_slot[slot]

    def _compare(self, call: Call, rival: RecordedCall) -> str:
        if call.input is None or "input" not in rival.blobs or call.definition.fingerprints_only:
            return ""
        stored = run_blocking(self._task.storage.blobs.get(rival.blobs["input"]))
        then, now = _lines(stored, rival.call.version), _lines(call.input[0].blob.data, call.definition.version)
        lines = list(difflib.unified_diff(then, now, "recorded", "now", lineterm="", n=2))
        shown = [printable(line[:_SHOWN_WIDTH]) for line in lines[:_SHOWN_LINES]]
        return "\n".join(shown) or "They differ in their key, in an excluded argument, or in how often they were made."

    def _refuse(self, reason: str) -> NoReturn:
        error = ReplayError(reason)
        self.refusal = self.refusal or error
        raise error

    def _cannot_match(self, call: Call, record: RecordedCall) -> NoReturn:
        self._refuse(
            f"{call.name} takes an argument with no exact form, so it cannot be matched with {record.label}. "
            "Give the skill key=, a function of its arguments that returns what tells its calls apart, "
            "or name the argument in exclude=; then record it again"
        )

    def _cannot_replay(self, call: Call, record: RecordedCall, reason: str) -> NoReturn:
        self._refuse(f"{call.name} ({record.label}) cannot be replayed: {reason}")

    def _has_result(self, record: RecordedCall) -> bool:
        assert record.node is not None
        answered = record.node.call.status != "completed"
        return record.status != "completed" or ("output" in record.blobs and (record.call.replayable or answered))

    def _load(self, call: Call, record: RecordedCall) -> None:
        if not self._has_result(record):
            why = "keeps only fingerprints" if "output" not in record.blobs else "returned a value with no exact form"
            self._cannot_replay(call, record, f"it {why}. If it is safe to run again, mark the skill idempotent=True")
        digests = [record.blobs.get(role) for role in ("output", "error", "context")]
        values = run_blocking(self._task.values(digests, exact=True))
        classes = ClassRegistry(
            *classes_among(call.arguments) if call.definition.function else (), parent=call.definition.classes
        )
        context = values.get(digests[2], {}, classes=classes)
        try:
            output = values.get(digests[0], classes=classes, strict=True)
            if CHANGED in context:
                values.get(digests[2], classes=classes, strict=True)
        except ReplayError as error:
            self._cannot_replay(call, record, str(error))
        failure = None if record.status == "completed" else values.get(digests[1], classes=classes)
        raised = None
        if isinstance(failure, dict) and not (record.status == "cancelled" and call.chunks is not None):
            revive = call.definition.revive
            raised = revive(failure, output) if revive else failure.get("exception")
            if not isinstance(raised, BaseException):
                raised = values.get(digests[1], classes=_OWN_CLASSES).get("exception")
            if not isinstance(raised, BaseException):
                self._cannot_replay(
                    call, record, f"it raised {failure.get('type')}; pass that class to ledger.register()"
                )
            if not revive:
                raised = _with_message(raised, failure.get("message"))
        if call.chunks is not None and output is None:
            output = []
        call.node = record.call.id
        deliver = partial(self._deliver, call, record)
        call.replayed = Replayed(record.status, output, raised, context, deliver, record.await_cancellation)


def _with_message(error: BaseException, message: object) -> BaseException:
    """Agents show an error to their model, so its text must not change, even if a part such as a socket is lost."""
    with suppress(Exception):
        if not isinstance(message, str) or str(error) == message:
            return error
    kind = type(error)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__str__": lambda _: message}
    with suppress(TypeError):  # The class cannot be derived from.
        error = REBUILDERS["exception"](type(kind.__name__, (kind,), names), cast(StoredObject, flatten(error)))
    return error


def _finish_of(record: RecordedCall) -> int:
    assert record.node is not None
    return record.node.added.seq


def _lines(stored: bytes, version: str | None) -> list[str]:
    """Long texts are cut at their newlines and then to the width, so that a difference far into one shows."""
    plain: Any = json.decode(stored)
    text = json.format(json.encode(plain, order="sorted")).decode().replace("\\n", "\\n\n")
    width = _SHOWN_WIDTH - 1
    lines = [line[start : start + width] for line in text.split("\n") for start in range(0, len(line), width)]
    return [f"version {version}", *lines] if version else lines
