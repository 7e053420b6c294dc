"""What this machine remembers about a task's files, to save work. All of it can be deleted at any time.

It holds numbers and digests, never a name or a file's content. It is kept by task, and names only blobs that
the task refers to: those are not collected while the task exists, and an erased task's UUID is never used again.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from uuid import UUID

import msgspec
from blake3 import blake3

from blobstore import digest_of
from blobstore.blob import DIGEST_SIZE
from ledger.log.ids import parse_id

T = TypeVar("T")


def short_hash(name: bytes) -> bytes:
    """Hash a name, so that the cache need not hold the name itself."""
    return blake3(name).digest(12)


def cached_tasks(home: Path) -> list[UUID]:
    """List the tasks, of any ledger, that have a cache in this home."""
    return [UUID(bytes=task) for folder in (home / "cache").glob("*") if (task := parse_id(folder.name))]


class TaskCache:
    """Small files that are not synced. One that is damaged or cannot be written just counts as absent."""

    def __init__(self, home: Path, task: UUID) -> None:
        self._folder = home / "cache" / str(task)

    def load(self, kind: str, key: bytes, shape: type[T]) -> T | None:
        with suppress(OSError, msgspec.DecodeError):
            stored = self._file(kind, key).read_bytes()
            if digest_of(body := stored[DIGEST_SIZE:]) == stored[:DIGEST_SIZE]:
                return msgspec.msgpack.decode(body, type=shape)
        return None

    def save(self, kind: str, key: bytes, value: object) -> None:
        body = msgspec.msgpack.encode(value)
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            # In place, because ext4 flushes a file that is truncated or renamed over; the digest catches a torn one.
            with open(os.open(self._file(kind, key), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(digest_of(body) + body)
                file.truncate()

    def drop(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._folder)

    def _file(self, kind: str, key: bytes) -> Path:
        return self._folder / f"{kind}-{short_hash(key).hex()}"


def cache_across_tasks(home: Path) -> TaskCache:
    """What spans tasks. All ledgers share its folder, so that an erasure also drops it for one that was moved."""
    return TaskCache(home, UUID(int=0))
