"""Where the handler and LangGraph's saver meet, so that a graph's calls go to the task of its thread.

The handler opens an `Invocation`. If the graph has a `LedgerSaver`, that joins it and tells it of each checkpoint.
"""

import threading
from contextvars import ContextVar
from typing import Any

from ledger.log.ids import NodeId
from ledger.recording.call import Call
from ledger.recording.queue import QueuedTask, queue
from ledger.recording.settings import Settings
from ledger.recording.steps import Steps
from ledger.tasks.task import Task


class StepCalls(QueuedTask):
    """The `Sink` of one step. Its calls hang beside the checkpoint that it started from.

    LangGraph saves that checkpoint while the step runs, so the calls are held until it is there.
    """

    exists = is_guest = in_run = True

    def __init__(self, settings: Settings, task: Task, thread_id: str) -> None:
        super().__init__(settings, thread_id)
        self._id, self._head, self._name = task.id, task.head, thread_id
        self._held: list[tuple[Call, bool]] | None = []
        self._lock = threading.RLock()

    def start(self, call: Call) -> None:
        if not self._hold(call, finished=False):
            queue.start(call)

    def finish(self, call: Call, output: Any, error: BaseException | None) -> Steps | None:
        call.output = call.capture(output)
        return None if self._hold(call, finished=True) else queue.finish(call)

    def start_afresh(self) -> None:
        """The thread was erased, and its calls must not come back in a task of their own."""

    def release(self, place: tuple[Task, NodeId] | None) -> None:
        """With no place, the thread was never saved, and the calls start a task."""
        with self._lock:
            if place:
                self._id, self._head = place[0].id, place[1]
            else:
                self._name = None
                super().start_afresh()
            held, self._held = self._held or [], None
            for call, finished in held:
                (queue.finish if finished else queue.start)(call)

    def _hold(self, call: Call, *, finished: bool) -> bool:
        with self._lock:
            if self._held is not None:
                self._held.append((call, finished))
            return self._held is not None


class Invocation:
    """One `invoke` or `stream` of a graph that has a thread id."""

    def __init__(self, thread_id: str) -> None:
        self.thread_id = thread_id
        self.is_over = False
        self._joined: tuple[Settings, Task] | None = None
        self._saved: dict[Any, tuple[Task, NodeId]] = {}
        self._waiting: dict[Any, StepCalls] = {}
        self._lock = threading.RLock()

    def join(self, thread_id: str, settings: Settings, task: Task) -> bool:
        """Only the first read of the thread is the graph's own. Return whether this was that one."""
        if self.is_over or self._joined or thread_id != self.thread_id:
            return False
        self._joined = settings, task
        return True

    def saved(self, step: Any, task: Task, checkpoint: NodeId) -> None:
        with self._lock:
            self._saved[step] = task, checkpoint
            if sink := self._waiting.pop(step, None):
                sink.release((task, checkpoint))

    def sink_for(self, step: int | None) -> StepCalls | None:
        """Return None if the graph has no `LedgerSaver`. With no step, the calls go beside the last checkpoint."""
        if self._joined is None:
            return None
        before = None if step is None else step - 1
        with self._lock:
            sink = self._waiting.setdefault(before, StepCalls(*self._joined, self.thread_id))
            if before in self._saved:
                self.saved(before, *self._saved[before])
        return sink

    def end(self) -> None:
        """With `durability="exit"` most steps have no checkpoint, so theirs go beside the last one."""
        with self._lock:
            self.is_over = True
            while self._waiting:
                self._waiting.pop(next(iter(self._waiting))).release(next(reversed(self._saved.values()), None))


invocation: ContextVar[Invocation | None] = ContextVar("ledger.invocation", default=None)
