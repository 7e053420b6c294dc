"""Reading the checked events of one task or stream a page at a time."""

from collections.abc import AsyncIterator

from blobstore.sql import Session
from ledger.errors import IntegrityError
from ledger.log import Log, Logged
from ledger.log.ids import TaskId, format_id
from ledger.log.log import PAGE


async def pages_of(log: Log, task: TaskId, *, start: int = 0, length: int = PAGE) -> AsyncIterator[list[Logged]]:
    """Yield the events from log index `start` on. From 0, none can be left out unnoticed."""
    last, position = start - 1, None if start else 0

    def page(session: Session) -> list[Logged]:
        row = log.state.index.task(session, task)
        if row is None:
            return []
        found = log.events_at(session, log.state.index.events_of(session, row.id, last, length))
        first = position if position is not None else found[0].event.position if found else row.events
        expected = [(task, place) for place in range(first, min(first + length, row.events))]
        if [(event.task, event.position) for _, event in found] != expected:
            raise IntegrityError(f"events of task {row.name or format_id(task)} are missing; run `nodeledger verify`")
        return found

    while found := await log.read(page):
        last, position = found[-1].seq, found[-1].event.position + 1
        yield found
