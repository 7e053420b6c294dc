"""Every use of aiosqlite's private names. pyproject.toml bounds its version: check these before raising the bound."""

import sqlite3
from collections.abc import Callable

import aiosqlite


class WorkerConnection(aiosqlite.Connection):
    """An aiosqlite connection that runs whole jobs on its thread, and that can disconnect and connect again."""

    def __init__(self, connector: Callable[[], sqlite3.Connection]) -> None:
        super().__init__(connector, iter_chunk_size=64)
        self._thread.daemon = True  # A script that never closes its store must still exit.
        self._thread.start()

    def submit(self, job: Callable[[], object]) -> None:
        self._tx.put_nowait((None, job))

    def finish(self) -> None:
        """End the thread after its queued jobs. `stop` runs on that thread, where it finds no event loop to answer."""
        self.submit(self.stop)

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def connection(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = self._connector()
        return self._connection

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
