"""An aiobotocore client on an event loop of its own.

An aiobotocore client works only on the loop that made it, but a store is used from many loops and may never be closed.
"""

import asyncio
import selectors
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar, TypeVarTuple

from blobstore.backoff import backoff
from blobstore.errors import FileSystemStateError, LedgerError, UnavailableError

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_CONNECTIONS = 32
_FIRST_CONTACT_TIMEOUT = 5.0
_TRANSIENT_CODES = ("RequestTimeout", "ConditionalRequestConflict", "NoSuchUpload")


def error_code(error: BaseException) -> str:
    response = getattr(error, "response", None)
    return str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else ""


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # Not epoll: a forked child would share its kernel state, and could disturb the parent's.
        super().__init__(selectors.PollSelector())

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        """Run `func` on this loop if the thread pool has shut down, so that `atexit` handlers can write packs."""
        with suppress(RuntimeError):
            return super().run_in_executor(executor, func, *args)

        async def here() -> T:
            return func(*args)

        return self.create_task(here())


class S3Client:
    """Runs S3 requests on its own thread, and retries those that fail for a transient reason."""

    timeout = 60.0
    """Seconds to keep retrying a server that has answered before. One that never has is probably misconfigured."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._loop = _Loop()
        self._resources = AsyncExitStack()
        self._connecting, self._stopping = asyncio.Lock(), asyncio.Event()
        self._client: Any = None
        self._reached = False
        self.thread = threading.Thread(target=self._serve, name="nodeledger-s3", daemon=True)
        self.thread.start()

    def submit(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        """Run `work` on the client's loop, from any thread."""

        async def run() -> T:
            return await work()

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    async def retrying(self, attempt: Callable[[Any], Awaitable[T]]) -> T:
        """On the client's loop, call `attempt` with the S3 client until it succeeds or fails for good."""
        started, pauses = time.monotonic(), backoff(0.05, 2.0)
        while True:
            try:
                outcome = await attempt(await self._connected())
            except LedgerError:
                raise
            except Exception as error:
                if not _is_transient(error):
                    raise FileSystemStateError(f"{self._label}: {error}") from error
                if time.monotonic() - started > (self.timeout if self._reached else _FIRST_CONTACT_TIMEOUT):
                    raise UnavailableError(f"{self._label}: {str(error) or type(error).__name__}") from error
            else:
                self._reached = True
                return outcome
            await asyncio.sleep(next(pauses))

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)

    def _serve(self) -> None:
        async def serve() -> None:
            async with self._resources:
                await self._stopping.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    async def _connected(self) -> Any:
        async with self._connecting:
            if self._client is None:
                from aiobotocore.config import AioConfig
                from aiobotocore.session import get_session

                # botocore's retries end with the response's headers. Ours also cover its body.
                config = AioConfig(
                    retries={"total_max_attempts": 1},
                    connect_timeout=10,
                    read_timeout=30,
                    max_pool_connections=_CONNECTIONS,
                )
                self._client = await self._resources.enter_async_context(
                    get_session().create_client("s3", config=config)
                )
        return self._client


def _is_transient(error: Exception) -> bool:
    import aiohttp
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status in (429, 500, 502, 503, 504) or error_code(error) in _TRANSIENT_CODES
    broken = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
    return isinstance(error, (*broken, aiohttp.ClientError, TimeoutError, ConnectionError))
