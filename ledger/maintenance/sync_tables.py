"""Making one table, or one set of packs, equal to another. What is already equal is not sent again."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import anyio

from blobstore import PackBackend
from blobstore.catalog import FRAMES
from blobstore.sql import Database, Session, Table
from ledger.log.segments import SEGMENTS

_PAGE = 256
_BYTES_AT_ONCE = 16 * 2**20
_PACKS_AT_ONCE = 4
_END = 2**62


class SyncedTable(NamedTuple):
    table: Table
    summary: str
    """Columns that differ whenever the rows do: the key, the size of what is left out, and then others."""


BLOBS = SyncedTable(FRAMES, "id, coalesce(length(body), 0), pack, at, length, header")
EVENTS = SyncedTable(SEGMENTS, "stop, coalesce(length(entries), 0), signature, checks")


def sync_page(
    snapshot: Database, destination: Session, synced: SyncedTable, after: int
) -> tuple[int | None, list[int]]:
    """Block while one page of rows, after the key `after`, is made equal to that of the frozen `snapshot`.

    Return the key to go on after, which is None at the end of the table, and the keys that were written.
    """
    table, (key,) = synced.table, synced.table.key
    head = f"SELECT {synced.summary} FROM {table.name} WHERE {key} > ?"
    with snapshot.transaction(write=False) as source:
        wanted = source.execute(f"{head} ORDER BY {key} LIMIT {_PAGE}", (after,))
    last = wanted[-1][0] if len(wanted) == _PAGE else None
    present = {row[0]: row for row in destination.execute(f"{head} AND {key} <= ?", (after, last or _END))}
    sizes = {row[0]: row[1] for row in wanted if present.pop(row[0], None) != row}
    destination.execute_in(f"DELETE FROM {table.name} WHERE {key} IN (?)", present)
    for keys in _bounded(sizes):
        with snapshot.transaction(write=False) as source:
            rows = source.execute_in(f"SELECT * FROM {table.name} WHERE {key} IN (?)", keys)
        destination.put(table, rows)
    return last, list(sizes)


def sync_table(snapshot: Database, destination: Session, synced: SyncedTable) -> list[int]:
    """Sync a whole table in one transaction. Return the keys of the rows that were written."""
    written = []
    after: int | None = -1
    while after is not None:
        after, keys = sync_page(snapshot, destination, synced, after)
        written += keys
    return written


def _bounded(sizes: dict[int, int]) -> Iterator[list[int]]:
    keys, total = [], 0
    for key, size in sizes.items():
        keys.append(key)
        total += size
        if total >= _BYTES_AT_ONCE:
            yield keys
            keys, total = [], 0
    if keys:
        yield keys


def packs_in_use(session: Session) -> set[str]:
    return {name for (name,) in session.execute("SELECT DISTINCT pack FROM frames WHERE pack IS NOT NULL")}


async def copy_packs(
    source: PackBackend, destination: PackBackend, names: Collection[str], copied: Callable[[str], None]
) -> None:
    """Copy packs, a few at a time. A pack is immutable and appears whole, so one that has arrived is done."""
    waiting = sorted(names)
    failures: list[Exception] = []

    async def work() -> None:
        while waiting and not failures:
            name = waiting.pop()
            try:
                await destination.write(name, await source.read(name))
                copied(name)
            except Exception as error:  # Raised below as itself, and not in a group.
                failures.append(error)

    async with anyio.create_task_group() as group:
        for _ in range(_PACKS_AT_ONCE):
            group.start_soon(work)
    if failures:
        raise failures[0]
