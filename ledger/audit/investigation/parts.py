"""The fingerprints of the parts of a stored value."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Raw, json

from blobstore import Digest, digest_of
from ledger.values import fingerprint_of_stored

_DEEPEST = 12
_MEMORY = 32 * 2**20
_SAY_NOTHING = frozenset({b"null", b"true", b"false", b'""', b"[]", b"{}", b"0", b"1"})
_items = json.Decoder(list[Raw]).decode
_fields = json.Decoder(dict[str, Raw]).decode


class Part(NamedTuple):
    fingerprint: Digest
    size: int
    depth: int


class Parts:
    """Remembers the items of lists, since a conversation repeats nearly all of them at each turn."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int], list[Part]] = {}
        self._size = 0

    def of(self, stored: bytes, depth: int = 0) -> list[Part]:
        if stored in _SAY_NOTHING:
            return []
        opening = stored[:1]
        if opening not in (b"[", b"{"):
            return [Part(digest_of(stored), len(stored), depth)]
        found = [Part(fingerprint_of_stored(stored), len(stored), depth)]
        if depth < _DEEPEST:
            inner: Iterable[Raw] = _items(stored) if opening == b"[" else _fields(stored).values()
            look = self._item if opening == b"[" else self.of
            for raw in inner:
                found += look(bytes(raw), depth + 1)
        return found

    def _item(self, stored: bytes, depth: int) -> list[Part]:
        known = self._known.get((stored, depth))
        if known is None:
            if self._size > _MEMORY:
                self._known, self._size = {}, 0
            known = self._known[stored, depth] = self.of(stored, depth)
            self._size += len(stored) + 150 * len(known)
        return known
