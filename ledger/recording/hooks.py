"""Functions that the program wants called as its skills begin and end."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from ledger.errors import InvalidInputError
from ledger.log.events import KINDS, Kind, Status
from ledger.recording.call import Call, active

EventName = Literal["before_call", "after_call", "on_error", "*"]
logger = logging.getLogger("ledger")


@dataclass(frozen=True)
class EventContext:
    """What a hook is told about a call. Nothing in it is masked."""

    id: str
    task_id: str
    name: str
    kind: Kind
    agent: str | None
    status: Status
    metrics: Mapping[str, Any]
    trace_id: str | None
    span_id: str | None
    desc: str
    """The first line of the skill's description, or else its name."""
    baggage: Mapping[str, Any]
    error: BaseException | None = None


F = TypeVar("F", bound=Callable[[str, EventContext], Any])


class _Hook(NamedTuple):
    function: Callable[[str, EventContext], Any]
    event: EventName
    kind: Kind | None
    name: str | None


hooks: list[_Hook] = []
_inside_hook = ContextVar("ledger.inside_hook", default=False)
_running: set[asyncio.Task[None]] = set()


def hook(event: EventName = "*", *, kind: Kind | None = None, name: str | None = None) -> Callable[[F], F]:
    """Call the decorated function with each event's name and its `EventContext`. Its errors are only logged."""
    if event not in get_args(EventName):
        raise InvalidInputError(f"a hook's event is one of {', '.join(get_args(EventName))}, not {event!r}")
    if kind is not None and kind not in KINDS:
        raise InvalidInputError(f"a kind is one of {', '.join(KINDS)}, not {kind!r}")

    def register(function: F) -> F:
        hooks.append(_Hook(function, event, kind, name))
        return function

    return register


def unhook(function: Callable[[str, EventContext], Any]) -> None:
    """Stop calling a hook."""
    hooks[:] = [each for each in hooks if each.function != function]


def fire(event: EventName, call: Call, error: BaseException | None = None) -> None:
    kind, name = call.definition.kind, call.name
    wanted = [h for h in hooks if h.event in (event, "*") and h.kind in (kind, None) and h.name in (name, None)]
    if not wanted or _inside_hook.get():
        return
    context = _describe(call, error)
    # A replay fires no hooks, so a skill that a hook calls must not become a step of the run.
    inside, outside = _inside_hook.set(True), active.set(None)
    try:
        for each in wanted:
            try:
                if inspect.iscoroutine(result := each.function(event, context)):
                    _schedule(_logged(result, name))
            except Exception:
                logger.exception("a hook of %s failed", name)
    finally:
        active.reset(outside)
        _inside_hook.reset(inside)


def _describe(call: Call, error: BaseException | None) -> EventContext:
    timing = {"duration_ms": (call.ended - call.started) / 1000} if call.ended else {}
    return EventContext(
        call.id,
        call.task_id,
        call.name,
        call.definition.kind,
        call.agent,
        call.status,
        MappingProxyType(timing | (call.metrics or {})),
        call.trace_id.hex() if call.trace_id else None,
        call.span_id.hex() if call.span_id else None,
        str(call.definition.context.get("description") or call.name).partition("\n")[0],
        MappingProxyType(dict(call.baggage or {})),
        error,
    )


async def _logged(work: Coroutine[Any, Any, Any], name: str) -> None:
    try:
        await work
    except Exception:
        logger.exception("a hook of %s failed", name)


def _schedule(work: Coroutine[Any, Any, None]) -> None:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        asyncio.run(work)
    else:
        _running.add(task := loop.create_task(work))  # A loop holds its tasks only weakly.
        task.add_done_callback(_running.discard)
