"""Beginning and finishing a call, wherever it is recorded."""

import asyncio
import gc
import logging
from collections.abc import Mapping
from time import time_ns
from typing import Any, Literal

from opentelemetry import baggage, context, trace

from ledger.log.events import Kind, Status
from ledger.log.ids import format_id
from ledger.recording.call import Call, Scope, active, collector, frameworks
from ledger.recording.definition import Definition
from ledger.recording.hooks import fire, hooks
from ledger.recording.propagation import own_baggage
from ledger.recording.queue import QueuedTask, queue
from ledger.recording.settings import settings
from ledger.recording.spans import end_span, start_span
from ledger.recording.steps import Steps, adrive, drive
from ledger.tasks.change import MAX_NAME

logger = logging.getLogger("ledger.links")
_REMEMBERED_TRACES = 1024
_by_trace: dict[int, QueuedTask] = {}
gc.callbacks.append(collector.note)


def new_call(definition: Definition, arguments: Any, scope: Scope | None) -> Call:
    """`scope` is the active one. A framework may be running a call inside it, which is then the caller."""
    for inner in frameworks:
        scope = inner(scope) or scope
    return _call_in(definition, arguments, scope)


def _call_in(definition: Definition, arguments: Any, scope: Scope | None) -> Call:
    telemetry = context.get_current()
    if scope is not None and not scope.sink.closed:
        call = Call(definition, arguments, scope.sink, scope)
    elif telemetry and (trace_id := trace.get_current_span(telemetry).get_span_context().trace_id):
        call = Call(definition, arguments, _task_of_trace(trace_id, definition.name), scope)
        call.trace_id = trace_id.to_bytes(16)
    else:
        call = Call(definition, arguments, QueuedTask(settings(recheck=queue.idle), definition.name), scope)
    if telemetry and (entries := baggage.get_all(telemetry)):
        call.baggage = call.capture_each(own_baggage(entries)) or None
    return call


def _task_of_trace(trace_id: int, name: str) -> QueuedTask:
    """The outermost calls of one OpenTelemetry trace share a task."""
    chosen, task = settings(recheck=queue.idle), _by_trace.get(trace_id)
    if task is None or task.settings is not chosen or task.pid != queue.pid:
        if len(_by_trace) >= _REMEMBERED_TRACES:
            for old in list(_by_trace)[: _REMEMBERED_TRACES // 2]:
                _by_trace.pop(old, None)
        task = _by_trace[trace_id] = QueuedTask(chosen, name)
        task.is_shared = True
    return task


def start(call: Call) -> Steps | None:
    """Return what the caller has to wait for, if anything. After that, `call.replayed` says not to run the call."""
    if steps := call.sink.prepare(call):
        return _start_after(steps, call)
    _announce(call)
    return call.sink.start(call)


def _start_after(preparing: Steps, call: Call) -> Steps:
    yield from preparing
    if call.replayed is None and not call.silent:
        _announce(call)
        yield from call.sink.start(call) or ()


def _announce(call: Call) -> None:
    call.started = time_ns() // 1000
    start_span(call)
    if logger.isEnabledFor(logging.DEBUG):
        caller = call.caller.node if call.caller else None
        logger.debug(
            "%s %s: caller %s, task %s, baggage %s",
            call.name,
            call.id,
            caller and format_id(caller),
            format_id(call.sink.id),
            sorted(call.baggage or ()),
        )
    if hooks:
        fire("before_call", call)


def finish(call: Call, output: Any, error: BaseException | None, status: Status | None = None) -> Steps | None:
    """Return what the caller has to wait for, if anything."""
    sink = call.sink
    if call.silent or sink.pid != queue.pid:  # A call that was running at a fork is the parent's.
        return None
    call.ended, call.status = time_ns() // 1000, "completed"
    if error is not None:
        call.fail(error)
    if status is not None:
        call.status = status
    if call.span is not None:
        end_span(call, call.span)
    steps = sink.finish(call, output, error)
    return _tell_hooks_after(steps, call, error) if hooks else steps


def _tell_hooks_after(finishing: Steps | None, call: Call, error: BaseException | None) -> Steps:
    try:
        yield from finishing or ()
    finally:
        fire("on_error" if call.status in ("failed", "timeout") else "after_call", call, error)


def start_now(call: Call) -> None:
    if steps := start(call):
        drive(steps)


async def astart(call: Call) -> None:
    call.is_async = True
    if steps := start(call):
        try:
            await adrive(steps)
        except asyncio.CancelledError as error:
            if call.started:  # Its start is being committed, and must not be left pending.
                await afinish_call(call, error=error)
            raise


class Inside:
    """Makes a call the current one while its own code runs. A generator enters it again at every step."""

    __slots__ = ("_call", "_inner", "_outer", "_telemetry", "_token")

    def __init__(self, call: Call) -> None:
        self._call = call
        self._inner: Scope | None = call
        self._telemetry = None if call.span is None else trace.set_span_in_context(call.span)

    def __enter__(self) -> None:
        self._outer, self._call.suspended = active.get(), False
        active.set(self._inner)
        if self._telemetry is not None:
            self._token = context.get_current()
            context.attach(self._telemetry)

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        if kind is GeneratorExit and active.get() is not self._call:
            return  # A dropped coroutine is closed in whatever context happens to be running.
        # Values are put back, not tokens: a generator may be closed from another context than it began in.
        self._inner, self._call.suspended = active.get(), True
        active.set(self._outer)
        if self._telemetry is not None:
            self._telemetry = context.get_current()
            context.attach(self._token)


def _observed(
    name: str,
    arguments: Any,
    kind: Kind,
    caller: Scope | Literal["current"] | None,
    agent: str | None,
    context: Mapping[str, Any] | None,
) -> Call:
    definition = Definition(name[:MAX_NAME] or kind, kind, agent=agent and agent[:MAX_NAME], observed=True)
    given = {} if arguments is None else arguments
    call = new_call(definition, given, active.get()) if isinstance(caller, str) else _call_in(definition, given, caller)
    call.annotations = call.capture_each(context) if context else None
    return call


def begin_call(
    name: str,
    arguments: Any = None,
    *,
    kind: Kind = "tool",
    caller: Scope | Literal["current"] | None = "current",
    agent: str | None = None,
    context: Mapping[str, Any] | None = None,
) -> Call:
    """Record the start of a call that other code runs, such as a framework that reports through callbacks.

    It joins its caller's task: durably in a run, and otherwise through the queue. `caller=None` starts a new task.
    Baggage, spans, hooks and sampling apply as to a skill. A replay never skips it, and does not record it twice.
    The call does not become the current one. Add to it with `Call.annotate`, set `Call.chunks` to a list of
    captured values if its output is a stream, and end it with `finish_call`, from any thread.
    """
    start_now(call := _observed(name, arguments, kind, caller, agent, context))
    return call


async def abegin_call(
    name: str,
    arguments: Any = None,
    *,
    kind: Kind = "tool",
    caller: Scope | Literal["current"] | None = "current",
    agent: str | None = None,
    context: Mapping[str, Any] | None = None,
) -> Call:
    """Like `begin_call`, without blocking the event loop."""
    await astart(call := _observed(name, arguments, kind, caller, agent, context))
    return call


def finish_call(
    call: Call, output: Any = None, *, error: BaseException | None = None, status: Status | None = None
) -> None:
    """Record the end of a call. Unless `status` is given, it follows from `error`."""
    if steps := finish(call, output, error, status):
        drive(steps)


async def afinish_call(
    call: Call, output: Any = None, *, error: BaseException | None = None, status: Status | None = None
) -> None:
    """Like `finish_call`, without blocking the event loop."""
    if steps := finish(call, output, error, status):
        await adrive(steps)
