"""Showing an admin the original of a masked value, and the permanent record of each time that was done."""

from dataclasses import dataclass
from datetime import datetime

from ledger.api.tokens import Token
from ledger.errors import InvalidInputError, NotFoundError
from ledger.log.ids import ACCESS, format_id
from ledger.log.notes import ValueRevealed, note_in
from ledger.store.storage import Storage
from ledger.tasks.task import Task
from ledger.times import moment
from ledger.values import token_ids


@dataclass(frozen=True)
class Reveal:
    time: datetime
    token_id: str
    token_name: str
    task: str
    """The task's UUID. Its id is left out, because this record outlives an erasure."""
    mask: str
    """The hex digits that end the `[masked:…]` text."""


async def reveal(token: Token, task: Task, masked: str) -> str:
    """Return the original of one `[masked:…]` text of a task."""
    token.require("admin")
    masks = token_ids(masked.encode(errors="replace"))
    if len(masks) != 1:
        raise InvalidInputError("give one masked value as it is shown, such as [masked:email:0123456789abcdef0123]")
    task.storage.require_keys()
    await task.tree()
    original = (await task.originals()).get(mask := masks.pop())
    if original is None:
        raise NotFoundError(f"task {task.name} has no such masked value")
    # The record first: if it cannot be written, nothing is shown.
    await task.storage.note(ACCESS, ValueRevealed(token.id, token.name, format_id(task.id), mask))
    return original.decode(errors="backslashreplace")


async def list_reveals(storage: Storage) -> list[Reveal]:
    return [
        Reveal(moment(event.time), note.by, note.name, note.task, note.mask)
        for _, event in await storage.task_events(ACCESS) or ()
        if isinstance(note := note_in(event.body), ValueRevealed)
    ]
