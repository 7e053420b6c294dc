"""Carrying the caller, the task and baggage to another process, in W3C Trace Context and Baggage headers."""

import logging
import os
from collections.abc import Mapping, MutableMapping
from contextvars import Token
from typing import Any, Self

from opentelemetry import baggage, context, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ledger.log.ids import NodeId, TaskId, format_id, is_stream, parse_id
from ledger.recording.call import Scope, active
from ledger.recording.queue import QueuedTask, queue
from ledger.recording.settings import settings
from ledger.tasks.change import MAX_NAME
from ledger.values.display import json_text

logger = logging.getLogger("ledger.links")
_PREFIX = "nodeledger."
_HEADERS = ("traceparent", "tracestate", "baggage")
_BAGGAGE, _TRACE_CONTEXT = W3CBaggagePropagator(), TraceContextTextMapPropagator()


def own_baggage(entries: Mapping[str, object]) -> dict[str, Any]:
    """Leave out the entries that carry the link."""
    return {name: value for name, value in entries.items() if not str(name).startswith(_PREFIX)}


def _link(scope: Scope) -> dict[str, str]:
    sink = scope.sink
    sink.is_shared = True
    ids = {"task": sink.id, "caller": scope.node, "head": sink.head if sink.in_run else None}
    return {"name": sink.name} | {name: format_id(value) for name, value in ids.items() if value}


def inject(headers: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """Add the current caller, task, span and baggage to `headers`, or to a new dict, and return it."""
    headers = {} if headers is None else headers
    scope, carried = active.get(), baggage.clear()
    link = _link(scope) if scope and not scope.sink.closed else {}
    # The link goes first, because what is past the header's size limit is cut from its end.
    entries = {_PREFIX + name: value for name, value in link.items()} | own_baggage(baggage.get_all())
    for name, value in entries.items():
        carried = baggage.set_baggage(name, json_text(value) if isinstance(value, dict | list) else value, carried)
    _TRACE_CONTEXT.inject(headers, carried)
    _BAGGAGE.inject(headers, carried)
    logger.debug("injected caller %s of task %s", link.get("caller"), link.get("task"))
    return headers


class Extracted:
    """The context that headers carried. Use it in a `with` block, or call `attach` and later `detach`."""

    def __init__(self, scope: Scope | None, telemetry: context.Context) -> None:
        self.scope, self._telemetry = scope, telemetry
        self._tokens: list[tuple[Token[Scope | None], Token[context.Context]]] = []

    def attach(self) -> Self:
        self._tokens.append((active.set(self.scope), context.attach(self._telemetry)))
        return self

    def detach(self) -> None:
        """Put back what was there before. It must be called in the thread or task that called `attach`."""
        scope, telemetry = self._tokens.pop()
        context.detach(telemetry)
        active.reset(scope)

    def __enter__(self) -> Self:
        return self.attach()

    def __exit__(self, *_: object) -> None:
        self.detach()

    async def __aenter__(self) -> Self:
        return self.attach()

    async def __aexit__(self, *_: object) -> None:
        self.detach()


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def extract(headers: Mapping[Any, Any] | None) -> Extracted:
    """Read what `inject` wrote. It replaces the current caller and baggage; what is missing or malformed is empty."""
    carrier: dict[str, list[str]] = {}
    for name, value in (headers or {}).items():
        if (header := _text(name).lower()) in _HEADERS and value is not None:
            carrier.setdefault(header, []).extend(map(_text, value if isinstance(value, list | tuple) else [value]))
    telemetry = _BAGGAGE.extract(carrier, baggage.clear())
    traced = _TRACE_CONTEXT.extract(carrier, telemetry)
    here, there = (trace.get_current_span(each).get_span_context().trace_id for each in (telemetry, traced))
    if here != there:  # If they are equal, the server has already opened its own span in this trace.
        telemetry = traced
    link = {
        name: str(baggage.get_baggage(_PREFIX + name, telemetry) or "") for name in ("task", "caller", "head", "name")
    }
    for name in link:
        telemetry = baggage.remove_baggage(_PREFIX + name, telemetry)
    task, caller, head = (parse_id(link[name]) for name in ("task", "caller", "head"))
    if task is None or is_stream(task):
        return Extracted(None, telemetry)
    logger.debug("extracted caller %s of task %s", caller and format_id(caller), format_id(task))
    name = link["name"][:MAX_NAME] or "remote"
    guest = QueuedTask.guest(settings(recheck=queue.idle), TaskId(task), name, NodeId(head) if head else None)
    return Extracted(Scope(guest, NodeId(caller) if caller else None), telemetry)


def _before_fork() -> None:
    """Ids are made when they are first needed, and parent and child must not each make their own."""
    if scope := active.get():
        _link(scope)


def _become_guest() -> None:
    if (scope := active.get()) and not (host := scope.sink).closed:
        guest = QueuedTask.guest(host.settings, host.id, host.name, host.head if host.in_run else None)
        guest.synchronous = host.synchronous
        active.set(linked := Scope(guest, scope.node))
        linked.agent = scope.agent


os.register_at_fork(before=_before_fork, after_in_child=_become_guest)
