"""The least that a durable append could cost in Python: the library calls that it needs, and none of our logic.

It scans, encodes, hashes, compresses, signs and syncs. It checks no types, takes no fingerprint, makes no
event, deduplicates nothing and keeps no index, so nothing that it stores could be found again.
"""

import time
from hashlib import sha256
from pathlib import Path

from msgspec import json

from blobstore import digest_of
from blobstore.compression import FAST, compress
from blobstore.sql.sqlite import SqliteDatabase
from ledger.log.notes import Signer
from ledger.values.detectors import scanner


async def bare_appends(folder: Path, events: list, writers: int) -> float:
    database, signer = SqliteDatabase(folder / "floor.db"), Signer("floor", bytes(32))
    scan = scanner(credentials=True, personal=True, text=True).candidates
    await database.write(lambda session: session.execute("CREATE TABLE commits (signature, data)"))

    def prepare(event: tuple) -> tuple[bytes, bytes]:
        action, result = map(json.encode, event)
        scan(action), scan(result)
        return sha256(digest_of(action) + digest_of(result)).digest(), action + result

    def commit(session, batch: list) -> None:
        row = signer.sign(batch[-1][0].hex()), compress(b"".join(data for _, data in batch), FAST)
        session.execute("INSERT INTO commits VALUES (?, ?)", row)

    start = time.perf_counter()
    for first in range(0, len(events), writers):
        batch = [prepare(event) for event in events[first : first + writers]]
        await database.write(lambda session, batch=batch: commit(session, batch))
    elapsed = time.perf_counter() - start
    await database.aclose()
    return len(events) / elapsed
