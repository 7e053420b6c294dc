"""The fingerprints of the parts of a stored value."""

from msgspec import Raw, json

from blobstore import Digest, digest_of

Sizes = dict[Digest, int]
"""The size of each part as stored, by its fingerprint."""

_DEEPEST = 12
_MEMORY = 48 * 2**20
_SAY_NOTHING = frozenset({b"null", b"true", b"false", b'""', b"[]", b"{}", b"0", b"1"})
_items = json.Decoder(list[Raw]).decode
_fields = json.Decoder(dict[str, Raw]).decode
_sorted = json.Encoder(order="sorted").encode


class Parts:
    """Fingerprints each part of a value. It caches list items, which a conversation repeats at each turn."""

    def __init__(self, deepest: int = _DEEPEST) -> None:
        self._deepest = deepest
        self._forget()

    def of(self, stored: bytes) -> Sizes:
        if self._size > _MEMORY:
            self._forget()
        found: Sizes = {}
        self._gather(stored, 0, found)
        return found

    def _forget(self) -> None:
        self._known: list[dict[bytes, tuple[bytes, Sizes]]] = [{} for _ in range(self._deepest)]
        self._size = 0

    def _gather(self, stored: bytes, depth: int, found: Sizes) -> bytes:
        """Return the value with its keys sorted. That is joined from its parts, so no known item is decoded again."""
        if len(stored) <= len(b"false") and stored in _SAY_NOTHING:
            return stored
        opening = stored[:1]
        if opening not in (b"[", b"{"):
            text = stored
        elif depth == self._deepest:
            text = _sorted(json.decode(stored))
        elif opening == b"{":
            fields = _fields(stored).items()
            text = _sorted({key: Raw(self._gather(bytes(raw), depth + 1, found)) for key, raw in fields})
        else:
            texts, known = [], self._known[depth]
            for item in map(bytes, _items(stored)):
                text, inner = known.get(item) or known.setdefault(item, self._item(item, depth + 1))
                texts.append(text)
                found |= inner
            text = b"[%b]" % b",".join(texts)
        found[digest_of(text)] = len(stored)
        return text

    def _item(self, stored: bytes, depth: int) -> tuple[bytes, Sizes]:
        inner: Sizes = {}
        text = self._gather(stored, depth, inner)
        self._size += 2 * len(stored) + 150 * len(inner) + 400
        return text, inner
