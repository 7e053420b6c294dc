"""Signed receipts for erasures: C2SP notes whose text is a heading and one line of JSON."""

from typing import Any

from msgspec import json

from blobstore.sql import Session
from ledger.errors import IntegrityError
from ledger.log.log import Log
from ledger.log.signed_notes import VerifierKey, as_signed, open_note

# An origin has no spaces, so no receipt can pass for a checkpoint.
_HEADING = "nodeledger erasure receipt 1\n"


async def sign_receipt(log: Log, facts: dict[str, Any]) -> str:
    """Sign the facts, and a checkpoint that covers the erasure's events."""

    def work(_: Session) -> str:
        statement = {"origin": log.state.key.name, **facts, "checkpoint": log.state.note}
        return log.guard.signer().note(f"{_HEADING}{json.encode(statement).decode()}\n")

    return await log.read(work)


def open_receipt(receipt: str, *keys: str) -> dict[str, Any]:
    """Return what a receipt states, or raise `IntegrityError` unless one of these verifier keys signed it."""
    text, _ = open_note(as_signed(receipt), [VerifierKey.parse(key) for key in keys])
    if not text.startswith(_HEADING):
        raise IntegrityError("that note is signed, but it is not an erasure receipt")
    return json.decode(text.removeprefix(_HEADING), type=dict[str, Any])
