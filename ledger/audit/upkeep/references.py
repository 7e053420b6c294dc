"""The blobs that the log's events refer to: the roots of a collection, and what an erasure leaves with other tasks."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from blobstore import BlobStore, Digest, digest_of
from blobstore.compaction import Roots
from blobstore.scratch import scratch_tables
from blobstore.sql import Session, Table
from ledger.audit.upkeep.paging import pages_of
from ledger.errors import IntegrityError
from ledger.log import Log, Logged
from ledger.log.events import Call, TaskStarted
from ledger.log.ids import TaskId, format_id
from ledger.log.log import PAGE
from ledger.workspace.reach import reachable
from ledger.workspace.tree import EMPTY

_REMEMBERED_FOLDERS = 200_000
_EXAMPLES = 5
_ERASED = Table("erased", {"key": "bytes"})
# These say nothing about anyone, and nearly every task has them.
_BLANK = {EMPTY, *map(digest_of, (b"", b"null", b"true", b"false", b'""', b"{}", b"[]"))}


class EventReader:
    """Reads the checked log once, and then what has been added since."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._read = 0

    async def pages(self, store: BlobStore) -> AsyncIterator[list[Logged]]:
        log = self._log

        def page(session: Session) -> tuple[int, int, list[Logged]]:
            log.state.refresh(session)
            log.custody.check_trust()
            stop = min(self._read + PAGE, log.state.size)
            return stop, log.state.size, log.events_at(session, range(self._read, stop))

        while True:
            stop, size, events = await store.database.read(page)
            yield events
            self._read = stop
            if stop == size:
                return


async def blobs_of(store: BlobStore, events: Sequence[Logged], folders: set[Digest]) -> AsyncIterator[list[Digest]]:
    """Yield the blobs of these events, and those of their files outside the `folders` that were walked before."""
    yield [digest for _, event in events for digest in event.blobs.values()]
    for _, event in events:
        if (root := event.blobs.get("snapshot")) and root not in folders:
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
        async for page in self._events.pages(store):
            by_age: dict[bool, list[Logged]] = {False: [], True: []}
            for logged in page:
                if logged.event.task not in self._ignored:
                    by_age[logged.event.time >= self._recent_since].append(logged)
            for recent, events in by_age.items():
                kin = {
                    digest: hash(e.task) for _, e in events for role, digest in e.blobs.items() if role != "snapshot"
                }
                async for digests in blobs_of(store, events, self._folders[recent]):
                    yield Roots(digests, recent, kin)


@dataclass
class Holder:
    """A task that stays, and has something of an erased one."""

    task_id: str
    """Masked."""
    id: str
    shared: int = 0
    """How often it refers to a value or file that an erased task also had."""
    digests: list[str] = field(default_factory=list)
    """A few of those, for `cat`."""
    uses: int = 0
    """How often it consumed the output of an erased node."""


async def find_holders(log: Log, tasks: Collection[TaskId]) -> list[Holder]:
    """Find the other tasks that share a blob with these, or used their nodes. This reads the whole log."""
    holders: dict[TaskId, Holder] = {}

    def holder(task: TaskId) -> Holder:
        return holders.setdefault(task, Holder("", format_id(task)))

    with scratch_tables(_ERASED) as scratch:

        def among_erased(keys: Collection[bytes]) -> set[bytes]:
            return {key for (key,) in scratch.execute_in("SELECT key FROM erased WHERE key IN (?)", keys)}

        await _note_contents(log, tasks, scratch)
        folders: dict[TaskId, set[Digest]] = {}
        async for page in EventReader(log).pages(log.blobs):
            events = [event for _, event in page if event.task not in tasks]
            shared = among_erased({digest for event in events for digest in event.blobs.values()})
            for event in events:
                found = [digest for role, digest in event.blobs.items() if digest in shared and role != "snapshot"]
                if root := event.blobs.get("snapshot"):
                    try:
                        async for digests in reachable(log.blobs, root, folders.setdefault(event.task, set())):
                            found += map(Digest, among_erased(digests))
                    except IntegrityError:
                        if await log.read(lambda session, task=event.task: log.state.index.task(session, task)):  # type: ignore[misc]
                            raise
                if found:
                    entry = holder(event.task)
                    entry.shared += len(found)
                    entry.digests = [*dict.fromkeys([*entry.digests, *(d.hex() for d in found)])][:_EXAMPLES]
                if isinstance(event.body, Call) and event.body.uses and (used := among_erased(event.body.uses)):
                    holder(event.task).uses += len(used)
            if sum(map(len, folders.values())) > _REMEMBERED_FOLDERS:
                folders.clear()

    def named(session: Session) -> list[Holder]:
        for task, entry in holders.items():
            row = log.state.index.task(session, task)
            entry.task_id = (row.name or "") if row else ""
        return [entry for entry in holders.values() if entry.task_id]

    return await log.read(named)


async def _note_contents(log: Log, tasks: Collection[TaskId], scratch: Session) -> None:
    folders: set[Digest] = set()
    for task in tasks:
        async for page in pages_of(log, task):
            bodies = [event.body for _, event in page]
            nodes = {body.id for body in bodies if isinstance(body, Call)}
            nodes |= {body.root for body in bodies if isinstance(body, TaskStarted)}
            scratch.put(_ERASED, [(node,) for node in nodes])
            # Damage to a task must not stand in the way of erasing it.
            with suppress(IntegrityError):
                async for digests in blobs_of(log.blobs, page, folders):
                    scratch.put(_ERASED, [(digest,) for digest in set(digests) - _BLANK])
