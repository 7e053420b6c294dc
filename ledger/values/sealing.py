"""Encrypting the originals of masked text, with a key of its own for each task."""

from blake3 import blake3
from msgspec import msgpack

from ledger.values.masking import Originals


def _task_key(sealing_key: bytes, task: bytes) -> bytes:
    return blake3(task, key=sealing_key).digest()


def seal(originals: Originals, sealing_key: bytes, task: bytes) -> bytes:
    from nacl.secret import Aead

    return bytes(Aead(_task_key(sealing_key, task)).encrypt(msgpack.encode(originals)))


def unseal(sealed: bytes, sealing_key: bytes, task: bytes) -> Originals:
    """Return the originals, or none if they were sealed with another key, as before a lost key was replaced."""
    from nacl.exceptions import CryptoError
    from nacl.secret import Aead

    try:
        return msgpack.decode(Aead(_task_key(sealing_key, task)).decrypt(sealed), type=Originals)
    except CryptoError:
        return {}
