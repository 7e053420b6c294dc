"""Reading the checked events of one task or stream a page at a time."""

from collections.abc import AsyncIterator

from blobstore.sql import Session
from ledger.log.events import Logged
from ledger.log.ids import TaskId
from ledger.log.log import PAGE, Log


async def pages_of(log: Log, task: TaskId, *, start: int = 0, length: int = PAGE) -> AsyncIterator[list[Logged]]:
    """Yield the events from log index `start` on. From 0, none can be left out unnoticed."""
    last, position = start - 1, None if start else 0

    def page(session: Session) -> list[Logged]:
        row = log.state.index.task(session, task)
        return log.task_page(session, row, last, position, length) if row else []

    while found := await log.read(page):
        last, position = found[-1].seq, found[-1].event.position + 1
        yield found
