"""Recording outside a run: callers only queue their calls, and a background thread writes them."""

import atexit
import logging
import multiprocessing.util
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from pathlib import Path

from ledger.bridge import run_blocking
from ledger.errors import FileSystemStateError, InvalidInputError, LedgerError, TraceSystemError
from ledger.log.ids import NodeId, TaskId, new_task_id, now
from ledger.recording.call import Call, collector
from ledger.recording.losses import Loss
from ledger.recording.nodes import add_call, describe
from ledger.recording.settings import Settings
from ledger.recording.steps import Steps, Wait, in_thread
from ledger.store.storage import Storage
from ledger.tasks.change import MAX_NAME, Change, commit_blocking
from ledger.tasks.task import Task

MAX_QUEUED = 64 * 2**20
"""Bytes. Past it, callers wait for the disk."""
_PATIENCE, _PATIENCE_WHILE_FAILING = 600.0, 30.0
"""Seconds for which they wait while nothing at all is written. A lock may be held for long with nothing wrong."""
_CALL_COST = 1024
_BATCH_SIZE = 8 * 2**20
_MOST_RETRIED = 1000
_LINGER = 0.002
_RETRY_PAUSES = (0.05, 0.2, 0.5)
_PAUSE_WHILE_FAILING = 2.0
_CREATION_WINDOW = 60_000_000
_SUFFIX_LENGTH = 12
_INVERTED = bytes(range(255, -1, -1))

logger = logging.getLogger("ledger")


class QueuedTask:
    """The task of one outermost call and of the calls inside it or, for a guest, a task of another process."""

    closed = False
    is_guest = False
    in_run = False
    """It belongs to a run, so it is never sampled, and is not ours to create."""
    synchronous = False
    """Each call waits until it is durable."""
    is_shared = False
    """Another process may create the task first."""
    exists = False
    task: Task | None = None
    _id: TaskId | None = None
    _head: NodeId | None = None
    _name: str | None = None

    def __init__(self, settings: Settings, stem: str) -> None:
        self.settings, self._stem, self.pid = settings, stem, queue.pid

    @classmethod
    def guest(cls, settings: Settings, identifier: TaskId, name: str, head: NodeId | None) -> "QueuedTask":
        """`head` is where a run was when it handed the work over."""
        guest = cls(settings, name.removesuffix(f"-{identifier.hex()[-_SUFFIX_LENGTH:]}"))
        guest._id = identifier
        guest.is_guest = guest.is_shared = True
        guest.in_run, guest._head, guest._name = head is not None, head, name
        # An older task that is missing was erased, and must not come back.
        guest.exists = guest.in_run or now() - int.from_bytes(identifier[:6]) * 1000 > _CREATION_WINDOW
        return guest

    @property
    def id(self) -> TaskId:
        identifier: TaskId = self._id or vars(self).setdefault("_id", new_task_id())  # Atomic between threads.
        return identifier

    @property
    def name(self) -> str:
        return self._name or self.own_name

    @property
    def own_name(self) -> str:
        """It ends with part of the UUID, so that a name from a header cannot take the place of another task's."""
        return f"{self._stem[: MAX_NAME - _SUFFIX_LENGTH - 1]}-{self.id.hex()[-_SUFFIX_LENGTH:]}"

    @property
    def head(self) -> NodeId:
        """The root's id follows from the task's, so that whichever process creates the task gives it the same."""
        return self._head or NodeId(self.id[:10] + self.id[10:].translate(_INVERTED))

    def keeps(self, call: Call) -> bool:
        sampling = self.settings.sampling
        if sampling == "all" or self.in_run or call.definition.critical:
            return True
        if isinstance(sampling, str):
            return sampling == "errors" and call.status in ("failed", "timeout")
        return int.from_bytes(self.id[-6:]) < sampling * 2**48  # Every process of a trace decides alike.

    def start_afresh(self) -> None:
        self._id, self.task, self._head = new_task_id(), None, None
        self.exists = self.is_guest = False


_Event = tuple[Call, bool]
"""A call, and whether this is its finish."""


class Queue:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """What a forked child inherits is its parent's to write."""
        self.pid = os.getpid()
        self.idle, self._is_exiting = True, False
        self._started: deque[Call] = deque()
        self._finished: deque[Call] = deque()
        self._unwritten: dict[QueuedTask, list[_Event]] = {}
        self._size = self._lost = 0
        self._failure: Exception | None = None
        self._progress: Future[None] = Future()
        self._is_stuck = False
        """A caller has waited for room in vain. Until something is written, calls that do not fit are dropped."""
        self._losses: dict[Settings, Loss] = {}
        self._untold: list[tuple[Settings, Loss]] = []
        """Losses on their way to the log. They no longer grow, so writing one again is harmless."""
        self._words_left: list[Path] = []
        self._counting, self.writing, self._wake = threading.RLock(), threading.RLock(), threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, call: Call) -> None:
        """The start is written only if the call is still running when the writer comes to it."""
        if self._failure is None and not self._is_stuck:
            self._started.append(call)
            if self.idle:
                self._rouse(call)

    def finish(self, call: Call) -> Steps | None:
        """Return what the caller has to wait for, if anything."""
        if self._is_stuck and self._size > MAX_QUEUED:
            self._lose(call, f"the queue is full and the ledger cannot be written: {self._failure or 'no answer'}")
            return None
        call.queued_size = size = call.size + _CALL_COST
        with self._counting:
            self._size += size
        self._finished.append(call)
        if self.idle:
            self._rouse(call)
        if (self._size > MAX_QUEUED or call.destination.synchronous) and not collector.running:
            return self._write_all() if call.destination.synchronous else self._await_room()
        return None

    def flush(self) -> None:
        with self.writing:
            remaining = len(self._finished)
            while True:
                remaining -= self._write_batch()
                if remaining <= 0 or self._failure or not self._finished:
                    break
            with self._counting:
                lost, self._lost = self._lost, 0
            if self._failure:
                waiting = len(self._waiting())
                raise FileSystemStateError(f"{waiting + lost} calls are not recorded: {self._failure}")
            if lost:
                raise FileSystemStateError(f"{lost} calls were not recorded; the log of `ledger` says why")

    def flush_or_log(self) -> None:
        try:
            self.flush()
        except FileSystemStateError as error:
            logger.error("%s", error)

    def flush_at_exit(self) -> None:
        self._is_exiting = True
        with self.writing:
            self.flush_or_log()
            # This runs more than once, and what could not be written the last time may have been by now.
            while self._words_left:
                with suppress(OSError):
                    self._words_left.pop().unlink()
            waiting: dict[Settings, Loss] = {}
            _count_in(waiting, self._waiting() if self._failure else ())
            losses = [*self._untold, *self._losses.copy().items(), *waiting.items()]
            self._words_left = [loss.leave_word(settings.url) for settings, loss in losses]

    def _waiting(self) -> list[Call]:
        held = [call for events in self._unwritten.values() for call, finished in events if finished]
        return [call for call in (*held, *self._finished.copy()) if not call.is_lost]

    def _write_all(self) -> Steps:
        def work() -> None:
            with self.writing:
                while self._size and self._failure is None and self._write_batch():
                    pass

        yield work
        yield from self._await_room()

    def _await_room(self) -> Steps:
        """The writer's thread makes it, since a caller that did so could be held by the storage for ever."""
        waited = 0.0
        while self._size > MAX_QUEUED and not self._is_stuck and self._thread and self._thread.is_alive():
            progress = self._progress
            if self._size > MAX_QUEUED:  # Again, since the writer may have got on just before `progress` was read.
                yield Wait(progress, pause := _PATIENCE_WHILE_FAILING / 30)
                waited = 0.0 if progress.done() else waited + pause
                if waited >= (_PATIENCE_WHILE_FAILING if self._failure else _PATIENCE):
                    self._is_stuck = True

    def _rouse(self, call: Call) -> None:
        self.idle = False
        if sys.version_info[:2] == (3, 12) and self._thread is None:
            # This release starts no threads at exit, so the ledger's must be running by then.
            with suppress(LedgerError):  # The writer meets the same error, and reports it.
                Context().run(run_blocking, call.destination.settings.ledger().storage.unlock())
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="nodeledger-queue", daemon=True)
            # Children of `multiprocessing` leave without running `atexit`.
            multiprocessing.util.Finalize(None, self.flush_at_exit, exitpriority=0)
            with suppress(RuntimeError):  # The interpreter is shutting down, and will flush.
                Context().run(self._thread.start)
        self._wake.set()

    def _serve(self) -> None:
        while True:
            time.sleep(_PAUSE_WHILE_FAILING if self._failure else _LINGER)
            with self.writing:
                self._write_batch()
            self._wake.clear()
            self.idle = True  # Before looking, so that a call that comes now rouses us.
            if not (self._started or self._finished or self._unwritten or self._untold or self._losses):
                self._wake.wait()
            self.idle = False

    def _take(self) -> int:
        for _ in range(len(self._started)):
            if not (call := self._started.popleft()).ended:
                self._hold(call, finished=False)
        size = count = 0
        while self._finished and size < _BATCH_SIZE:
            self._hold(call := self._finished.popleft(), finished=True)
            size, count = size + call.queued_size, count + 1
        return count

    def _hold(self, call: Call, *, finished: bool) -> None:
        destination = call.destination
        assert isinstance(destination, QueuedTask)
        self._unwritten.setdefault(destination, []).append((call, finished))

    def _write_batch(self) -> int:
        """Return how many finished calls were taken. If storage fails, they are kept for the next time."""
        repeat = bool(self._unwritten)
        taken = self._take() if sum(map(len, self._unwritten.values())) < _MOST_RETRIED else 0
        for pause in (*(() if self._failure else _RETRY_PAUSES), None):
            failure = None
            by_ledger: dict[Settings, list[QueuedTask]] = {}
            for destination in sorted(self._unwritten, key=lambda each: self._unwritten[each][0][0].started):
                by_ledger.setdefault(destination.settings, []).append(destination)
            for settings, destinations in by_ledger.items():
                try:
                    for group in self._groups(destinations):
                        self._write(settings.ledger().storage, group, repeat=repeat)
                except Exception as error:
                    failure = error
            failure = failure or self._tell_losses()
            if failure is None or pause is None:
                break
            time.sleep(pause)
            repeat = True
        if failure and not self._failure:
            logger.error("calls cannot be recorded, and are kept in memory until they can: %s", failure)
        self._failure = failure
        return taken

    def _tell_losses(self) -> Exception | None:
        if self._losses and not self._untold:
            with self._counting:
                losses, self._losses = self._losses, {}
            self._untold = list(losses.items())
        try:
            while self._untold:
                settings, loss = self._untold[-1]
                loss.record(settings.ledger().log)
                self._untold.pop()
        except Exception as error:
            return error
        return None

    def _is_contested(self, destination: QueuedTask) -> bool:
        """While a call runs it may hand its task on, and another process may then create that first."""
        last, finished = self._unwritten[destination][-1]
        return not destination.exists and (destination.is_shared or not finished or last.caller is not None)

    def _groups(self, destinations: list[QueuedTask]) -> list[list[QueuedTask]]:
        """Tasks are created in order, so all that go with a contested one cost a query. The older go ahead."""
        first = next((place for place, each in enumerate(destinations) if self._is_contested(each)), 0)
        are_older_new = not all(each.exists for each in destinations[:first])
        return [destinations[:first], destinations[first:]] if are_older_new else [destinations]

    def _write(self, storage: Storage, destinations: list[QueuedTask], *, repeat: bool) -> None:
        storage.require_secret()
        try:
            self._commit(storage, destinations, repeat=repeat)
        except (TraceSystemError, InvalidInputError) as error:
            if len(destinations) > 1:  # One bad task must not lose its neighbours.
                self._write(storage, destinations[: len(destinations) // 2], repeat=repeat)
                self._write(storage, destinations[len(destinations) // 2 :], repeat=repeat)
                return
            logger.warning("calls go to a new task, since theirs does not take them: %s", error)
            destinations[0].start_afresh()
            for call, _ in self._unwritten[destinations[0]]:
                call.announced = False
            try:
                self._commit(storage, destinations, repeat=repeat)
            except (TraceSystemError, InvalidInputError) as refusal:
                for call in [call for call, finished in self._unwritten[destinations[0]] if finished]:
                    self._lose(call, str(refusal))
                self._release(destinations)

    def _commit(self, storage: Storage, destinations: list[QueuedTask], *, repeat: bool) -> None:
        starts, changes, is_contested = [], [], any(map(self._is_contested, destinations))
        for destination in destinations:
            events, task = self._unwritten[destination], destination.task
            if task is None or task.storage is not storage:
                task = destination.task = Task(storage, destination.id, "", destination.head)
                task.primed = True
            change, last = Change(task), events[-1][0]
            if not destination.exists:
                change.start_task(destination.own_name, agent=last.agent, started=min(c.started for c, _ in events))
                if is_contested:
                    starts.append(change)
                    change = Change(task)
            for call, finished in events:
                self._add(change, call, finished=finished)
            changes.append(change)
        if starts:
            commit_blocking(*starts, once=True, inline=self._is_exiting)
            for destination in destinations:  # If the next commit is refused, they must not be started again.
                destination.exists = True
        commit_blocking(*changes, once=repeat, inline=self._is_exiting)
        self._release(destinations)

    def _add(self, change: Change, call: Call, *, finished: bool) -> None:
        try:
            add_call(change, call, describe(call, change.task, change.originals, finished=finished))
        except Exception as error:
            if finished:
                self._lose(call, f"a call of {call.name} could not be encoded: {error!r}")
        else:
            call.announced = call.announced or not finished

    def _release(self, destinations: list[QueuedTask]) -> None:
        size = 0
        for destination in destinations:
            destination.exists = True
            for call, finished in self._unwritten.pop(destination):
                if finished:
                    size += call.queued_size
                    call.output = call.input = None
        with self._counting:
            self._size -= size
        self._is_stuck = False
        progress, self._progress = self._progress, Future()
        progress.set_result(None)

    def _lose(self, call: Call, reason: str) -> None:
        if call.is_lost:  # A commit that is tried again meets it again.
            return
        call.is_lost = True
        if self._lost % 1000 == 0:
            logger.error("a call was NOT recorded: %s", reason)
        with self._counting:
            self._lost += 1
            _count_in(self._losses, [call])


def _count_in(losses: dict[Settings, Loss], calls: Iterable[Call]) -> None:
    for call in calls:
        settings = call.destination.settings
        loss = losses.get(settings) or losses.setdefault(settings, Loss(0, call.ended, call.ended))
        loss.calls, loss.first, loss.last = loss.calls + 1, min(loss.first, call.ended), max(loss.last, call.ended)


queue = Queue()
# The storage layer's handlers were registered earlier, so it closes after this flush and pauses after this lock.
atexit.register(queue.flush_at_exit)
# Earlier still, so that a write to S3 that is under way has its thread pools. They are shut down this way too.
with suppress(RuntimeError):
    threading._register_atexit(queue.flush_at_exit)  # type: ignore[attr-defined]
os.register_at_fork(
    before=lambda: queue.writing.acquire(), after_in_parent=lambda: queue.writing.release(), after_in_child=queue.reset
)


def flush() -> None:
    """Wait until every call that has finished is durable. Raises if any could not be recorded."""
    Context().run(queue.flush)


async def aflush() -> None:
    """Like `flush`, without blocking the event loop."""
    await in_thread(queue.flush)
