"""What a ledger knows of its own copying: which of the places that hold its history may extend it.

`SeenCheckpoints` knows only what one machine has done. This travels with the storage, so every host learns it.
It guards against mistakes, and is not signed: whoever could misuse it needs the key anyway.
"""

from typing import Literal

from msgspec import Struct

from blobstore.sql import Session, write_settings
from blobstore.sql.settings import read_setting
from ledger.errors import AdoptionRequiredError


class CopyStatus(Struct):
    origin: str
    """An adoption brings a new origin, to which this no longer applies."""
    role: Literal["copy", "retired", "successor"]
    place: str
    """Of a copy, its source. Otherwise, the location that was handed the right to write."""
    earlier: list[str] = []
    """The locations that have given that right up."""


def read_copy_status(session: Session, origin: str) -> CopyStatus | None:
    status: CopyStatus | None = read_setting(session, "standing", CopyStatus | None)
    return status if status and status.origin == origin else None


def write_copy_status(session: Session, status: CopyStatus) -> None:
    write_settings(session, standing=status)


def predecessors(session: Session, origin: str, location: str) -> list[str]:
    """Return the locations that handed the right to write on to this one. Raise if it is known not to have it."""
    status = read_copy_status(session, origin)
    if status is None:
        return []
    if status.role == "retired":
        raise AdoptionRequiredError(
            f"this ledger was handed over to {status.place}: write there. If the hand-over was interrupted, "
            "run it again. To carry on here as a separate ledger, run `nodeledger adopt`"
        )
    if status.role == "copy":
        raise AdoptionRequiredError(
            f"this ledger is a copy of {status.place}. To move the ledger here, run `nodeledger copy --hand-over`. "
            "To restore from it, or carry it on as a separate ledger, run `nodeledger adopt`, which records the break"
        )
    return status.earlier if status.place == location else []
