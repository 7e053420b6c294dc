"""An OpenTelemetry span processor, so that any instrumented framework is recorded."""

import logging
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from contextvars import Context as Variables
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import StatusCode, format_span_id, format_trace_id

from ledger.api.blocking import shared_ledger
from ledger.bridge import run_blocking
from ledger.errors import FileSystemStateError
from ledger.formats.spans import TASK_ATTRIBUTE, Span, store_spans
from ledger.integrations import needing
from ledger.log.locations import Url
from ledger.recording import TRACER_NAME, configured_ledger

with needing("otel", "LedgerSpanProcessor"):
    from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

MAX_WAITING = 4096
"""Past this many spans, the thread that ends one waits for the disk."""
_LINGER = 0.1
_RETRY_PAUSES = (0.1, 0.5, None)
_REMEMBERED_TRACES = 16384
_THREAD = "nodeledger-spans"

logger = logging.getLogger("ledger")
_processors: "weakref.WeakSet[LedgerSpanProcessor]" = weakref.WeakSet()


class LedgerSpanProcessor(SpanProcessor):
    """Records finished spans, from a background thread, to the ledger at `url` or else the configured one.

    Each trace is a task, unless `task` or the attribute `nodeledger.task` names one.
    """

    def __init__(self, url: Url | None = None, *, task: str | None = None) -> None:
        self._ledger = shared_ledger(url) if url else None
        self._task = task
        self._is_shut = False
        self._reset()
        _processors.add(self)

    def _reset(self) -> None:
        self._waiting: list[tuple[float, ReadableSpan]] = []
        self._tasks: OrderedDict[int, Any] = OrderedDict()
        self._lock, self._writing = threading.Lock(), threading.RLock()
        self._has_writer = self._has_lost = False

    def on_start(self, span: ReadableSpan, parent_context: Context | None = None) -> None:
        """The outermost span ends last, but the task that it names is needed for the spans inside it."""
        if (name := (span.attributes or {}).get(TASK_ATTRIBUTE)) and not _is_ours(span):
            with self._lock:
                self._tasks[span.context.trace_id] = name
                if len(self._tasks) > _REMEMBERED_TRACES:
                    self._tasks.popitem(last=False)

    def on_end(self, span: ReadableSpan) -> None:
        if self._is_shut or _is_ours(span):
            return
        with self._lock:
            self._waiting.append((time.monotonic(), span))
            needs_writer, self._has_writer = not self._has_writer, True
        if needs_writer:
            # Not a daemon, and gone when idle: a program that exits waits for its last spans, and no longer.
            try:
                Variables().run(threading.Thread(target=self._serve, name=_THREAD, daemon=False).start)
            except RuntimeError:  # The interpreter is shutting down.
                self._serve()
        elif len(self._waiting) > MAX_WAITING:
            self._write(time.monotonic())

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Wait until the spans that have ended are durable. False means that some were lost since the last call."""
        if not self._writing.acquire(timeout=max(timeout_millis, 0) / 1000):
            return False
        try:
            self._write(time.monotonic())
            lost, self._has_lost = self._has_lost, False
            return not lost
        finally:
            self._writing.release()

    def shutdown(self) -> None:
        self._is_shut = True
        self.force_flush()

    def _serve(self) -> None:
        while self._has_writer:
            time.sleep(_LINGER)
            self._write(time.monotonic() - _LINGER)
            with self._lock:
                if not self._waiting:
                    self._has_writer = False
                    return

    def _take(self, until: float) -> list[ReadableSpan]:
        """A span goes with its parent if that has ended, so that a model call that both report is counted once."""
        with self._lock:
            taken, left, parents = [], [], set()
            for ended, span in self._waiting:
                if ended <= until or span.context.span_id in parents:
                    taken.append(span)
                    parents.add(span.parent and span.parent.span_id)
                else:
                    left.append((ended, span))
            self._waiting = left
        return taken

    def _write(self, until: float) -> None:
        with self._writing:
            taken = self._take(until)
            try:
                if taken:
                    Variables().run(
                        self._store, [_plain(span, self._tasks.get(span.context.trace_id)) for span in taken]
                    )
            except Exception as error:
                self._has_lost = True
                logger.error("%d spans were NOT recorded: %s", len(taken), error)

    def _store(self, spans: list[Span]) -> None:
        for pause in _RETRY_PAUSES:
            try:
                run_blocking(store_spans((self._ledger or configured_ledger()).storage, spans, task=self._task))
                return
            except FileSystemStateError:
                if pause is None:
                    raise
                time.sleep(pause)


def _is_ours(span: ReadableSpan) -> bool:
    """Skills are recorded already, and the ledger's own queries would make spans without end."""
    scope = span.instrumentation_scope
    return bool(scope and scope.name == TRACER_NAME) or threading.current_thread().name.startswith("nodeledger")


def _values(attributes: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: list(value) if type(value) is tuple else value for name, value in (attributes or {}).items()}


def _plain(span: ReadableSpan, task: Any) -> Span:
    return Span(
        trace_id=format_trace_id(span.context.trace_id),
        span_id=format_span_id(span.context.span_id),
        parent_span_id=format_span_id(span.parent.span_id) if span.parent else None,
        name=span.name,
        start_ns=span.start_time or 0,
        end_ns=span.end_time or 0,
        failed=span.status.status_code is StatusCode.ERROR,
        status_message=span.status.description,
        kind=span.kind.name.lower(),
        attributes=({TASK_ATTRIBUTE: task} if task else {}) | _values(span.attributes),
        resource=_values(span.resource.attributes),
        scope=span.instrumentation_scope.name if span.instrumentation_scope else None,
        events=[
            {"name": event.name, "time_ns": event.timestamp, "attributes": _values(event.attributes)}
            for event in span.events
        ],
        links=[
            {
                "trace_id": format_trace_id(link.context.trace_id),
                "span_id": format_span_id(link.context.span_id),
                "attributes": _values(link.attributes),
            }
            for link in span.links
        ],
    )


def _leave_waiting_spans_to_the_parent() -> None:
    for processor in _processors:
        processor._reset()


os.register_at_fork(after_in_child=_leave_waiting_spans_to_the_parent)
