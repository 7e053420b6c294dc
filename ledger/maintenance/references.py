"""Reading the log in pages to find the blobs in use: what a collection keeps, and what erased tasks share."""

import sys
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from blobstore import BlobStore, Digest
from blobstore.compaction import Roots
from blobstore.scratch import scratch_tables
from blobstore.sql import Session, Table
from ledger.errors import IntegrityError
from ledger.files.tree import reachable
from ledger.log import segments
from ledger.log.events import CallEvent, Event, Logged, TaskStarted, decode_event
from ledger.log.ids import TaskId, format_id
from ledger.log.log import PAGE, Log
from ledger.maintenance.identifying import SharedValues

_REMEMBERED_FOLDERS = 200_000
_EXAMPLES = 5
_SIEVE_MASK = 2**22 - 1
_ERASED = Table("erased", {"key": "bytes"})


async def pages_of(log: Log, task: TaskId, *, start: int = 0, length: int = PAGE) -> AsyncIterator[list[Logged]]:
    """Yield the events from log index `start` on. From 0, none can be left out unnoticed."""
    last, position = start - 1, None if start else 0

    def page(session: Session) -> list[Logged]:
        row = log.state.index.task(session, task)
        return log.task_page(session, row, last, position, length) if row else []

    while found := await log.read(page):
        last, position = found[-1].seq, found[-1].event.position + 1
        yield found


class EventReader:
    """Reads the log once, and then what has been added since.

    Checking it against the signed tree takes half of the time, and is needed before anything is removed.
    """

    def __init__(self, log: Log, *, checked: bool = True) -> None:
        self._log, self._checked = log, checked
        self._read = 0

    async def pages(self, store: BlobStore, end: int = sys.maxsize) -> AsyncIterator[list[Event]]:
        log = self._log

        def page(session: Session) -> tuple[int, bool, list[Event]]:
            log.state.refresh(session)
            log.guard.check_trust()
            start, last = self._read, min(log.state.size, end)
            stop = min(start + PAGE, last)
            if self._checked:
                entries: Iterable[bytes] = log.state.entries(session, range(start, stop)).values()
            else:
                entries = segments.read_ranges(session, [start], stop - start)[start]
            return stop, stop == last, [decode_event(entry) for entry in entries if not segments.is_erased(entry)]

        is_last = False
        while not is_last:
            stop, is_last, events = await store.database.read(page)
            yield events
            self._read = stop


async def files_of(store: BlobStore, events: Sequence[Event], folders: set[Digest]) -> AsyncIterator[list[Digest]]:
    """Yield the blobs of these events' snapshots, outside the `folders` that were walked before."""
    for root in [event.blobs["snapshot"] for event in events if "snapshot" in event.blobs]:
        if root not in folders:
            async for digests in reachable(store, root, folders):
                yield digests
            if len(folders) > _REMEMBERED_FOLDERS:
                folders.clear()


class LogRoots:
    """A `RootFinder`. Events after `recent_since` count as recent, and those of the `ignored` tasks not at all."""

    def __init__(self, log: Log, recent_since: int = 0, ignored: Collection[TaskId] = ()) -> None:
        self._events, self._recent_since, self._ignored = EventReader(log), recent_since, ignored
        self._folders: dict[bool, set[Digest]] = {False: set(), True: set()}

    async def __call__(self, store: BlobStore) -> AsyncIterator[Roots]:
        since, ignored = self._recent_since, self._ignored
        async for page in self._events.pages(store):
            for recent, folders in self._folders.items():
                events = [event for event in page if (event.time >= since) is recent and event.task not in ignored]
                async for digests in files_of(store, events, folders):
                    yield Roots(digests, recent)
                groups = {digest: hash(event.task) for event in events for digest in event.blobs.values()}
                yield Roots(groups, recent, groups)


@dataclass
class Holder:
    """A task that stays, and has something of an erased one."""

    task_id: str
    """Masked."""
    id: str
    shared: int = 0
    """How often it refers to a value or file that could identify an erased task."""
    digests: list[str] = field(default_factory=list)
    """A few of those, for `cat`."""
    uses: int = 0
    """How often it consumed the output of an erased node."""


class _ErasedKeys:
    """The blobs and nodes of the tasks being erased. A filter in memory saves a query for most other keys."""

    def __init__(self, scratch: Session) -> None:
        self._scratch, self._sieve = scratch, bytearray(_SIEVE_MASK + 1)

    def add(self, keys: Collection[bytes]) -> None:
        self._scratch.put(_ERASED, [(key,) for key in keys])
        for key in keys:
            self._sieve[hash(key) & _SIEVE_MASK] = 1

    def among(self, keys: Iterable[bytes]) -> set[bytes]:
        sieve = self._sieve
        likely = {key for key in keys if sieve[hash(key) & _SIEVE_MASK]}
        return {key for (key,) in self._scratch.execute_in("SELECT key FROM erased WHERE key IN (?)", likely)}


async def find_holders(log: Log, tasks: Collection[TaskId]) -> tuple[list[Holder], list[Digest]]:
    """Find the other tasks that used these tasks' nodes, or share a blob that could identify them.

    Also return the shared blobs that are too common for that.

    This reads the whole log, unchecked: the collection that follows an erasure checks it, before there is a receipt.
    """
    holders: dict[TaskId, Holder] = {}

    def holder(task: TaskId) -> Holder:
        return holders.setdefault(task, Holder("", format_id(task)))

    ((count,),) = await log.query(lambda session: session.execute("SELECT count(name) FROM tasks"))
    values = SharedValues(log.blobs, count)
    with scratch_tables(_ERASED) as scratch:
        erased = _ErasedKeys(scratch)
        await _note_contents(log, tasks, erased)
        folders: dict[TaskId, set[Digest]] = {}
        async for page in EventReader(log, checked=False).pages(log.blobs):
            events = [event for event in page if event.task not in tasks]
            shared = erased.among([digest for event in events for digest in event.blobs.values()])
            for event in [event for event in events if shared or "snapshot" in event.blobs]:
                found = [(d, role) for role, d in event.blobs.items() if d in shared and role != "snapshot"]
                if root := event.blobs.get("snapshot"):
                    try:
                        async for digests in reachable(log.blobs, root, folders.setdefault(event.task, set())):
                            found += [(Digest(digest), "file") for digest in erased.among(digests)]
                    except IntegrityError:
                        if await log.read(lambda session, task=event.task: log.state.index.task(session, task)):  # type: ignore[misc]
                            raise
                for digest, role in found:
                    await values.add(event.task, digest, role)
            if used := erased.among([node for event in events for node in getattr(event.body, "uses", ())]):
                for event in events:
                    if count := len(used.intersection(getattr(event.body, "uses", ()))):
                        holder(event.task).uses += count
            if sum(map(len, folders.values())) > _REMEMBERED_FOLDERS:
                folders.clear()

    for digest, task, count in values.identifying():
        entry = holder(task)
        entry.shared += count
        entry.digests = [*entry.digests, digest.hex()][:_EXAMPLES]

    def named(session: Session) -> list[Holder]:
        for task, entry in holders.items():
            row = log.state.index.task(session, task)
            entry.task_id = (row.name or "") if row else ""
        return [entry for entry in holders.values() if entry.task_id]

    return await log.read(named), values.common


async def _note_contents(log: Log, tasks: Collection[TaskId], erased: _ErasedKeys) -> None:
    folders: set[Digest] = set()
    for task in tasks:
        async for page in pages_of(log, task):
            events = [event for _, event in page]
            erased.add({event.body.id for event in events if isinstance(event.body, CallEvent)})
            erased.add({event.body.root for event in events if isinstance(event.body, TaskStarted)})
            erased.add({digest for event in events for digest in event.blobs.values()})
            # Damage to a task must not stand in the way of erasing it.
            with suppress(IntegrityError):
                async for digests in files_of(log.blobs, events, folders):
                    erased.add(set(digests))
