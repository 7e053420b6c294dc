"""Group commit: whatever is waiting goes into one transaction, with one signature and one sync."""

import asyncio
import os
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Literal

from blobstore import Blob, BlobStore
from blobstore.errors import CollectedError, UnavailableError
from blobstore.sql import Session, write_settings
from blobstore.sql.settings import read_setting
from ledger.errors import FileSystemStateError
from ledger.log import segments
from ledger.log.guard import SigningGuard
from ledger.log.keys import file_name
from ledger.log.sequencing import Draft, head_after, sequence
from ledger.log.signed_notes import Checkpoint, Signer
from ledger.log.state import LogState, create_tables

_EVENTS_PER_COMMIT = 4096
_RETRY_FOR = 60.0


class Writer:
    def __init__(self, blobs: BlobStore, state: LogState, guard: SigningGuard) -> None:
        self._blobs, self._database, self._state, self._guard = blobs, blobs.database, state, guard
        self._reset()
        _WRITERS.add(self)

    def _reset(self) -> None:
        self._waiting: deque[Draft] = deque()
        self._committing = threading.Lock()
        self._scheduled_on: asyncio.AbstractEventLoop | None = None

    def append(self, draft: Draft) -> "asyncio.Future[None]":
        """Queue the draft at once. The future resolves when it is durable.

        If the wait is cancelled, the draft is committed all the same. With `once`, sending it again adds nothing.
        """
        loop = asyncio.get_running_loop()
        waiter = draft.waiter = loop.create_future()
        self._waiting.append(draft)
        if self._scheduled_on is not loop:
            # Not at once: the other tasks that are ready to run should get into the same commit.
            self._scheduled_on = loop
            loop.call_soon(self._submit)
        return waiter

    def append_blocking(self, *drafts: Draft) -> None:
        """Commit on the calling thread. Each draft stands or falls alone; the first failure is raised."""
        self._waiting.extend(drafts)
        self.drain()
        for draft in drafts:
            if draft.error:
                raise draft.error

    def drain(self) -> None:
        """Block until every draft that was waiting has been committed or has failed."""
        with self._committing:
            last = self._waiting[-1] if self._waiting else None  # Only the holder of the lock takes drafts out.
            while last is not None and not last.done:
                batch: list[Draft] = []
                try:
                    self._commit_with_retries(batch)
                    _move_heads(batch, committed=True)
                except BaseException as error:
                    _move_heads(batch, committed=False)
                    interrupted = FileSystemStateError("the commit was interrupted, and may or may not have happened")
                    for draft in batch or self._take(batch):
                        draft.error = draft.error or (error if isinstance(error, Exception) else interrupted)
                    if not isinstance(error, Exception):
                        raise
                finally:
                    _wake(batch)

    def change_key(self, reason: Literal["created", "rotated", "adopted"], **settings: object) -> None:
        """Block while a new key is declared. To create a ledger that exists does nothing."""
        state = self._state
        with self._committing:
            with self._database.transaction(write=True) as session:
                if reason == "created":
                    if session.has_table(segments.SEGMENTS.name):
                        return
                    create_tables(session)
                else:
                    state.refresh(session)
                if reason == "rotated":
                    self._guard.clear_to_sign(session)
                event, signer = self._guard.declare(reason)
                write_settings(session, origin=signer.key.name, blob_owner=file_name(signer.key.name), **settings)
                if reason != "rotated":  # Only the ledger at this place may delete this origin's packs.
                    homes = read_setting(session, "pack_homes", dict[str, str], {})
                    write_settings(session, pack_homes={**homes, signer.key.name: self._database.location})
                self._blobs.catalog.invalidate()
                ((_, entry),) = sequence(session, state.index, Draft([event]))
                state.apply(session, event, entry)
                signed = self._guard.signed(self._store(session, signer))
            self._guard.committed(signed, new_key=True)

    def close(self) -> None:
        """Call it once the database is closed. Another thread may still be marking its commit."""
        with self._committing:
            self._guard.seen.close()

    def _submit(self) -> None:
        self._scheduled_on = None
        try:
            self._database.submit(self.drain)
        except FileSystemStateError:
            self.drain()  # The database is closed, so this only fails each draft.

    def _take(self, batch: list[Draft]) -> list[Draft]:
        events = 0
        while self._waiting and events < _EVENTS_PER_COMMIT:
            batch.append(self._waiting.popleft())
            events += len(batch[-1].events)
        return batch

    def _commit_with_retries(self, batch: list[Draft]) -> None:
        attempted: list[Checkpoint] = []
        deadline, pause = time.monotonic() + _RETRY_FOR, 0.05
        while True:
            try:
                return self._commit(batch, attempted)
            except UnavailableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(pause)
                pause = min(pause * 2, 2.0)

    def _commit(self, batch: list[Draft], attempted: list[Checkpoint]) -> None:
        state, guard = self._state, self._guard
        with self._database.transaction(write=True) as session:
            state.refresh(session)
            # A connection can break after its commit went through.
            if attempted and state.extends(session, attempted[-1]):
                return
            guard.clear_to_sign(session)
            blobs: list[Blob] = []
            appended = 0
            _move_heads(batch, committed=False)  # This may be a second attempt.
            # Taken only now, so that drafts that came while the lock was awaited join in.
            for draft in batch or self._take(batch):
                appended += self._admit(session, draft)
                if draft.added:
                    blobs += draft.blobs
            if not appended:
                return
            if blobs:
                self._blobs.catalog.add(session, blobs)
            checkpoint = self._store(session, guard.signer())
            attempted.append(checkpoint)
            signed = guard.signed(checkpoint)
            if state.wants_settling:
                state.settle(session)
            for draft in batch:
                if draft.after and draft.added:
                    draft.after(session)
        guard.committed(signed)

    def _admit(self, session: Session, draft: Draft) -> int:
        draft.error, draft.added = None, 0
        try:
            if draft.generation is not None:
                self._blobs.check_generation(session, draft.generation)
            draft.hang()
            if draft.decide and not draft.decide(session):
                return 0
            sequenced = sequence(session, self._state.index, draft)
        except Exception as error:
            # After a failure of storage the transaction may be gone, so nothing more can go into it.
            if isinstance(error, FileSystemStateError) and not isinstance(error, CollectedError):
                raise
            draft.error = error
            draft.unhang()
            return 0
        for event, entry in sequenced:
            self._state.apply(session, event, entry)
            if (node := head_after(event.body)) and (head := draft.heads.get(event.task)):
                head.admitted = node
        draft.added = len(sequenced)
        return draft.added

    def _store(self, session: Session, signer: Signer) -> Checkpoint:
        state = self._state
        entries, leaves = state.seal()
        checkpoint = state.checkpoint
        state.signature = signer.sign(checkpoint.text)
        segments.write(session, state.size - len(entries), entries, segments.checks_of(leaves), state.signature)
        return checkpoint


def _move_heads(batch: list[Draft], *, committed: bool) -> None:
    for draft in batch:
        for head in draft.heads.values():
            head.durable = head.admitted = head.admitted if committed else head.durable
        if not committed:
            draft.unhang()


def _wake(batch: list[Draft]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[Draft]] = {}
    for draft in batch:
        draft.done = True
        if draft.waiter is not None:
            by_loop.setdefault(draft.waiter.get_loop(), []).append(draft)
    for loop, drafts in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, drafts)


def _resolve(drafts: list[Draft]) -> None:
    for draft in drafts:
        waiter, draft.waiter = draft.waiter, None
        if waiter is not None and not waiter.done():
            if draft.error is None:
                waiter.set_result(None)
            else:
                waiter.set_exception(draft.error)


_WRITERS: weakref.WeakSet[Writer] = weakref.WeakSet()


def _leave_waiting_drafts_to_the_parent() -> None:
    for writer in _WRITERS:
        writer._reset()
        writer.close()  # A daemon closes what it inherits, and the descriptor would then be another file's.


os.register_at_fork(after_in_child=_leave_waiting_drafts_to_the_parent)
