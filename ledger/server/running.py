"""Listening on a socket."""

import asyncio
import gc
import ipaddress
import signal
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

import uvicorn

from ledger.api.ledger import Ledger
from ledger.api.tokens import IssuedToken
from ledger.errors import InvalidInputError
from ledger.server.app import create_app
from ledger.server.limits import Limits
from ledger.server.witnessing import CheckpointSender
from ledger.store.local import log_of

_GC_THRESHOLD = 20_000  # A batch of spans makes about this many objects, and frees them all.
_BACKLOG = 2048
_GRACE_SECONDS = 10


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the program. Uvicorn would raise them again, before the ledger is closed."""
        yield


class Server:
    """Serves an open ledger during an `async with` block. Leaving it lets the requests in progress finish."""

    url: str
    first_token: IssuedToken | None
    """Made on entry if the ledger has never had a token."""
    is_exposed: bool
    """Whether it speaks plain HTTP to other machines."""
    witness_key: str | None
    """The key that checks its cosignatures, if it is a witness of the logs whose keys are in `witness_for`."""

    def __init__(
        self,
        led: Ledger,
        *,
        host: str = "127.0.0.1",
        port: int = 4318,
        tls_cert: str | None = None,
        tls_key: str | None = None,
        limits: Limits | None = None,
        allow_hosts: Iterable[str] = (),
        witness_for: Iterable[str] = (),
    ) -> None:
        if tls_key and not tls_cert:
            raise InvalidInputError("a TLS key needs its certificate: give --tls-cert too")
        self.app, self._address = create_app(led, limits, [host, *allow_hosts], witness_for), (host, port)
        self._sender = CheckpointSender(log_of(led.storage))
        self._config = uvicorn.Config(
            self.app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            http="h11",  # httptools would hold headers of any length, from anyone.
            h11_max_incomplete_event_size=2**16,
            log_config=None,
            access_log=False,  # A query can hold what the ledger masks.
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=75,  # Longer than exporters pause, or one would send as its connection is closed.
            timeout_graceful_shutdown=_GRACE_SECONDS,
            ssl_certfile=tls_cert,
            ssl_keyfile=tls_key,
        )

    async def __aenter__(self) -> Self:
        try:
            self._config.load()
        except OSError as error:
            raise InvalidInputError(f"cannot use the TLS certificate and key: {error}") from error
        cosigner = self.app.service.cosigner
        self.witness_key = str(await cosigner.key()) if cosigner.log_keys else None
        listener = _listen(*self._address)
        try:
            # The token is made after every step that can fail, or its only copy would be lost with the error.
            self.first_token = await self.app.service.access.first_token()
        except BaseException:
            listener.close()
            raise
        host, port = listener.getsockname()[:2]
        self.url = f"{'https' if self._config.is_ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        self.is_exposed = not self._config.is_ssl and not ipaddress.ip_address(host).is_loopback
        self._uvicorn = _Uvicorn(self._config)
        self._serving = asyncio.create_task(self._uvicorn.serve([listener]))
        self._sending = asyncio.create_task(self._sender.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop()
        try:
            await self._serving
        finally:
            self._sending.cancel()
            with suppress(asyncio.CancelledError):
                await self._sending

    async def until_signalled(self) -> None:
        """Wait for SIGINT or SIGTERM. Call it on the main thread of a process that only serves: it also tunes `gc`."""
        gc.freeze()  # Otherwise each full collection would walk every module that was imported.
        gc.set_threshold(_GC_THRESHOLD)
        loop, signals = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)
        for number in signals:
            loop.add_signal_handler(number, self._stop)
        try:
            await asyncio.shield(self._serving)
        finally:
            for number in signals:
                loop.remove_signal_handler(number)

    def _stop(self) -> None:
        self._uvicorn.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InvalidInputError(f"cannot listen on {host}:{port}: {error.strerror}. See --host and --port") from error
    # Without TCP_NODELAY each answer waits 40 ms. asyncio sets it only on its own sockets; connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
