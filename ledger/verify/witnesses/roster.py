"""A ledger's witnesses, which are notes in its log, and the newest cosignature of each, which is a setting.

A cosignature cannot be an event: it would lengthen the log, which could then never be vouched for to its end.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from blobstore.sql import Session, write_settings
from blobstore.sql.settings import read_setting
from ledger.errors import IntegrityError
from ledger.log.cosignatures import Cosigned, open_cosigned, witness_key
from ledger.log.ids import WITNESSES
from ledger.log.notes import WitnessAdded, WitnessRemoved, note_in
from ledger.log.state import LogState
from ledger.times import moment

MAX_WITNESSES = 32


@dataclass(frozen=True)
class Witness:
    """A third party that cosigns the ledger's checkpoints."""

    url: str
    key: str
    events: int = 0
    """How many events its newest cosignature covers."""
    time: datetime | None = None
    """When it made that cosignature."""
    error: str | None = None
    """Why the checkpoint that was just sent was not cosigned."""


def witness_urls(session: Session, state: LogState, size: int | None = None) -> dict[str, str]:
    """Map the key of each witness to its URL, now or when the log had this size. The state must be up to date."""
    urls: dict[str, str] = {}
    stream = state.index.task(session, WITNESSES)
    for index, event in state.events_at(session, state.index.events_of(session, stream.id)) if stream else ():
        if size is not None and index >= size:
            break
        note = note_in(event.body)
        if isinstance(note, WitnessAdded):
            urls[note.key] = note.url
        elif isinstance(note, WitnessRemoved):
            urls.pop(note.key, None)
    return urls


def cosigned_notes(session: Session) -> dict[str, str]:
    """Map the key of each witness, past or present, to the newest checkpoint that it cosigned. Unchecked."""
    notes: dict[str, str] = read_setting(session, "cosigned", dict[str, str], {})
    return notes


def newest_cosigned(session: Session, key: str) -> Cosigned | None:
    with suppress(KeyError, IntegrityError):  # `verify` reports a damaged one, and the next one replaces it.
        return open_cosigned(cosigned_notes(session)[key], witness_key(key))
    return None


def cosigned_urls(session: Session, state: LogState, keys: Iterable[str]) -> dict[str, str | None]:
    """Find each witness's URL in the events that it cosigned: whoever rewrote the later ones could name any other."""
    newest = {key: newest_cosigned(session, key) for key in keys}
    return {key: witness_urls(session, state, last.checkpoint.size).get(key) for key, last in newest.items() if last}


def keep_cosigned(cosigned: Cosigned, note: str, session: Session) -> None:
    """Store a checked note, unless another process has stored a later one meanwhile."""
    key = str(cosigned.witness)
    old = newest_cosigned(session, key)
    if old is None or (old.checkpoint.size, old.time) < (cosigned.checkpoint.size, cosigned.time):
        write_settings(session, cosigned={**cosigned_notes(session), key: note})


def list_witnesses(state: LogState, session: Session) -> list[Witness]:
    return [
        Witness(url, key, last.checkpoint.size, moment(last.time * 1_000_000))
        if (last := newest_cosigned(session, key))
        else Witness(url, key)
        for key, url in witness_urls(session, state).items()
    ]
