"""From stored JSON back to the Python value."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from msgspec import json

from ledger.errors import IntegrityError, LedgerError, ReplayError
from ledger.values.classes import REBUILDERS, ClassRegistry, StoredObject, registered
from ledger.values.encoding import TAG
from ledger.values.masking import unmask_bytes, unmask_text
from ledger.values.scalars import BY_TAG

_decode = json.Decoder().decode


class _Rebuilder:
    """One pass over decoded JSON, which unmasks its text and rebuilds its tagged values."""

    def __init__(self, originals: Mapping[str, bytes] | None, classes: ClassRegistry, *, strict: bool) -> None:
        self.originals, self.classes, self.strict = originals, classes, strict
        self.in_exception = False

    def value(self, plain: Any) -> Any:
        kind = type(plain)
        if kind is str:
            return unmask_text(plain, self.originals)
        if kind is list:
            return [self.value(item) for item in plain]
        if kind is not dict:
            return plain
        if TAG in plain:
            return self.tagged(plain[TAG], plain)
        return {unmask_text(key, self.originals): self.value(item) for key, item in plain.items()}

    def tagged(self, tag: str, plain: dict[str, Any]) -> Any:
        content = plain["value"]
        match tag:
            case "int":
                return int(content, 16)
            case "float":
                return float(content)
            case "bytes":
                return unmask_bytes(b64decode(content), self.originals)
            case "masked" if self.originals is not None:
                return self.value(_decode(unmask_bytes(content.encode(), self.originals)))
            case "masked":
                return content
            case "dict":
                return {self.value(_decode(key)): self.value(item) for key, item in content.items()}
            case "set":
                return set(self.value(content))
            case "frozenset":
                return frozenset(self.value(content))
        if tag not in BY_TAG:
            outside, self.in_exception = self.in_exception, self.in_exception or tag == "exception"
            stored = StoredObject(self.value(plain["class"]), self.value(content), tag, self.value(plain.get("state")))
            self.in_exception = outside
            return self.instance(stored)
        flat = self.value(content)
        try:
            return BY_TAG[tag].rebuild(flat)
        except Exception as error:  # A part is still masked, or a library or time zone is not installed.
            return self.give_up(StoredObject(tag, flat), f"could not be rebuilt: {error}")

    def instance(self, stored: StoredObject) -> Any:
        if stored.form not in REBUILDERS:
            return self.give_up(stored, "had no exact form when it was recorded")
        kind = self.classes.find(stored, in_exception=self.in_exception)
        if kind is None:
            return self.give_up(
                stored,
                "is of a class that is not known here. If it was renamed, bring the old name back; otherwise "
                "name it in the skill's annotations or pass it to ledger.register()",
            )
        try:
            return self.classes.rebuild(kind, stored)
        except Exception as error:
            return self.give_up(stored, f"no longer fits its class: {error}")

    def give_up(self, stored: StoredObject, reason: str) -> StoredObject:
        if self.strict:
            raise ReplayError(f"a recorded {stored.class_name} {reason}")
        return stored


def decode(
    data: bytes, originals: Mapping[str, bytes] | None, *, classes: ClassRegistry = registered, strict: bool = False
) -> Any:
    """Rebuild a stored value. With no `originals`, mask tokens stay in it.

    A part that cannot come back exactly is a `StoredObject` or, if `strict`, raises `ReplayError`.
    """
    try:
        plain = _decode(data)
        if b'"$type"' not in data and b"[masked:" not in data:
            return plain
        return _Rebuilder(originals, classes, strict=strict).value(plain)
    except LedgerError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise IntegrityError(f"a stored value is malformed: {error}") from error


def needs_originals(data: bytes) -> bool:
    """Say whether decoding may call for sealed originals. Tokens can hide inside base64."""
    return b"[masked:" in data or b'"bytes"' in data
