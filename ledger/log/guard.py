"""Whether this process may trust a log and sign it, and how the log's key changes."""

import logging
import threading
import time
from contextlib import suppress
from typing import Literal, NamedTuple

from blobstore.sql import Session
from ledger.errors import AdoptionRequiredError, IntegrityError, MissingKeyError
from ledger.log.copy_status import predecessors
from ledger.log.events import Event, KeyDeclared, new_event
from ledger.log.ids import KEYS
from ledger.log.keys import DeclaredKey, Keyring, Secret, endorsement_text, first_unendorsed, new_origin
from ledger.log.seen import SeenCheckpoint, SeenCheckpoints
from ledger.log.signed_notes import Checkpoint, Signer, VerifierKey, format_note
from ledger.log.state import LogState

logger = logging.getLogger("ledger")
_REMEMBER_EVERY = 1.0
_ADOPT = "If that is intended, run `nodeledger adopt`, which records the break."


class Signed(NamedTuple):
    checkpoint: Checkpoint
    signature: bytes
    key: VerifierKey
    first_key: VerifierKey

    def sighting(self, location: str) -> SeenCheckpoint:
        note = format_note(self.checkpoint.text, self.key, self.signature)
        return SeenCheckpoint(location, str(self.first_key), str(self.key), note)


class SigningGuard:
    """Finds the secret, and refuses a signature that would give one key two histories, as a copy or a cut log would.

    Every method runs inside a transaction, after the state was refreshed, unless it says otherwise.
    """

    def __init__(self, state: LogState, keyring: Keyring, seen: SeenCheckpoints) -> None:
        self._state, self.keyring, self.seen = state, keyring, seen
        self._resolved: DeclaredKey | None = None
        self._secret: Secret | None = None
        self._signer: Signer | None = None
        self._trusted: DeclaredKey | None = None
        self._cleared_at = -1
        self._signed: Checkpoint | None = None
        self._unrecorded: Signed | None = None
        self._next_record = 0.0
        self._timer: threading.Timer | None = None

    @property
    def secret(self) -> Secret | None:
        """The secret that masks and unseals, if it is at hand. It may be too old to sign."""
        self._resolve()
        return self._secret

    def signer(self) -> Signer:
        self._resolve()
        if self._signer is None:
            self._resolved = None  # Look again next time.
            raise self.missing_key()
        return self._signer

    def signing_secret(self) -> Secret:
        self.signer()
        assert self._secret is not None
        return self._secret

    def missing_key(self) -> MissingKeyError:
        origin = self._state.key.name
        cause = "The key given is not its current one" if self.keyring.given else "Its key was not found"
        return MissingKeyError(
            f"cannot sign or unmask the ledger {origin}. {cause}: set NODELEDGER_KEY to the output of "
            f"`nodeledger keys export`, or restore {self.keyring.path(origin)}. "
            "If the key is lost, run `nodeledger adopt`"
        )

    def expected(self) -> SeenCheckpoint | None:
        return self.seen.seen_here(self._state.key, self._state.keys[0].key)

    def check_trust(self) -> None:
        """Refuse to read as signed a log whose key has nothing to do with the one seen here before."""
        if self._trusted == self._state.keys[-1]:
            return
        seen = self.expected()
        if seen and first_unendorsed(self._state.keys, seen.verifier_key):
            raise IntegrityError(
                f"the ledger at {self.seen.location} is signed with another key than it was before. "
                f"If it was replaced on purpose, delete {self.seen.path}"
            )
        self._trusted = self._state.keys[-1]

    def clear_to_sign(self, session: Session) -> None:
        """Raise unless a new checkpoint would extend everything that this machine knows the key to have signed."""
        state = self._state
        self.signer()
        if self._cleared_at == state.reloads:
            return
        handed_on = predecessors(session, state.key.name, self.seen.location)
        earlier = [self._signed] if self._signed else []
        if self._signed is None:
            self.check_trust()
            original = self.seen.last_written(state.key.name)
            if original and original.location not in handed_on and self.seen.is_copy(state.key.name):
                raise AdoptionRequiredError(f"this ledger is a copy of {original.location}. {_ADOPT}")
            earlier += [seen.checkpoint for seen in (self.expected(), self.seen.last_written(state.key.name)) if seen]
        for checkpoint in earlier:
            if not state.extends(session, checkpoint):
                raise AdoptionRequiredError(
                    f"this ledger has {state.size} events and does not extend the {checkpoint.size} seen before: "
                    f"it was cut, or replaced by an older copy. {_ADOPT}"
                )
        if (
            self._signed is None
            and (seen := self.seen.last_written(state.key.name))
            and seen.location != self.seen.location
        ):
            self.seen.record(self.sighting(), as_writer=True, replace=True)
        self._cleared_at = state.reloads

    def declare(self, reason: Literal["created", "rotated", "adopted"]) -> tuple[Event, Signer]:
        """Make the event that brings in a new key. Its secret is saved first, or it could sign nothing more."""
        state, old_signer = self._state, None
        if reason == "created":
            secret, origin = self.keyring.given or Secret.generate(), new_origin()
            self.seen.forget()
        else:
            self._resolve()
            old_signer = self.signer() if reason == "rotated" else self._signer
            secret = self._secret or self.keyring.given or Secret.generate()
            secret, origin = (secret.rotated(), state.key.name) if reason == "rotated" else (secret, new_origin())
        if secret != self.keyring.given:
            self.keyring.require_lasting_home(self.seen.location)
            path = self.keyring.save(origin, secret)
            logger.warning("Keep this ledger's key, %s: without it, masked values cannot be read back.", path)
        signer = secret.signer(origin)
        body = KeyDeclared(reason, str(signer.key), secret.check, state.signature or None)
        if old_signer:
            body.endorsement = old_signer.sign(endorsement_text(old_signer.key, signer.key, state.size))
        return new_event(KEYS, body), signer

    def signed(self, checkpoint: Checkpoint) -> Signed:
        state = self._state
        return Signed(checkpoint, state.signature, state.key, state.keys[0].key)

    def sighting(self) -> SeenCheckpoint:
        return self.signed(self._state.checkpoint).sighting(self.seen.location)

    def committed(self, signed: Signed, *, new_key: bool = False) -> None:
        """Note a durable commit. Call it outside the transaction: a checkpoint is released only once it is safe."""
        is_first, now = self._signed is None, time.monotonic()
        self._signed, self._unrecorded = signed.checkpoint, signed
        if new_key or is_first:
            self._record(replace=new_key)
        elif now >= self._next_record:
            # Later, and off the path of the append. A writer that then falls idle is still recorded.
            self._next_record = now + _REMEMBER_EVERY
            self._timer = threading.Timer(_REMEMBER_EVERY, self._record)
            self._timer.daemon = True
            with suppress(RuntimeError):  # The interpreter is exiting, and closing will record it.
                self._timer.start()
        if not new_key:  # That was recorded just now, perhaps by a log that is never closed.
            self.seen.mark(signed.checkpoint, signed.signature)

    def stop_recording(self) -> None:
        if self._timer:
            self._timer.cancel()

    @property
    def has_signed(self) -> bool:
        return self._signed is not None

    def _record(self, *, replace: bool = False) -> None:
        if self._unrecorded:
            self.seen.record(self._unrecorded.sighting(self.seen.location), as_writer=True, replace=replace)

    def _resolve(self) -> None:
        declared = self._state.keys[-1]
        if declared is self._resolved or declared == self._resolved:
            return
        self._resolved, self._secret, self._signer = declared, None, None
        for secret in self.keyring.candidates(declared.key.name):
            if secret.check == declared.event.secret_check:
                self._secret = secret
                if (signer := secret.signer(declared.key.name)).key == declared.key:
                    self._signer = signer
                    return
