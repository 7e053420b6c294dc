"""Skills that yield. The call begins with the first item that is asked for, and its output is the list of items."""

import sys
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from ledger.errors import ReplayError
from ledger.recording.call import Call, Replayed
from ledger.recording.lifecycle import Inside, afinish_call, astart, finish_call, start_now
from ledger.recording.steps import adrive, drive

Prepare = Callable[[tuple[Any, ...], dict[str, Any]], Call]


def _note_sent(call: Call, chunks: list[Any], sent: Any) -> None:
    if sent is not None and not call.definition.fingerprints_only:
        call.annotations = call.annotations or {}
        call.annotations.setdefault("sent", {})[len(chunks)] = call.capture(sent)


def _check_sent(call: Call, replayed: Replayed, count: int, sent: Any) -> None:
    if sent != replayed.context.get("sent", {}).get(count):
        raise ReplayError(f"{call.name} was sent another value after item {count} than when it was recorded")


def end_of_record(call: Call, replayed: Replayed) -> Any:
    if replayed.status == "cancelled":
        raise ReplayError(f"{call.name} was stopped after {len(replayed.output)} items, and no more are on record")
    replayed.result()
    return replayed.context.get("returned")


def wrap_generator(function: Callable[..., Any], prepare: Prepare) -> Callable[..., Any]:
    def recorded(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        call = prepare(args, kwargs)
        chunks = call.chunks = []
        start_now(call)
        if replayed := call.replayed:
            try:
                for count, item in enumerate(replayed.output, 1):
                    _check_sent(call, replayed, count, (yield item))
            finally:
                drive(replayed.deliver())
            return end_of_record(call, replayed)
        inside = Inside(call)
        try:
            generator = function(*args, **kwargs)
            resume, sent = generator.send, None
            while True:
                try:
                    with inside:
                        item = resume(sent)
                except StopIteration as stop:
                    returned = stop.value
                    break
                chunks.append(call.capture(item))
                try:
                    resume, sent = generator.send, (yield item)
                    _note_sent(call, chunks, sent)
                except GeneratorExit:
                    with inside:
                        generator.close()
                    raise
                except BaseException as thrown:
                    resume, sent = generator.throw, thrown
        except BaseException as error:
            finish_call(call, error=error)
            raise
        if returned is not None and not call.definition.fingerprints_only:
            call.annotate(returned=returned)
        finish_call(call)
        return returned

    return recorded


def first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Hide the generator from the loop, which would otherwise close it while its wrapper is closing it too."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def wrap_async_generator(function: Callable[..., Any], prepare: Prepare) -> Callable[..., Any]:
    async def recorded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call = prepare(args, kwargs)
        chunks = call.chunks = []
        await astart(call)
        if replayed := call.replayed:
            try:
                for count, item in enumerate(replayed.output, 1):
                    _check_sent(call, replayed, count, (yield item))
            finally:
                await adrive(replayed.deliver())
            if replayed.status == "cancelled":
                await adrive(replayed.await_cancellation())
            end_of_record(call, replayed)
            return
        inside = Inside(call)
        try:
            generator = function(*args, **kwargs)
            step = first_step(generator)
            while True:
                try:
                    with inside:
                        item = await step
                except StopAsyncIteration:
                    break
                chunks.append(call.capture(item))
                try:
                    sent = yield item
                except GeneratorExit:
                    with inside:
                        await generator.aclose()
                    raise
                except BaseException as thrown:
                    step = generator.athrow(thrown)
                else:
                    _note_sent(call, chunks, sent)
                    step = generator.asend(sent)
        except BaseException as error:
            await afinish_call(call, error=error)
            raise
        await afinish_call(call)

    return recorded
