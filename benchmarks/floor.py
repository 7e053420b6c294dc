"""The least that a durable append could cost in Python: library calls, with none of our logic around them.

`bare_appends` scans, encodes, hashes, compresses, signs and syncs. Nothing that it stores could be found again.
`findable_appends` adds the calls that make an event findable and provable: a fingerprint, an event in a Merkle
tree, a look-up of each blob, and the rows of the index. Neither checks a type, a limit or another writer.
"""

import os
import time
from hashlib import sha256
from pathlib import Path

from msgspec import json, msgpack

from blobstore import digest_of
from blobstore.blob import index_key, index_keys
from blobstore.catalog import BLOB_INDEX, FRAMES
from blobstore.compression import FAST, PROVISIONAL, compress
from blobstore.sql.sqlite import SqliteDatabase
from ledger.log.index import NODES, TASK_EVENTS
from ledger.log.segments import SEGMENTS
from ledger.log.signed_notes import Signer
from ledger.values.detectors import scanner

INDEX_EVERY = 8192
_encode_sorted = json.Encoder(order="sorted").encode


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


async def findable_appends(folder: Path, events: list, writers: int) -> float:
    database, signer = SqliteDatabase(folder / "floor.db"), Signer("floor", bytes(32))
    scan = scanner(credentials=True, personal=True, text=True).candidates
    tables = {NODES.name: NODES, TASK_EVENTS.name: TASK_EVENTS, BLOB_INDEX.name: BLOB_INDEX}
    await database.write(lambda session: [session.create(table) for table in (SEGMENTS, FRAMES, *tables.values())])
    rows: dict[str, list] = {name: [] for name in tables}
    salts = [os.urandom(16) for _ in events]

    def prepare(number: int) -> tuple[bytes, ...]:
        action, result = events[number]
        given, made = json.encode(action), json.encode(result)
        scan(given), scan(made), _encode_sorted(result)
        digests = digest_of(given), digest_of(made), digest_of(_encode_sorted(action))
        node, task, now = number.to_bytes(16), number % writers, time.time_ns() // 1000
        entry = msgpack.encode((1, salts[number], task, number, now, digests, node, "step"))
        facts = number, node, task, number, number - 1, "step", "step", "completed", now, 0, 0
        rows[NODES.name].append((*facts, index_key(digests[2]), index_key(digests[1]), None, None, None))
        rows[TASK_EVENTS.name].append((task, number))
        return entry, sha256(sha256(entry).digest() * 2).digest(), *digests[:2], given + made

    def commit(session, stop: int, batch: list) -> None:
        entries, hashes, given, made, data = zip(*batch, strict=True)
        keys = index_keys(given + made)
        session.execute_in("SELECT frame FROM blob_index WHERE key IN (?)", keys)
        rows[BLOB_INDEX.name] += [(key, stop) for key in keys]
        body = compress(b"".join(data), FAST if writers > 1 else PROVISIONAL)
        session.put(FRAMES, [(stop, None, None, len(body), b"".join(given + made), body)])
        session.put(SEGMENTS, [(stop, signer.sign(hashes[-1].hex()), b"", compress(b"".join(entries), PROVISIONAL))])
        if len(rows[NODES.name]) >= INDEX_EVERY or stop == len(events):
            for name, table in tables.items():
                session.put(table, sorted(rows[name]))
                rows[name].clear()

    start = time.perf_counter()
    for first in range(0, len(events), writers):
        stop = min(first + writers, len(events))
        batch = [prepare(number) for number in range(first, stop)]
        await database.write(lambda session, stop=stop, batch=batch: commit(session, stop, batch))
    elapsed = time.perf_counter() - start
    await database.aclose()
    return len(events) / elapsed
