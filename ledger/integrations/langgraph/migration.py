"""Copying a SqliteSaver database into a ledger. None of the program's classes is needed, imported or run."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.checkpoint.serde.jsonplus import EXT_DELTA_SNAPSHOT, JsonPlusSerializer
from msgspec import msgpack

from blobstore.progress import Progress
from ledger.errors import InvalidInputError
from ledger.integrations.langgraph.codec import named_classes, serialized
from ledger.integrations.langgraph.internals import SAFE_MSGPACK_TYPES, DeltaSnapshot, serializer_with_hook
from ledger.integrations.langgraph.reading import effective_writes
from ledger.integrations.langgraph.saver import LedgerSaver
from ledger.integrations.langgraph.timeline import namespace_hash

_CACHED_INSTANCES = 16384
_READABLE = ("msgpack", "json", "null", "bytes", "bytearray")


@dataclass
class Migrated:
    """What was added. `present` counts the checkpoints that the ledger had already."""

    threads: int = 0
    checkpoints: int = 0
    writes: int = 0
    present: int = 0


def _reader() -> Callable[[tuple[str, bytes]], Any]:
    strict = JsonPlusSerializer(allowed_msgpack_modules=None)

    @lru_cache(_CACHED_INSTANCES)  # Each checkpoint repeats the messages of the one before.
    def instance(code: int, payload: bytes) -> Any:
        data = msgpack.encode(msgpack.Ext(code, payload))
        # An instance of the program's own class stays as it was saved, and is rebuilt when the program reads it.
        return strict.loads_typed(("msgpack", data)) if named_classes(data) <= SAFE_MSGPACK_TYPES else serialized(data)

    def extension(code: int, payload: bytes) -> Any:
        return DeltaSnapshot(read(("msgpack", payload))) if code == EXT_DELTA_SNAPSHOT else instance(code, payload)

    read = serializer_with_hook(extension).loads_typed
    return read


def migrate(database: str | os.PathLike[str], saver: LedgerSaver, *, progress: Progress | None = None) -> Migrated:
    """Copy every thread, and leave the database as it is. Running it again adds only what is new."""
    path = Path(database)
    if not path.is_file():
        raise InvalidInputError(f"there is no file {path}")
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            connection.execute("BEGIN")  # One snapshot, even if a program is still writing.
            return _copy(connection, saver, progress or (lambda done, total: None))
    except sqlite3.DatabaseError as error:
        raise InvalidInputError(f"{path} cannot be read as a SqliteSaver database: {error}") from error


@contextmanager
def _reading(key: tuple[str, str, str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        raise InvalidInputError(f"checkpoint {key[2]} of thread {key[0]} is damaged: {error}") from error


def _copy(connection: sqlite3.Connection, saver: LedgerSaver, progress: Progress) -> Migrated:
    forms = {form for (form,) in connection.execute("SELECT type FROM checkpoints UNION SELECT type FROM writes")}
    if unreadable := sorted(map(str, forms.difference(_READABLE))):
        raise InvalidInputError(f"the database holds pickled or encrypted values ({', '.join(unreadable)})")
    has_path = any(column[1] == "task_path" for column in connection.execute("PRAGMA table_info(writes)"))
    at = "WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"
    path = "task_path" if has_path else "''"
    writes_at = f"SELECT task_id, {path}, idx, channel, type, value FROM writes {at} ORDER BY 1, 2, 3"
    checkpoint_at = f"SELECT parent_checkpoint_id, metadata, type, checkpoint FROM checkpoints {at}"
    keys = connection.execute(
        "SELECT thread_id, checkpoint_ns, checkpoint_id FROM checkpoints ORDER BY 1, 3"
    ).fetchall()
    read, migrated = _reader(), Migrated()

    for name, own_keys in groupby(keys, lambda key: key[0]):
        before = migrated.checkpoints + migrated.writes
        with saver.thread(name) as thread:
            for key in own_keys:
                _, namespace, identifier = key
                address = namespace_hash(namespace), identifier
                if thread.timeline.get(address):
                    migrated.present += 1
                else:
                    parent, metadata, *stored = connection.execute(checkpoint_at, key).fetchone()
                    with _reading(key):
                        checkpoint, metadata = read(tuple(stored)), {**json.loads(metadata or "{}")}
                        if checkpoint["id"] != identifier:
                            raise ValueError(f"it calls itself {checkpoint['id']}")
                    thread.put(saver.codec, namespace, parent, checkpoint, cast(CheckpointMetadata, metadata))
                    migrated.checkpoints += 1
                known = effective_writes(thread.timeline, address)
                rows = [row for row in connection.execute(writes_at, key) if (row[0], row[2]) not in known]
                for (task, task_path), own_rows in groupby(rows, lambda row: row[:2]):
                    with _reading(key):
                        writes = [(row[2], row[3], read(row[4:])) for row in own_rows]
                    thread.put_writes(saver.codec, namespace, identifier, task, task_path, writes, time_unknown=True)
                migrated.writes += len(rows)
                progress(migrated.checkpoints + migrated.present, len(keys))
        migrated.threads += migrated.checkpoints + migrated.writes > before
    return migrated
