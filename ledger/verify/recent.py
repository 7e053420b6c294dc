"""Verifying only what was added since a checkpoint, in time that does not depend on what came before."""

from collections.abc import Collection
from functools import partial

from blobstore import BlobStore
from blobstore.progress import Progress
from blobstore.sql import Session
from ledger.errors import IntegrityError
from ledger.log import segments
from ledger.log.events import Logged, decode_event
from ledger.log.ids import TaskId, format_id
from ledger.log.keys import DeclaredKey
from ledger.log.merkle import range_hash
from ledger.log.signed_notes import Checkpoint
from ledger.log.state import LogState
from ledger.verify.contents import ContentCheck
from ledger.verify.report import VerifyReport
from ledger.verify.trust import LedgerEvents, is_signed, report_damaged_signature

_PAGE = 2048


class RecentPass:
    """Checks the events from `start` on, by hashing each up to the signed root through the stored hashes."""

    def __init__(self, sizes: Collection[int], start: int) -> None:
        self.report = VerifyReport()
        self.roots: dict[int, bytes] = {}
        self.chain: list[DeclaredKey] = []
        self._sizes, self._start = sizes, start
        self._state, self._ledger = LogState(), LedgerEvents()

    async def run(self, store: BlobStore, progress: Progress | None) -> None:
        report, database = self.report, store.database
        contents = ContentCheck(store)
        try:
            await database.read(self._begin)
        except IntegrityError as error:
            report.add("event", str(error))
            return
        for start in range(self._start, report.events, _PAGE):
            stop = min(start + _PAGE, report.events)
            await contents.check(await database.read(partial(self._page, start, stop)))
            if progress:
                progress(stop - self._start, report.events - self._start)
        await database.read(lambda session: contents.report_to(report, partial(self._name, session)))
        self._ledger.judge(report, lambda seq: None, start=self._start)

    def _begin(self, session: Session) -> None:
        state, report = self._state, self.report
        state.refresh(session)
        self.chain = state.keys
        report.events, report.key, report.checkpoint = state.size, str(state.key), state.note
        self.roots = {size: self._root(session, size) for size in self._sizes if size <= state.size}

    def _root(self, session: Session, size: int) -> bytes:
        """Return the root that the signed tree had at this size, or nothing if the stored hashes do not prove one."""
        state = self._state
        root = range_hash(0, size, partial(state.subtree_hash, session))
        return root if state.extends(session, Checkpoint(state.key.name, size, root)) else b""

    def _page(self, start: int, stop: int, session: Session) -> list[Logged]:
        events = []
        try:
            for seq, entry in self._state.entries(session, range(start, stop)).items():
                if segments.is_erased(entry):
                    self._ledger.stubs.add(seq)
                else:
                    events.append(logged := Logged(seq, decode_event(entry)))
                    self._ledger.take(logged)
            sql = "SELECT stop, signature FROM segments WHERE stop > ? AND stop <= ? AND signature IS NOT NULL"
            for size, signature in session.execute(sql, (start, stop)):
                if not is_signed(self.chain, size, self._root(session, size), signature):
                    report_damaged_signature(self.report, size)
        except IntegrityError as error:
            self.report.add("event", f"among events {start} to {stop - 1}, {error}", start)
        return events

    def _name(self, session: Session, task: TaskId) -> str:
        row = self._state.index.task(session, task)
        return (row and row.name) or format_id(task)
