"""Being a witness of other logs. The newest checkpoint of each is a setting of the witness's own ledger."""

import time
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from blobstore.sql import Session, write_settings
from blobstore.sql.settings import read_setting
from ledger.errors import InvalidInputError, LedgerError
from ledger.log import merkle
from ledger.log.cosignatures import AddCheckpoint, WitnessKey, cosign, origin_hash
from ledger.log.keys import endorsement_text
from ledger.log.log import Log
from ledger.log.signed_notes import (
    Checkpoint,
    InvalidNoteError,
    VerifierKey,
    open_note,
    signature_line,
    split_note,
    unchecked_checkpoint,
)

_MOST_KEY_CHANGES = 32


class CosigningRefusedError(LedgerError):
    """A witness does not cosign. `status` is the one that C2SP's tlog-witness gives for the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _WitnessedLog(Struct):
    note: str
    keys: list[str]
    """The key that the operator gave, and then each that it was rotated to. Only the last is trusted."""


def _witnessed_logs(session: Session) -> dict[str, _WitnessedLog]:
    logs: dict[str, _WitnessedLog] = read_setting(session, "witnessed", dict[str, _WitnessedLog], {})
    return logs


class Cosigner:
    """Cosigns, with this ledger's signing key, each checkpoint that extends the last one of its log."""

    def __init__(self, log: Log, keys: Iterable[str]) -> None:
        self._log = log
        self.log_keys = [VerifierKey.parse(key) for key in keys]

    async def key(self) -> WitnessKey:
        """Return the key that checks its cosignatures, or raise if it cannot make any."""
        await self._log.check_writable()
        return await self._log.read(lambda _: WitnessKey(self._log.state.key.name, self._log.state.key.public))

    async def add_checkpoint(self, body: str, key_changes: str = "") -> str:
        """Return a cosignature line once the checkpoint is durable, or raise `CosigningRefusedError`."""
        try:
            request = AddCheckpoint.parse(body)
            checkpoint = unchecked_checkpoint(request.note)
            split_note(request.note)
        except InvalidNoteError as error:
            raise CosigningRefusedError(400, str(error)) from None
        if all(key.name != checkpoint.origin for key in self.log_keys):
            raise CosigningRefusedError(404, "this witness does not know that log")
        work = partial(self._decide, request, checkpoint, key_changes)
        await self._log.read(work)  # Anyone may send a request, so a bad one must not cost writers the lock.

        def store(session: Session) -> str:
            self._log.state.refresh(session)
            witnessed = work(session)
            write_settings(session, witnessed={**_witnessed_logs(session), checkpoint.origin: witnessed})
            return self._cosign(session, witnessed.note)

        return await self._log.database.write(store)

    async def newest(self, hashed_origin: str) -> str:
        """Return a log's newest checkpoint. It is cosigned afresh, so that an old answer cannot pass for this one."""

        def work(session: Session) -> str:
            self._log.state.refresh(session)
            if witnessed := _witnessed_logs(session).get(origins[0]):
                return witnessed.note + self._cosign(session, witnessed.note)
            raise CosigningRefusedError(404, "this witness has cosigned nothing of that log")

        if not (origins := [key.name for key in self.log_keys if origin_hash(key.name) == hashed_origin]):
            raise CosigningRefusedError(404, "this witness does not know that log")
        return await self._log.read(work)

    def _cosign(self, session: Session, note: str) -> str:
        self._log.guard.clear_to_sign(session)  # A copy of the witness would not know what the original has cosigned.
        return cosign(self._log.guard.signer(), split_note(note)[0], int(time.time()))

    def _decide(self, request: AddCheckpoint, new: Checkpoint, key_changes: str, session: Session) -> _WitnessedLog:
        """Return what to remember of the log after this request, or raise."""
        last = _witnessed_logs(session).get(new.origin)
        given = [str(key) for key in self.log_keys if key.name == new.origin]
        chains = [_follow(last.keys if last and key in last.keys else [key], key_changes) for key in given]
        by_key = {VerifierKey.parse(chain[-1]): chain for chain in chains}
        try:
            text, key = open_note(request.note, by_key)
        except InvalidNoteError as error:
            raise CosigningRefusedError(403, str(error)) from None
        old = unchecked_checkpoint(last.note) if last else Checkpoint(new.origin, 0, merkle.EMPTY_ROOT)
        if request.old_size > new.size:
            raise CosigningRefusedError(400, "the old size is larger than the checkpoint's")
        if request.old_size != old.size:
            raise CosigningRefusedError(409, str(old.size))
        try:
            if old.size:
                merkle.check_consistency(request.proof, old.size, old.root, new.size, new.root)
            elif request.proof or (new.size == 0 and new != old):
                raise merkle.InvalidProofError("an empty tree has one root, and needs no proof")
        except merkle.InvalidProofError as error:
            raise CosigningRefusedError(422, str(error)) from None
        # Only the checked signature is kept: anyone could have added the others.
        signature = next(raw for *signer, raw in split_note(request.note)[1] if signer == [key.name, key.key_id])
        return _WitnessedLog(f"{text}\n{signature_line(key, signature)}", by_key[key])


def _follow(chain: list[str], key_changes: str) -> list[str]:
    """Extend a chain of keys by each change that the newest of them endorsed."""
    for change in key_changes.split(",")[:_MOST_KEY_CHANGES]:
        with suppress(ValueError, InvalidInputError):
            at, text, endorsement = change.split()
            old, new = VerifierKey.parse(chain[-1]), VerifierKey.parse(text)
            if new.name == old.name and old.signed(endorsement_text(old, new, int(at)), b64decode(endorsement)):
                chain = [*chain, str(new)]
    return chain
