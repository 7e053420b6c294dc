"""`ledger.skill`."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from types import CoroutineType, TracebackType
from typing import Any, TypeVar, cast, overload
from weakref import WeakSet

from ledger.errors import InvalidInputError
from ledger.log.events import Kind
from ledger.recording.call import Call, Replayed, active
from ledger.recording.definition import Binder, Definition, owner_of, source_context
from ledger.recording.generators import Prepare, wrap_async_generator, wrap_generator
from ledger.recording.lifecycle import Inside, afinish_call, astart, finish, finish_call, new_call, start, start_now
from ledger.recording.pools import carry_context
from ledger.recording.steps import drive

F = TypeVar("F", bound=Callable[..., Any])
definitions: WeakSet[Definition] = WeakSet()


class Skill:
    """Decorates a function, or records a `with` block."""

    def __init__(self, definition: Definition, *, named: bool) -> None:
        self._definition, self._named = definition, named
        self._blocks: dict[Call, Inside] = {}

    def __call__(self, function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(self(function.__func__)))
        if not callable(function) or isinstance(function, type):
            raise InvalidInputError(f"a skill is a function or a method, not {function!r:.80}")
        given, inner = self._definition, function.func if isinstance(function, functools.partial) else function
        definition = replace(
            given,
            name=given.name if self._named else getattr(inner, "__name__", type(inner).__name__),
            context={**source_context(inner), **given.context},
            function=inner,
            owner="" if self._named else owner_of(inner),
        )
        definitions.add(definition)
        binder, key = Binder(function, [*definition.exclude, *definition.ignore]), definition.key

        def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
            call = new_call(definition, binder.bind(args, kwargs), active.get())
            if call.sink.matches_calls:
                call.receiver = binder.receiver(args, kwargs)
                call.match = None if key is None else (key(*args, **kwargs),)
            return call

        forms = (function, type(function).__call__)
        wrapper = next((wrapper for test, wrapper in _WRAPPERS if any(map(test, forms))), _wrap_function)
        return cast(F, functools.wraps(function)(wrapper(function, prepare)))

    def __enter__(self) -> Call:
        start_now(call := self._block())
        return self._enter(call)

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        call = self._leave()
        finish_call(call, call.output, error=error)

    async def __aenter__(self) -> Call:
        await astart(call := self._block())
        return self._enter(call)

    async def __aexit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        call = self._leave()
        await afinish_call(call, call.output, error=error)

    def _block(self) -> Call:
        if not self._named:
            raise InvalidInputError('a block needs a name: `with ledger.skill("plan"):`')
        return new_call(replace(self._definition, observed=True), {}, active.get())

    def _enter(self, call: Call) -> Call:
        self._blocks[call] = inside = Inside(call)
        inside.__enter__()
        return call

    def _leave(self) -> Call:
        """One object may be entered by several tasks at once. Each leaves the block that it is in."""
        scope = active.get()
        if isinstance(scope, Call) and scope in self._blocks:
            self._blocks.pop(scope).__exit__()
            return scope
        return self._blocks.popitem()[0]  # It is left from another context, which must stay as it is.


def _wrap_function(function: Callable[..., Any], prepare: Prepare) -> Callable[..., Any]:
    def recorded(*args: Any, **kwargs: Any) -> Any:
        call = prepare(args, kwargs)
        if steps := start(call):
            drive(steps)
            if replayed := call.replayed:
                return _result_later(replayed) if replayed.context.get("awaited") else replayed.result()
        try:
            if call.span is None:
                token = active.set(call)
                try:
                    output = function(*args, **kwargs)
                finally:
                    active.reset(token)
            else:
                with Inside(call):
                    output = function(*args, **kwargs)
        except BaseException as error:
            finish_call(call, error=error)
            raise
        if type(output) is CoroutineType:  # A plain wrapper around an async function: the work is still to come.
            call.annotate(awaited=True)
            return _await_inside(call, lambda: output)
        if steps := finish(call, output, None):
            drive(steps)
        return output

    return recorded


async def _result_later(replayed: Replayed) -> Any:
    return replayed.result()


async def _await_inside(call: Call, work: Callable[[], Awaitable[Any]]) -> Any:
    try:
        with Inside(call):
            output = await work()
    except GeneratorExit as error:  # The coroutine was dropped, and may not wait again.
        finish_call(call, error=error)
        raise
    except BaseException as error:
        await afinish_call(call, error=error)
        raise
    await afinish_call(call, output)
    return output


def _wrap_coroutine(function: Callable[..., Any], prepare: Prepare) -> Callable[..., Any]:
    async def recorded(*args: Any, **kwargs: Any) -> Any:
        await astart(call := prepare(args, kwargs))
        if call.replayed:
            return call.replayed.result()
        return await _await_inside(call, lambda: function(*args, **kwargs))

    return recorded


_WRAPPERS: tuple[tuple[Callable[[Any], bool], Callable[[Any, Prepare], Any]], ...] = (
    (inspect.iscoroutinefunction, _wrap_coroutine),
    (inspect.isasyncgenfunction, wrap_async_generator),
    (inspect.isgeneratorfunction, wrap_generator),
)


@overload
def skill(function: F, /) -> F: ...
@overload
def skill(
    function: str | None = None,
    /,
    *,
    name: str | None = None,
    kind: Kind = "tool",
    version: str | int | None = None,
    context: Mapping[str, Any] | None = None,
    idempotent: bool = False,
    key: Callable[..., object] | None = None,
    critical: bool = False,
    agent: str | None = None,
    exclude: Collection[str] = (),
    ignore: Collection[str] = (),
    fingerprints_only: bool = False,
) -> Skill: ...
def skill(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    kind: Kind = "tool",
    version: str | int | None = None,
    context: Mapping[str, Any] | None = None,
    idempotent: bool = False,
    key: Callable[..., object] | None = None,
    critical: bool = False,
    agent: str | None = None,
    exclude: Collection[str] = (),
    ignore: Collection[str] = (),
    fingerprints_only: bool = False,
) -> Any:
    """Record each call of a function, coroutine, generator or method, or a `with` block, as a node.

    A replay matches a call by `name`, `version`, its receiver and its arguments, less those that `ignore` names, or
    else by what `key` returns when given them.
    `idempotent` lets it run a call again whose outcome is unknown. A `critical` skill is kept by any sampling.
    `exclude` names arguments to leave out of the record, and `fingerprints_only` keeps no input or output at all.
    """
    carry_context()
    if isinstance(function, str):
        function, name = None, function
    definition = Definition(
        "skill" if name is None else name,
        kind,
        None if version is None else str(version),
        context or {},
        idempotent,
        key,
        critical,
        (exclude,) if isinstance(exclude, str) else exclude,
        fingerprints_only,
        agent,
        (ignore,) if isinstance(ignore, str) else ignore,
    )
    made = Skill(definition, named=name is not None)
    return made if function is None else made(function)
