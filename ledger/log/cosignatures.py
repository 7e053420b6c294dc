"""Witnesses' keys, cosignatures and requests in the C2SP formats (tlog-cosignature, tlog-witness). No I/O."""

import re
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import ClassVar, NamedTuple

from ledger.errors import InvalidInputError
from ledger.log.signed_notes import (
    NUMBER,
    Checkpoint,
    InvalidNoteError,
    Signer,
    VerifierKey,
    from_base64,
    signature_line,
    split_note,
    unchecked_checkpoint,
)

_TIME_SIZE = 8
_YEAR_10000 = 253_402_300_800


@dataclass(frozen=True)
class WitnessKey(VerifierKey):
    """An Ed25519 key that makes cosignatures. Its type byte, and so its id, differ from those of a log's key."""

    type_byte: ClassVar[bytes] = b"\x04"


def witness_key(text: str) -> WitnessKey:
    """Parse a witness's key. A ledger cosigns with its signing key, so that is accepted in a log's form too."""
    for form in (WitnessKey, VerifierKey):
        with suppress(InvalidInputError):
            key = form.parse(text)
            return WitnessKey(key.name, key.public)
    raise InvalidInputError("that is not a witness's Ed25519 key, as `nodeledger serve --witness-for` prints them")


class Cosigned(NamedTuple):
    """A witness's statement that, at `time`, this was the largest checkpoint that it had seen of that log."""

    witness: WitnessKey
    checkpoint: Checkpoint
    time: int
    """Seconds since the Unix epoch, by the witness's clock."""


def cosigned_message(text: str, time: int) -> str:
    return f"cosignature/v1\ntime {time}\n{text}"


def cosign(signer: Signer, text: str, time: int) -> str:
    """Return the signature line that cosigns a checkpoint's text."""
    signature = time.to_bytes(_TIME_SIZE) + signer.sign(cosigned_message(text, time))
    return signature_line(WitnessKey(signer.key.name, signer.key.public), signature)


def open_cosigned(note: str, witness: WitnessKey) -> Cosigned:
    """Return what the witness stated in this note, or raise. Other signatures are ignored."""
    text, signatures = split_note(note)
    for name, key_id, signature in signatures:
        if (name, key_id) == (witness.name, witness.key_id):
            time = int.from_bytes(signature[:_TIME_SIZE])
            if time >= _YEAR_10000 or not witness.signed(cosigned_message(text, time), signature[_TIME_SIZE:]):
                raise InvalidNoteError(f"the cosignature by {witness.name} does not match the checkpoint")
            return Cosigned(witness, unchecked_checkpoint(note), time)
    raise InvalidNoteError(f"it has no cosignature by the key {witness}")


class AddCheckpoint(NamedTuple):
    """The body of a request to a witness: a signed checkpoint, and proof that it extends the one of `old_size`."""

    old_size: int
    proof: Sequence[bytes]
    note: str

    @classmethod
    def parse(cls, body: str) -> "AddCheckpoint":
        head, _, note = body.partition("\n\n")
        if not (match := re.fullmatch(rf"old {NUMBER}((?:\n\S+){{0,63}})", head)):
            raise InvalidNoteError("send `old SIZE`, at most 63 hashes, a blank line and a signed checkpoint")
        return cls(int(match[1]), [from_base64(line) for line in match[2].split()], note)

    def __str__(self) -> str:
        hashes = "".join(f"{b64encode(value).decode()}\n" for value in self.proof)
        return f"old {self.old_size}\n{hashes}\n{self.note}"


def origin_hash(origin: str) -> str:
    """Name a log in the path at which a witness gives its newest checkpoint."""
    return sha256(origin.encode()).hexdigest()
