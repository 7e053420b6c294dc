"""Which tasks carry some baggage values."""

from collections import defaultdict
from collections.abc import Iterable

from blobstore.sql import Session
from ledger.log import keys
from ledger.log.ids import TaskId
from ledger.log.rows import TaskRow
from ledger.log.state import LogState
from ledger.maintenance.references import EventReader
from ledger.store.baggage import baggage_entries, baggage_term
from ledger.store.local import log_of
from ledger.store.storage import Storage
from ledger.values import token_ids


def secret_since(state: LogState) -> int:
    """Return the log index from which baggage was hashed with the present secret: 0, unless one was lost."""
    return keys.secret_since((declared.at, declared.event) for declared in state.keys)


class TasksWithBaggage:
    """Says which of some baggage terms a task has. It reads each index entry once for all tasks."""

    def __init__(self, terms: Iterable[int] = ()) -> None:
        self._terms = set(terms)
        self._indexed = 0
        self._by_number = defaultdict[int, set[int]](set)
        self._by_uuid = defaultdict[TaskId, set[int]](set)
        self.unreadable: set[TaskId] = set()
        """Tasks with baggage that was masked with a lost secret, and so cannot be matched."""

    def terms_of(self, task: TaskRow) -> set[int]:
        return self._by_number.get(task.id, set()) | self._by_uuid.get(task.uuid, set())

    def numbers(self, session: Session) -> set[int]:
        """Inside `Log.query`, return the tasks that have any of the values."""
        earlier = session.execute_in("SELECT id FROM tasks WHERE uuid IN (?)", self._by_uuid)
        return {*self._by_number, *(number for (number,) in earlier)}

    def catch_up(self, session: Session, state: LogState) -> None:
        if not self._terms:
            return
        query = (
            "SELECT DISTINCT n.task, x.term FROM terms x CROSS JOIN nodes n "
            "WHERE n.seq = x.seq AND x.seq >= ? AND x.term IN (?)"
        )
        found = session.execute_in(query, self._terms, [self._indexed])
        if recent := [(term, seq) for term, seq in state.index.terms if term in self._terms]:
            owners = {seq: task for task, events in state.index.task_events.items() for seq in events}
            found += [(owners[seq], term) for term, seq in recent if seq in owners]
        for task, term in found:
            self._by_number[task].add(term)
        self._indexed = state.indexed

    async def read_earlier(self, storage: Storage) -> None:
        """The index cannot match what was hashed with a secret since lost, so read that baggage itself."""
        log = log_of(storage)
        stop = await log.read(lambda _: secret_since(log.state)) if self._terms else 0
        if not stop:
            return
        keyed = storage.keyed_hash
        async for page in EventReader(log).pages(log.blobs, stop):
            baggage = {(e.task, e.blobs["baggage"]) for e in page if "baggage" in e.blobs}
            stored = await log.blobs.get_many({digest for _, digest in baggage})
            for task, digest in baggage:
                if found := self._terms & {baggage_term(keyed(entry)) for entry in baggage_entries(stored[digest])}:
                    self._by_uuid[task] |= found
                if token_ids(stored[digest]):
                    self.unreadable.add(task)
