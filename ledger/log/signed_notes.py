"""Signed notes, checkpoints and offline proofs in the C2SP formats (signed-note, tlog-checkpoint, tlog-proof)."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import ClassVar, NamedTuple, Self

from nacl import bindings
from nacl.exceptions import BadSignatureError

from ledger.errors import IntegrityError, InvalidInputError
from ledger.log.merkle import HASH_SIZE, check_inclusion, leaf_hash

_MAX_SIGNATURES = 100
_PROOF_HEADER = "c2sp.org/tlog-proof@v1"
NUMBER = r"(0|[1-9][0-9]{0,18})"
# Surrogates stand for bytes that were not UTF-8.
_NOT_IN_A_NOTE = re.compile(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]")


class InvalidNoteError(IntegrityError):
    """A note is malformed, or no trusted key signed it."""


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def from_base64(text: str) -> bytes:
    with suppress(ValueError):
        if _base64(data := b64decode(text, validate=True)) == text:  # Its spare bits could be changed unnoticed.
            return data
    raise InvalidNoteError(f"{text[:60]!r} is not base64")


@dataclass(frozen=True)
class VerifierKey:
    name: str
    public: bytes
    type_byte: ClassVar[bytes] = b"\x01"

    @cached_property
    def key_id(self) -> bytes:
        return sha256(self.name.encode() + b"\n" + self.type_byte + self.public).digest()[:4]

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([^\s+\x00-\x1f\ud800-\udfff]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})", text.strip())
        raw = b64decode(match[3]) if match else b""
        if not match or raw[:1] != cls.type_byte or cls(match[1], raw[1:]).key_id.hex() != match[2]:
            raise InvalidInputError("that is not an Ed25519 verifier key, as `nodeledger keys show` prints them")
        return cls(match[1], raw[1:])

    def signed(self, text: str, signature: bytes | None) -> bool:
        if not isinstance(signature, bytes) or len(signature) != bindings.crypto_sign_BYTES:
            return False
        try:
            bindings.crypto_sign_open(signature + text.encode(), self.public)
        except BadSignatureError:
            return False
        return True

    def __str__(self) -> str:
        return f"{self.name}+{self.key_id.hex()}+{_base64(self.type_byte + self.public)}"


class Signer:
    def __init__(self, name: str, seed: bytes) -> None:
        public, self._private = bindings.crypto_sign_seed_keypair(seed)
        self.key = VerifierKey(name, public)

    def sign(self, text: str) -> bytes:
        return bindings.crypto_sign(text.encode(), self._private)[: bindings.crypto_sign_BYTES]

    def note(self, text: str) -> str:
        """Sign any text that ends in a newline."""
        return format_note(text, self.key, self.sign(text))


def signature_line(key: VerifierKey, signature: bytes) -> str:
    return f"— {key.name} {_base64(key.key_id + signature)}\n"


def format_note(text: str, key: VerifierKey, signature: bytes) -> str:
    return f"{text}\n{signature_line(key, signature)}"


def as_signed(saved: str) -> str:
    """Undo what editors and shells do to a saved note."""
    return "".join(f"{line.rstrip()}\n" for line in saved.removeprefix("\ufeff").strip().split("\n"))


def split_note(note: str) -> tuple[str, list[tuple[str, bytes, bytes]]]:
    """Return the note's text, and the key name, key id and bytes of each signature. None is checked."""
    body, _, signatures = note.rpartition("\n\n")
    lines = signatures.split("\n")
    if not body or lines.pop() or not 0 < len(lines) <= _MAX_SIGNATURES or _NOT_IN_A_NOTE.search(note):
        raise InvalidNoteError("that is not a signed note: text, a blank line, then signature lines")
    parsed = []
    for line in lines:
        if not (match := re.fullmatch(r"— ([^\s+]+) (\S+)", line)):
            raise InvalidNoteError(f"{line[:60]!r} is not a signature line")
        raw = from_base64(match[2])
        parsed.append((match[1], raw[:4], raw[4:]))
    return f"{body}\n", parsed


def open_note(note: str, keys: Iterable[VerifierKey]) -> tuple[str, VerifierKey]:
    """Return the note's text and a key that signed it, or raise."""
    text, signatures = split_note(note)
    known, signer = {(key.name, key.key_id): key for key in keys}, None
    for name, key_id, signature in signatures:
        if key := known.get((name, key_id)):
            if not key.signed(text, signature):
                raise InvalidNoteError(f"the signature by {key.name} does not match the note")
            signer = key
    if signer is None:
        raise InvalidNoteError("no known key signed the note")
    return text, signer


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes

    @property
    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{_base64(self.root)}\n"


def unchecked_checkpoint(note: str) -> Checkpoint:
    """Read what a note claims, before the keys to check it with are known."""
    match = re.match(rf"([^\n]+)\n{NUMBER}\n([^\n]+)\n(?:[^\n]+\n)*\n", note)
    if not match or len(root := from_base64(match[3])) != HASH_SIZE:
        raise InvalidNoteError("that is not a checkpoint, as `nodeledger checkpoint` prints them")
    return Checkpoint(match[1], int(match[2]), root)


def open_checkpoint(note: str, keys: Iterable[VerifierKey]) -> Checkpoint:
    _, key = open_note(note, keys)
    checkpoint = unchecked_checkpoint(note)
    if checkpoint.origin != key.name:
        raise InvalidNoteError(f"the note is not a checkpoint of {key.name}")
    return checkpoint


def format_proof(index: int, entry: bytes, hashes: Sequence[bytes], checkpoint_note: str) -> str:
    lines = [_PROOF_HEADER, f"extra {_base64(entry)}", f"index {index}", *map(_base64, hashes)]
    return "\n".join(lines) + f"\n\n{checkpoint_note}"


def open_proof(proof: str, keys: Iterable[VerifierKey]) -> bytes:
    """Return the entry that the proof shows to be in a log signed by one of `keys`, or raise."""
    head, _, note = proof.partition("\n\n")
    match = re.fullmatch(rf"{re.escape(_PROOF_HEADER)}\nextra (\S+)\nindex {NUMBER}((?:\n\S+)*)", head)
    if not match:
        raise InvalidNoteError("that is not a tlog-proof with an `extra` line")
    checkpoint, entry = open_checkpoint(note, keys), from_base64(match[1])
    hashes = [from_base64(line) for line in match[3].split()]
    check_inclusion(hashes, int(match[2]), leaf_hash(entry), checkpoint.size, checkpoint.root)
    return entry
