"""Legal holds and the retention policy: notes in a stream of the log, so that each change is signed and stays."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import json

from blobstore.sql import Session
from ledger.audit.upkeep.paging import pages_of
from ledger.errors import InvalidInputError, LedgerError, LimitError
from ledger.log import Draft, Log
from ledger.log.events import Noted, new_event
from ledger.log.ids import POLICIES, format_id
from ledger.log.index import Index, TaskRow
from ledger.projections.search import moment
from ledger.trace.storage import Storage

MAX_REASON = 2000


class LegalHoldError(LedgerError):
    """The task is under a legal hold, so nothing of it was erased."""


@dataclass(frozen=True)
class Hold:
    id: str
    task_id: str | None
    """Masked. None if the hold is by baggage."""
    task: str | None
    """The task's UUID."""
    baggage_keys: list[str]
    """The values are kept only as keyed hashes."""
    reason: str
    placed_at: datetime
    released_at: datetime | None = None


class _Placed(NamedTuple):
    facts: dict[str, Any]
    time: int


@dataclass
class Policies:
    """The stream, folded."""

    events: int = 0
    retention: int | None = None
    """Seconds that a task is kept after its last event."""
    placed: dict[str, _Placed] = field(default_factory=dict)
    released: dict[str, int] = field(default_factory=dict)

    def is_current(self, session: Session, index: Index) -> bool:
        row = index.task(session, POLICIES)
        return (row.events if row else 0) == self.events

    def holds_on(self, session: Session, index: Index, task: TaskRow) -> list[str]:
        """Return the ids of the holds that cover a task. A hold on a name covers each tree of that name."""
        return [
            identifier
            for identifier, (facts, _) in self.placed.items()
            if identifier not in self.released
            and (
                has_terms(session, index, task, facts["terms"])
                if "terms" in facts
                else facts["task"] == format_id(task.uuid) or facts["alias"] == (task.alias or b"").hex()
            )
        ]


def has_terms(session: Session, index: Index, task: TaskRow, terms: Sequence[int]) -> bool:
    """Say whether each baggage value is on the task or on one of its nodes."""
    query = "SELECT 1 FROM task_events e CROSS JOIN terms x WHERE e.task = ? AND x.term = ? AND x.seq = e.seq LIMIT 1"
    recent = index.task_events.get(task.id, ())
    return all(
        any((term, seq) in index.terms for seq in recent) or session.execute(query, (task.id, term)) for term in terms
    )


def baggage_terms(storage: Storage, baggage: Mapping[str, Any]) -> list[int]:
    """Values that are not text match as JSON spells them, which is how they were indexed."""
    if not isinstance(baggage, Mapping) or not baggage:
        raise InvalidInputError(f"baggage must map at least one key to a value, not {baggage!r}")
    for path, value in baggage.items():
        if not isinstance(path, str) or not isinstance(value, str | int | float):
            raise InvalidInputError(f"baggage matches one text or number at a dotted path, not {path!r}: {value!r}")
        if isinstance(value, str) and "[masked:" in value:
            raise InvalidInputError(f"give the real value of {path}, not the token that stands for it")
    return [
        storage.baggage_term(path, value if isinstance(value, str) else json.encode(value).decode())
        for path, value in baggage.items()
    ]


async def read_policies(log: Log) -> Policies:
    policies = Policies()
    async for page in pages_of(log, POLICIES):
        for _, event in page:
            policies.events += 1
            note = event.body
            if not isinstance(note, Noted):
                continue
            if note.topic == "hold":
                policies.placed[note.facts["id"]] = _Placed(note.facts, event.time)
            elif note.topic == "release":
                policies.released.setdefault(note.facts["id"], event.time)
            elif note.topic == "retention":
                policies.retention = note.facts["seconds"]
    return policies


async def list_holds(log: Log, *, released: bool = False) -> list[Hold]:
    policies = await read_policies(log)

    def describe(session: Session, identifier: str, facts: dict[str, Any], time: int) -> Hold:
        row = log.state.index.task_named(session, bytes.fromhex(facts["alias"])) if "alias" in facts else None
        ended = moment(policies.released[identifier]) if identifier in policies.released else None
        name, keys = row.name if row else None, facts.get("keys", [])
        return Hold(identifier, name, facts.get("task"), keys, facts["reason"], moment(time), ended)

    wanted = {key: placed for key, placed in policies.placed.items() if released or key not in policies.released}
    return await log.read(lambda session: [describe(session, key, *placed) for key, placed in wanted.items()])


async def place_hold(storage: Storage, task: TaskRow | None, baggage: Mapping[str, Any] | None, reason: str) -> Hold:
    if len(reason) > MAX_REASON:
        raise LimitError(f"a reason has {len(reason)} characters and the limit is {MAX_REASON}")
    log = storage.log
    # A stream cannot be erased, so it gets masked text, and hashes in place of names and values.
    facts: dict[str, Any] = {"id": os.urandom(4).hex(), "reason": storage.masker.label(reason, {})}
    if task:
        facts |= {"task": format_id(task.uuid), "alias": (task.alias or b"").hex()}
    else:
        facts["terms"] = baggage_terms(storage, baggage or {})
        facts["keys"] = [storage.masker.label(path, {}) for path in baggage or {}]

    def still_there(session: Session) -> bool:
        if task and log.state.index.task(session, task.uuid) is None:
            raise InvalidInputError(f"task {task.name} was erased before the hold could be placed")
        return True

    await log.writer.append(Draft([new_event(POLICIES, Noted("hold", facts))], decide=still_there))
    return await _hold(log, facts["id"])


async def release_hold(log: Log, identifier: str) -> Hold:
    if (await _hold(log, identifier)).released_at is None:
        await log.writer.append(Draft([new_event(POLICIES, Noted("release", {"id": identifier}))]))
    return await _hold(log, identifier)


async def set_retention(log: Log, seconds: int | None) -> None:
    await log.writer.append(Draft([new_event(POLICIES, Noted("retention", {"seconds": seconds}))]))


async def _hold(log: Log, identifier: str) -> Hold:
    for hold in await list_holds(log, released=True):
        if hold.id == identifier:
            return hold
    raise InvalidInputError(f"there is no hold {identifier!r}; `nodeledger hold` lists them")
