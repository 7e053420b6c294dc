"""Checkpoints from outside, and proofs that the log extends them."""

from base64 import b64encode

from blobstore.sql import Session
from ledger.errors import IntegrityError, InvalidInputError
from ledger.log.log import Log
from ledger.log.signed_notes import Checkpoint, InvalidNoteError, as_signed, open_checkpoint, unchecked_checkpoint


def given_checkpoint(text: str) -> str:
    """Return a saved checkpoint as it was signed, and refuse what is no checkpoint at all."""
    note = as_signed(text)
    try:
        unchecked_checkpoint(note)
    except InvalidNoteError as error:
        raise InvalidInputError(str(error)) from None
    return note


def extended_checkpoint(log: Log, session: Session, text: str) -> Checkpoint:
    """Inside `Log.read`, return a checkpoint from outside, or raise unless the log extends it."""
    old = open_checkpoint(given_checkpoint(text), [declared.key for declared in log.state.keys])
    if not log.state.extends(session, old):
        raise IntegrityError(f"the log, of {log.state.size} events, does not extend that checkpoint of {old.size}")
    return old


def consistency_proof(log: Log, session: Session, text: str) -> str:
    """Inside `Log.read`, return the body of a C2SP tlog-witness `add-checkpoint` request."""
    old = extended_checkpoint(log, session, text)
    hashes = "".join(f"{b64encode(value).decode()}\n" for value in log.state.prove_consistency(session, old.size))
    return f"old {old.size}\n{hashes}\n{log.state.note}"
