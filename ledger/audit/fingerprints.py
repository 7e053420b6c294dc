"""Reading blobs to see that they are whole, and taking their fingerprints: here, or in a second process."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

import anyio
from msgspec import DecodeError

from blobstore import BlobError, BlobStore, Digest
from blobstore.sql import Database
from ledger.errors import LedgerError
from ledger.log.locations import open_packs
from ledger.values import fingerprint_of_stored
from ledger.worker import Receive, Send, Worker, WorkerStoppedError, serve

Wanted = Mapping[Digest, bool]
"""Blobs to check. Those mapped to True have their fingerprints taken as well."""
Sound = dict[Digest, Digest | None]
"""Blobs that were found whole, each with its fingerprint if that was wanted."""


async def inspect(blobs: BlobStore, wanted: Wanted) -> tuple[Sound, dict[Digest, BlobError]]:
    sound: Sound = {}
    errors = {}
    async for outcomes in blobs.check(wanted):
        for digest, outcome in outcomes.items():
            if isinstance(outcome, BlobError):
                errors[digest] = outcome
            elif not wanted[digest]:
                sound[digest] = None
            else:
                try:
                    sound[digest] = fingerprint_of_stored(outcome or await blobs.get(digest), digest)
                except (DecodeError, RecursionError, UnicodeDecodeError):
                    sound[digest] = Digest(b"")
    return sound, errors


class Inspector:
    """A process that vouches for the blobs that it finds whole. It never decides that one is not.

    Its snapshot is later than the caller's, so the caller must look at the others itself. Call `close` when done.
    """

    def __init__(self, database: Database, packs_url: str | None) -> None:
        self._worker, self._turn = Worker(__name__), threading.Lock()
        self._opening: list[object] = [(database.snapshot_opener(), packs_url)]

    async def vouch(self, wanted: Wanted) -> Sound:
        return await anyio.to_thread.run_sync(self._ask, wanted, abandon_on_cancel=True)

    def close(self) -> None:
        self._worker.stop()
        with self._turn:
            self._worker.close()

    def _ask(self, wanted: Wanted) -> Sound:
        with self._turn, suppress(WorkerStoppedError):
            if self._opening:
                self._worker.send(self._opening.pop())
            self._worker.send(wanted)
            sound: Sound = self._worker.receive()
            return sound
        return {}


async def _answer(opening: tuple[Callable[[], Database], str | None], receive: Receive, send: Send) -> None:
    database = opening[0]()
    blobs = BlobStore(database, open_packs(opening[1], database))
    try:
        with suppress(LedgerError):  # The first process will meet the same trouble, and report it.
            while True:
                send((await inspect(blobs, receive()))[0])
    finally:
        await blobs.packs.aclose()
        await database.aclose()


if __name__ == "__main__":
    serve(lambda receive, send: asyncio.run(_answer(receive(), receive, send)))
