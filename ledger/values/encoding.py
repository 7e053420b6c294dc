"""From a Python value to masked JSON, in one bounded walk that checks exact types."""

import re
from base64 import b64encode
from collections.abc import Callable, Hashable
from math import isfinite
from typing import Any

from msgspec import Struct, json

from blobstore import Blob, Digest, digest_of
from ledger.errors import LimitError
from ledger.values.classes import StoredObject, class_name, flatten
from ledger.values.detectors import MAYBE_KEY, looks_like_a_key
from ledger.values.masking import Masker, MaskingRules, Originals
from ledger.values.scalars import standard_for

TAG = "$type"
MAX_VALUE_SIZE = 512 * 2**20
MAX_NESTING = 200
_UNWATCHED = 4  # Levels that are not checked for cycles. A cycle always goes deeper.
_TEXTS = (str, bytes)
_ITEM_COST = 16
_REPR_LENGTH = 500

_encode = json.Encoder().encode
_decode = json.Decoder().decode
_encode_sorted = json.Encoder(order="sorted").encode
UNMASKED = Masker(None, MaskingRules(credentials=False, personal=False))
"""A masker that only escapes. It is for bytes that are hashed with a key or sealed, and never stored as they are."""


Fallback = Callable[[Any], StoredObject | None]
"""Takes apart a value that has no exact form here, for an integration that can rebuild it. It must not raise."""


class Encoded(Struct, gc=False):
    """A value as it is stored. Its fingerprint is a hash that ignores the order of keys."""

    blob: Blob
    fingerprint: Digest
    exact: bool
    """False if some part had no exact form, so that the value cannot be replayed."""


class Premasked(str):
    """Text that the caller has already masked, and that is stored as it is."""

    __slots__ = ()


class _Walk(Struct, gc=False):
    """One pass over a value, which turns it into masked data that JSON can hold, and counts its size."""

    masker: Masker
    originals: Originals
    fallback: Fallback | None
    size: int = 0
    exact: bool = True
    cyclic: bool = False
    active: set[int] = set()
    walked: dict[int, tuple[object, Any, int, int]] = {}

    def plain(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            self.size += len(value)
            if self.size > MAX_VALUE_SIZE:
                raise _too_large()
            return self.masker.text(value, self.originals)
        if kind is not dict:
            if value is None or kind is bool:
                return value
            if kind is int:
                return value if -(2**63) <= value < 2**63 else {TAG: "int", "value": hex(value)}
            if kind is float:
                return value if isfinite(value) else {TAG: "float", "value": repr(value)}
        if depth < _UNWATCHED and not self.cyclic:
            return self.container(value, depth + 1)
        identity = id(value)
        if identity in self.active or depth > MAX_NESTING:
            self.cyclic = self.cyclic or identity in self.active
            return self.opaque(value, "<already shown>" if identity in self.active else "<nested too deeply>")
        # A part that is shared many times over must reach the limit on size without being walked that often.
        _, plain, size, walked_at = self.walked.get(identity, (None, None, 0, -1))
        if depth <= walked_at:
            self.size += size
            if self.size > MAX_VALUE_SIZE:
                raise _too_large()
            return plain
        self.active.add(identity)
        before, plain = self.size, self.container(value, depth + 1)
        self.walked[identity] = (value, plain, self.size - before, depth)
        # After a cycle nothing is entered twice: the paths through a graph can be exponentially many.
        if not self.cyclic:
            self.active.discard(identity)
        return plain

    def container(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is not dict and kind is not list:
            return self.tagged(value, depth)
        self.size += _ITEM_COST * len(value)
        if self.size > MAX_VALUE_SIZE:
            raise _too_large()
        if kind is list:
            if len(value) == 2 and type(value[1]) in _TEXTS and (hidden := self.field_kind(value[0])):  # A header, say.
                hidden = hidden if hidden == "field" else MAYBE_KEY
                return [self.plain(value[0], depth), self.field(hidden, value[1], depth)]
            return [self.plain(item, depth) for item in value]
        result = value.copy()  # Another thread may change the original.
        plain_keys, clean = self.masker.plain_keys, self.masker.clean
        for key in result:
            if type(key) is not str or (key not in plain_keys and not self.is_plain_key(key)):
                return self.mapping(result, depth)
        if "value" in result and self.field_kind(result.get("name", result.get("key"))):
            return self.mapping(result, depth)
        for key, item in result.items():
            if type(item) is str and item in clean:
                self.size += len(item)
            else:
                result[key] = self.plain(item, depth)
        return result

    def is_plain_key(self, key: str) -> bool:
        plain = key != TAG and self.masker.text(key, self.originals) == key and not self.masker.field_kind(key)
        if plain:
            self.masker.plain_keys.add(key)
        return plain

    def mapping(self, value: dict[Any, Any], depth: int) -> Any:
        """Encode a dict that has a sensitive, reserved or non-text key."""
        pairs = []
        for key, item in value.items():
            kind = self.field_kind(key)
            is_named_value = type(key) is str and key == "value" and not kind
            if is_named_value and (named := self.field_kind(value.get("name", value.get("key")))):
                kind = named if named == "field" else MAYBE_KEY
            pairs.append((self.plain(key, depth), self.field(kind, item, depth) if kind else self.plain(item, depth)))
        if all(type(key) is str and key != TAG for key, _ in pairs):
            return dict(pairs)
        # Keys are written as JSON text, so that sorting them makes the fingerprint ignore their order.
        keyed: dict[str, Any] = {}
        for key, item in pairs:
            text = _encode(key).decode()
            while text in keyed:  # Two NaNs, or two objects with one description.
                text += " "
            keyed[text] = item
        return {TAG: "dict", "value": keyed}

    def field_kind(self, name: object) -> str | None:
        if type(name) is bytes and len(name) < 128:
            name = name.decode("latin-1")
        return self.masker.field_kind(name) if isinstance(name, str) and name not in self.masker.plain_keys else None

    def field(self, kind: str, value: Any, depth: int) -> Any:
        if kind == MAYBE_KEY:
            text = value.decode("latin-1") if type(value) is bytes else value
            if type(text) is not str or not looks_like_a_key(text):
                return self.plain(value, depth)
            kind = "key"
        if type(value) is str and value:
            self.plain(value, depth)  # Counts its size.
            original = value.encode("utf-8", "surrogatepass")
            spans = self.masker.spans(original)
            # Text that a pattern recognises keeps its usual token, so that a search for it finds it here too.
            recognised = spans[0][2] if len(spans) == 1 and spans[0][:2] == (0, len(original)) else kind
            return self.masker.token(recognised, original, self.originals)
        # Under a built-in name, a dict is often a schema or settings.
        if (
            kind == "key"
            and type(value) is dict
            and not any(type(item) is str and looks_like_a_key(item) for item in value.values())
        ):
            return self.plain(value, depth)
        if value is None or type(value) in (bool, str) or (kind == "phone" and isinstance(value, dict)):
            return self.plain(value, depth)
        inner = _Walk(UNMASKED, {}, self.fallback)
        hidden = _encode(inner.plain(value, depth))
        self.exact &= inner.exact
        return {TAG: "masked", "value": self.masker.token(kind, hidden, self.originals)}

    def tagged(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is Premasked:
            return str.__str__(value)
        if kind is bytes:
            self.size += len(value)
            if self.size > MAX_VALUE_SIZE:
                raise _too_large()
            return {TAG: "bytes", "value": b64encode(self.masker.data(value, self.originals)).decode()}
        if kind is set or kind is frozenset:
            return {TAG: kind.__name__, "value": sorted(self.plain(list(value), depth), key=_encode_sorted)}
        try:
            standard = standard_for(kind)
            flat = standard.flatten(value) if standard else value if kind is StoredObject else flatten(value)
        except Exception:  # The object's own code failed, or it has no exact form.
            standard = flat = None
        if standard:
            return {TAG: standard.tag, "value": self.plain(flat, depth)}
        if flat is None and self.fallback:
            flat = self.fallback(value)
        if flat is None:
            return self.opaque(value, describe(value))
        self.exact &= flat.form != "opaque"
        result = {TAG: flat.form, "class": self.plain(flat.class_name, depth), "value": self.plain(flat.value, depth)}
        return result if flat.state is None else result | {"state": self.plain(flat.state, depth)}

    def opaque(self, value: object, description: str) -> Any:
        self.exact = False
        # Masked before it is cut, so that a cut cannot leave half a key unrecognised.
        text = self.masker.text(description, self.originals)
        return {TAG: "opaque", "class": self.plain(class_name(type(value)), 0), "value": text[:_REPR_LENGTH]}


def describe(value: object) -> str:
    try:
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value)[: 20 * _REPR_LENGTH])
    except Exception:
        return "<no description>"


def _too_large() -> LimitError:
    return LimitError(f"a value is larger than the limit of {MAX_VALUE_SIZE // 2**20} MiB; store it as a file instead")


def encode(
    value: object, masker: Masker, originals: Originals, group: Hashable = None, *, fallback: Fallback | None = None
) -> Encoded:
    """Capture `value` as it is now. What masking removes is added to `originals`."""
    walk = _Walk(masker, originals, fallback)
    try:
        plain = walk.plain(value, 0)
        data = _encode(plain)
    except RecursionError:  # The caller's own stack was already deep.
        plain = walk.opaque(value, "<nested too deeply>")
        data = _encode(plain)
    digest = digest_of(data)
    canonical = data if type(plain) is str else _encode_sorted(plain)
    return Encoded(Blob(digest, data, group), digest if canonical == data else digest_of(canonical), walk.exact)


def same(left: object, right: object) -> bool:
    """Compare by fingerprint: `==` says that NaN differs from itself and that 1 is True, and raises for arrays."""
    return encode(left, UNMASKED, {}).fingerprint == encode(right, UNMASKED, {}).fingerprint


def fingerprint_of_stored(data: bytes, digest: Digest | None = None) -> Digest:
    """Compute the fingerprint of a stored value: the BLAKE3 of its JSON with keys sorted. `digest` may save a hash."""
    canonical = _encode_sorted(_decode(data))
    return digest if digest and canonical == data else digest_of(canonical)
