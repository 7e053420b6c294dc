"""Values: exact encoding, fingerprints and reversible masking. Nothing here does I/O."""

from ledger.values.classes import ClassRegistry, StoredObject, register, registered
from ledger.values.decoding import decode, needs_originals
from ledger.values.encoding import UNMASKED, Encoded, Premasked, encode, fingerprint_of_stored, same
from ledger.values.masking import Masker, MaskingRules, Originals, seal, token_ids, unmask_bytes, unmask_text, unseal

__all__ = [
    "UNMASKED",
    "ClassRegistry",
    "Encoded",
    "Masker",
    "MaskingRules",
    "Originals",
    "Premasked",
    "StoredObject",
    "decode",
    "encode",
    "fingerprint_of_stored",
    "needs_originals",
    "register",
    "registered",
    "same",
    "seal",
    "token_ids",
    "unmask_bytes",
    "unmask_text",
    "unseal",
]
