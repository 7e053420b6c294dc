"""Recording inside a run: each call is matched with the record, and is durable before it starts and returns."""

import asyncio
import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from ledger.bridge import run_blocking
from ledger.errors import ReplayError
from ledger.files.snapshots import OutsideEdits
from ledger.log.ids import NodeId, TaskId, now
from ledger.log.notes import PassedOver, RunEnded
from ledger.recording.arguments import CHANGED, State, Watched, exact_fingerprint
from ledger.recording.call import Call, Scope, collector
from ledger.recording.nodes import describe, encode_input, shown_arguments
from ledger.recording.settings import Settings
from ledger.recording.steps import Steps
from ledger.replay.directory import RunDirectory
from ledger.replay.journal import Journal, JournalEntry
from ledger.replay.lost_step import LostStep
from ledger.replay.matching import Replay, ReplayOptions
from ledger.replay.records import DIGEST_SIZE, MatchKey, RecordedCall, RecordedCalls, new_session, slot_of
from ledger.store.storage import Storage
from ledger.tasks.change import Change
from ledger.tasks.task import Task
from ledger.values.classes import class_name

logger = logging.getLogger("ledger")
_MOST_IN_FLIGHT = 64
_MOST_LISTED = 1000
_REMEMBERED_FAILURES = 256


def running_tasks() -> set["asyncio.Task[object]"]:
    with suppress(RuntimeError):
        return asyncio.all_tasks()
    return set()


class RunAttempt:
    """The `Sink` inside a run: one attempt at it or, as a guest, one job of it in a worker process."""

    closed = is_shared = uses_threads = False
    synchronous = in_run = matches_calls = True

    def __init__(self, settings: Settings, task: Task, name: str, journal: Journal, files: RunDirectory | None) -> None:
        self.settings, self.task, self.name, self.journal, self.files = settings, task, name, journal, files
        self.id, self.pid = task.id, os.getpid()
        self.session, self.options = new_session(), ReplayOptions()
        self.replay: Replay | None = None
        self.lost_step: LostStep | None = None
        """None in a fork, which never does the last step of an interrupted run again."""
        self.job = b""
        """Tells the calls of a guest from the same calls in another job."""
        self.moves_current = False
        """The task's current node is elsewhere, and is to follow once this run does something."""
        self.thread, self.earlier_tasks = threading.get_ident(), running_tasks()
        self._lock = threading.RLock()
        self._occurrences: Counter[bytes] = Counter()
        self._open: dict[Call, None] = {}
        self._cut_short: dict[Call, int] = {}
        self._adopted: set[Call] = set()
        self._begun = 0
        self._failures: deque[tuple[BaseException, NodeId, int]] = deque(maxlen=_REMEMBERED_FAILURES)
        self._is_writing = False
        self._other_tasks: list[asyncio.Task[object]] = []
        self._last_head: NodeId | None = None
        self._replayed_states: dict[int, State] = {}

    @property
    def is_guest(self) -> bool:
        return bool(self.job)

    @property
    def head(self) -> NodeId:
        return self._last_head or self.task.head

    def resume(self, records: RecordedCalls, options: ReplayOptions, reader: Task | None = None) -> Replay:
        self.session, self.options = records.session, options
        replay = self.replay = Replay(reader or self.task, records, options, self._is_concurrent, self._deliver)
        if files := self.files:
            self.journal.before_scanning = lambda: (
                None if replay.has_forked else files.catch_up(replay.end, records.path)
            )
        return replay

    def count(self, key: bytes) -> int:
        """Return how often this key has come up before."""
        with self._lock:
            self._occurrences[key] += 1
            return self._occurrences[key] - 1

    def prepare(self, call: Call) -> Steps:
        definition, caller = call.definition, call.caller
        assert caller is not None
        if not definition.observed:
            self._stay_stopped()
        fingerprint, is_exact = self._identity(call)
        digest = self.task.storage.keyed_hash(
            b"call %b %b %b" % (fingerprint, self.job, ascii((definition.name, definition.version)).encode())
        )
        if self.replay and caller.slot == Scope.slot and not definition.observed and not self.is_guest:
            yield from self._choose_session(self.replay, call, digest[:DIGEST_SIZE])
        call.key = MatchKey(self.session, caller.slot, definition.observed, digest[:DIGEST_SIZE]).pack()
        call.occurrence = self.count(call.key)
        slot = slot_of(call.key, call.occurrence)
        # A block may be added or removed without changing the place of the calls inside it.
        call.slot = caller.slot if definition.observed else slot
        is_matched_whole = is_exact and call.match is None and not definition.fingerprints_only
        if definition.function and call.chunks is None and is_matched_whole:
            call.watched = Watched(shown_arguments(call))
        self._begun += not definition.observed
        if self.replay is None or caller.is_new:
            call.is_new, call.arguments = True, None
            return
        try:
            yield from self.replay.decide(call, slot, is_exact=is_exact)
        finally:
            call.is_new &= not definition.observed
            call.arguments = None
        if call.replayed and call.chunks is None:
            yield from call.replayed.deliver()

    @property
    def _refusal(self) -> ReplayError | None:
        return self.replay.refusal if self.replay else None

    def _stay_stopped(self) -> None:
        """Agents catch any exception and try again. The second try has no record, and must not run for that."""
        if self._refusal and not self.options.strict:
            raise ReplayError(f"the run cannot go on, because {self._refusal}") from self._refusal

    def _deliver(self, call: Call, record: RecordedCall) -> Steps:
        replay, replayed, files = self.replay, call.replayed, self.files
        assert replay is not None and replayed is not None and record.node is not None
        node = record.node
        if not collector.running and not self.closed:
            yield from replay.await_turn(call, record)
            if files and record.call.moves_head:
                yield lambda: files.advance(node)
        if call.watched and CHANGED in replayed.context:
            call.watched.change_again(replayed.context[CHANGED], self._replayed_states)
        if replayed.error:
            self._failures.append((replayed.error, node.id, self._begun))
        replay.returned(record)

    def start(self, call: Call) -> Steps:
        if not call.continues:
            yield from self._put_strays_back(call, finished=False)
        entry = JournalEntry()
        if call.announced:
            self._adopted.add(call)
        else:
            entry.spec = describe(call, self.task, entry.originals, finished=False)
        if not call.continues:
            self._begin_writing(entry, call)
            # While another call runs, a change to the files may be its work.
            if self.files and all(other.suspended for other in self._others(call)):
                entry.wants_files, entry.edits = True, self.edits(call.caller)
        call.announced = True
        self._open[call] = None
        yield self.journal.add(entry)

    def finish(self, call: Call, output: Any, error: BaseException | None) -> Steps:
        call.output = output
        self._open.pop(call, None)
        if call.continues and (self._refusal or isinstance(error, ReplayError)):
            if error is None and not call.definition.observed:
                self._stay_stopped()
            return  # The program did not fail. The call stays as the record has it.
        watched, call.watched = call.watched, None
        if watched and (changed := watched.changed()):
            call.annotations = {**(call.annotations or {}), CHANGED: call.capture(changed)}
        if error is not None:
            self._failures.append((error, call.node, self._begun))
        elif self.replay and call.continues and not call.definition.observed and not self.replay.is_live:
            try:
                yield from self.replay.let_others_catch_up(call)
            except GeneratorExit:  # The caller was cancelled, but the call has happened.
                self.journal.add(self._finish_entry(call))
                raise
        if call in self._cut_short:
            if self._cut_short.pop(call) < len(call.chunks or ()) or call.status != "cancelled":
                yield from self._unless_collecting(self._amendment(call))
        else:
            yield from self._unless_collecting(self._finish_entry(call))
            yield from self._put_strays_back(call, finished=True, failed=error is not None)

    def _put_strays_back(self, call: Call, *, finished: bool, failed: bool = False) -> Steps:
        """Between calls, so that blame gives them to an `external` node.

        A call that failed is run again by the next attempt, unless the program goes on.
        """
        files, step = self.files, self.lost_step
        if not (files and step and files.has_strays_away) or collector.running:
            return
        if step.ends_with(call, self.replay, finished=finished) and not failed:
            if self.journal.before_scanning:
                yield self.journal.before_scanning
            yield files.put_back

    def edits(self, scope: Scope | None) -> OutsideEdits:
        assert self.files is not None
        return OutsideEdits(self.files.directory, caller=scope.node if scope else None, key=self.session)

    def hand_over(self, scope: Scope) -> "_PlaceInRun":
        resumed = self.replay if self.replay and not self.replay.has_forked and not scope.is_new else None
        target = resumed.records.target.id if resumed else None
        return _PlaceInRun(self.session, scope.slot, self.count(b"job" + scope.slot), self.options, target)

    def close(self, error: BaseException | None) -> None:
        """Block while the run's last events are committed."""
        self.closed = True
        replay, files = self.replay, self.files
        try:
            if replay and error is None and not self.is_guest:
                replay.check_nothing_is_left()
        finally:
            if self._refusal and error is None:
                logger.error("the run was not finished, because %s", self._refusal)
            error = self._refusal or error
            has_failed = error is not None and (replay is not None or not self._occurrences)
            stopped_early = not self._is_writing and (has_failed or bool(replay and replay.outstanding))
            if files and replay and (stopped_early or self.options.strict):
                files.advance(replay.records.target)  # The directory must not be left in the past.
            if not self.options.strict:
                self._write_ending(error, look=files is not None and not stopped_early)
                if files:
                    files.leave(is_snapshotted=not stopped_early)
            self._last_head = self.task.head
            self._failures.clear()
            self._other_tasks.clear()

    def _write_ending(self, error: BaseException | None, *, look: bool) -> None:
        waits = []
        for call in [call for call in list(self._open) if call.chunks is not None and call.suspended]:
            # A stream that was dropped is closed only when it is collected, which may be never.
            call.status, call.ended, self._cut_short[call] = "cancelled", now(), len(call.chunks or ())
            del self._open[call]
            waits.append(self.journal.add(self._finish_entry(call)))
        ending = JournalEntry(wants_files=look, edits=self.edits(None) if look else None)
        # The next attempt has to know which failures the program got past, and which ended it.
        went_wrong = error is not None or (self._is_writing and (self._failures or waits))
        if went_wrong and self._occurrences and not isinstance(error, ReplayError):
            kind = None if error is None else class_name(type(error))
            note = RunEnded(self.session.hex(), self.is_guest, kind, [node.hex() for node in self._fatal(error)])
            ending.prelude = lambda change: change.note(note)
        for wait in (*waits, self.journal.add(ending)):
            wait()

    def _fatal(self, error: BaseException | None) -> list[NodeId]:
        """The calls whose failure ended the run. One whose handler went on to make calls was handled."""
        reached: dict[int, bool] = {}
        waiting = [(error, True)]
        while waiting:
            each, is_direct = waiting.pop()
            if each is not None and (id(each) not in reached or is_direct > reached[id(each)]):
                reached[id(each)] = is_direct
                members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
                waiting += [(each.__context__, False), *((cause, is_direct) for cause in (each.__cause__, *members))]
        return [
            node
            for raised, node, begun in list(self._failures)
            if id(raised) in reached and (reached[id(raised)] or begun == self._begun)
        ]

    def _choose_session(self, replay: Replay, call: Call, digest: bytes) -> Steps:
        key = MatchKey(self.session, Scope.slot, False, digest).pack()
        if slot_of(key, self._occurrences[key]) in replay.records.by_slot:
            return
        if self._begun:
            yield from replay.move_on(call)
        elif replay.look_back(digest) and (files := self.files):
            self.session, self._begun = replay.records.session, 1
            yield lambda: files.restore(replay.reached)
        self.session = replay.records.session

    def _identity(self, call: Call) -> tuple[bytes, bool]:
        """A hash of the unmasked arguments, so that a change of masking rules never changes a match."""
        action, originals = encode_input(call, self.task)
        found: bytes | None = action.fingerprint
        if call.match is not None or originals or not action.exact:
            found = exact_fingerprint(call.match or {"type": call.name, "arguments": shown_arguments(call)})
        excluded = sorted(call.definition.exclude) if call.match is None else ()
        hidden = [exact_fingerprint(call.arguments.get(name)) or b"" for name in excluded]
        return b"".join([found or action.fingerprint, *hidden]), found is not None

    def _is_concurrent(self, call: Call) -> bool:
        """Say whether another part of the program could make its calls while this one waits."""
        if self.uses_threads or threading.get_ident() != self.thread:
            return True
        if not call.is_async:
            return False
        # Listing the tasks takes time in proportion to their number, so the list is kept while it has a live one.
        others, here = self._other_tasks, asyncio.current_task()
        while others and others[-1].done():
            others.pop()
        if not any(task is not here and not task.done() for task in reversed(others)):
            others[:] = running_tasks() - self.earlier_tasks
        return any(task is not here for task in others)

    def _others(self, call: Call) -> Iterator[Call]:
        callers: set[Scope] = set()
        scope = call.caller
        while scope is not None:
            callers.add(scope)
            scope = scope.caller
        return (other for other in list(islice(self._open, _MOST_IN_FLIGHT + len(callers))) if other not in callers)

    def _begin_writing(self, entry: JournalEntry, call: Call) -> None:
        """Before the first live event, and after a fork, put the head where the program has got to."""
        replay = self.replay
        passed_over = []
        with self._lock:
            if replay and replay.has_forked and not self._is_writing:
                self.journal.continue_from(replay.reached)
                self.moves_current = True
            if replay and replay.passed_over:
                passed_over, replay.passed_over = replay.passed_over[:_MOST_LISTED], []
            moves, self.moves_current, self._is_writing = self.moves_current, False, True

        def prelude(change: Change) -> None:
            if moves:
                change.move_head(self.task.head)
            if passed_over:
                calls = [record.call.id.hex() for record in passed_over]
                change.note(PassedOver(self.session.hex(), call.node.hex(), calls))

        if moves or passed_over:
            entry.prelude = prelude

    def _finish_entry(self, call: Call) -> JournalEntry:
        replay = self.replay
        is_in_the_past = replay is not None and replay.outstanding > 0 and not replay.is_live
        wants_files = self.files is not None and not self.closed and not (is_in_the_past and call.definition.observed)
        entry = JournalEntry(wants_files=wants_files, adopted=call in self._adopted)
        self._adopted.discard(call)
        entry.spec = describe(call, self.task, entry.originals, finished=True)
        if self._open:
            entry.spec.in_flight = [other.node for other in self._others(call)]
        if call.continues:
            self._begin_writing(entry, call)
        return entry

    def _amendment(self, call: Call) -> JournalEntry:
        """A stream went on after its run had ended."""
        entry = JournalEntry()
        spec = describe(call, self.task, entry.originals, finished=True)
        entry.prelude = lambda change: change.update(
            call.node, status=spec.status, ended=spec.ended, error=spec.error, metrics=spec.metrics, result=spec.result
        )
        return entry

    def _unless_collecting(self, entry: JournalEntry) -> Steps:
        wait = self.journal.add(entry)
        if not collector.running:
            yield wait
        elif self.closed:
            with suppress(RuntimeError):  # The interpreter is shutting down.
                threading.Thread(target=wait, name="nodeledger-late").start()


@dataclass(frozen=True)
class _PlaceInRun:
    """The `Handover` of a job to a worker process, whose calls are then durable and matched too."""

    session: bytes
    slot: bytes
    job: int
    options: ReplayOptions
    resumed_to: NodeId | None

    @contextmanager
    def join(self, scope: Scope, item: int) -> Iterator[None]:
        link = scope.sink
        storage = link.settings.ledger().storage
        task = Task(storage, link.id, link.name, link.head)
        task.primed = True
        run = scope.sink = RunAttempt(link.settings, task, link.name, Journal(task, None), None)
        run.session, run.job, scope.slot = self.session, b"%d.%d" % (self.job, item), self.slot
        if self.resumed_to:
            reader = _reader(storage, link.id)
            tree = run_blocking(reader.tree())
            records = RecordedCalls(tree, tree.by_id[self.resumed_to], self.session)
            for record in records.by_slot.values():
                record.required = False  # The other jobs' calls are not this one's to make.
            run.resume(records, self.options, reader)
        try:
            yield
        except BaseException as error:
            run.close(error)
            raise
        run.close(None)


@lru_cache(maxsize=1)
def _reader(storage: Storage, task: TaskId) -> Task:
    """Kept from job to job, so that each reads only the events that are new."""
    return Task(storage, task, "", NodeId(bytes(16)))
