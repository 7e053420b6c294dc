"""Between threads and event loops. One background loop serves all the blocking code of a process."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar
from weakref import WeakKeyDictionary

import anyio

from ledger.errors import InvalidInputError

P = ParamSpec("P")
T = TypeVar("T")


class _Background:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                self.thread = threading.Thread(target=loop.run_forever, name="nodeledger", daemon=True)
                self.thread.start()  # It can fail as the interpreter exits, and nothing must then wait on the loop.
                self._loop = loop
            return self._loop


_background = _Background()
os.register_at_fork(after_in_child=_background.reset)


def is_own_thread() -> bool:
    return threading.current_thread().name.startswith("nodeledger")


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Wait for `work`. It runs on another thread, so this also works inside a running loop."""
    if threading.current_thread() is _background.thread:
        work.close()
        raise InvalidInputError("the blocking API cannot be called from a callback of the ledger; use the async one")
    future = asyncio.run_coroutine_threadsafe(work, _background.loop())
    try:
        return future.result()
    except BaseException:
        future.cancel()
        raise


def iterate_blocking(items: AsyncIterator[T]) -> Iterator[T]:
    async def step() -> list[T]:
        async for item in items:
            return [item]
        return []

    while taken := run_blocking(step()):
        yield taken[0]


class Turns:
    """A lock for tasks on any number of loops. Those of one loop get it in the order in which they asked."""

    def __init__(self) -> None:
        self._queues: WeakKeyDictionary[asyncio.AbstractEventLoop, anyio.Lock] = WeakKeyDictionary()
        self._held = threading.Lock()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        # An async lock cannot wake a task of another loop, so the first in each loop's queue polls.
        async with self._queues.setdefault(asyncio.get_running_loop(), anyio.Lock()):
            while not self._held.acquire(blocking=False):
                await anyio.sleep(0.005)
            try:
                yield
            finally:
                self._held.release()


class Twin(Protocol):
    """A blocking object that stands in front of an async one."""

    @property
    def asynchronous(self) -> Any: ...


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Twin, P], T]:
    """Make the blocking twin of an async method, with its signature and documentation."""

    @functools.wraps(method)
    def twin(self: Twin, /, *arguments: P.args, **options: P.kwargs) -> T:
        return run_blocking(method(self.asynchronous, *arguments, **options))

    return twin
