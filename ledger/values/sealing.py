"""Encrypting the originals of masked text, with a key of its own for each task."""

from msgspec import msgpack

from ledger.values.masking import Originals


def seal(originals: Originals, key: bytes) -> bytes:
    from nacl.secret import Aead

    return bytes(Aead(key).encrypt(msgpack.encode(originals)))


def unseal(sealed: bytes, key: bytes) -> Originals:
    """Return the originals, or none if they were sealed with another key, as before a lost key was replaced."""
    from nacl.exceptions import CryptoError
    from nacl.secret import Aead

    try:
        return msgpack.decode(Aead(key).decrypt(sealed), type=Originals)
    except CryptoError:
        return {}
