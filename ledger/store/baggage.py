"""Search keys for baggage: one for each entry, and for each dotted path into an entry that is JSON."""

from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import islice
from typing import Any

from msgspec import DecodeError, json

from ledger.errors import LimitError
from ledger.log.events import term

MAX_TERMS = 2000
_MAX_DEPTH = 16
_LONGEST_HEX = 3000  # Python refuses to write a much longer integer in decimal.


def spelling(value: Any) -> str:
    """Return the text by which a single value is indexed and matched."""
    if isinstance(value, Enum):
        return spelling(value.value)
    return json.encode(value).decode() if value is None or isinstance(value, bool | float) else str(value)


def _untagged(tagged: dict[str, Any]) -> Any:
    """A UUID is matched by its text, a tuple as a list, and an instance by its fields."""
    tag, value = tagged["$type"], tagged["value"]
    if tag == "int":
        return int(value, 16) if len(value) < _LONGEST_HEX else value
    if tag == "bytes":
        return b64decode(value).decode(errors="replace")
    return value


def _entries(path: str, value: Any, depth: int, *, in_text: bool = False) -> Iterator[tuple[str, str]]:
    """`in_text` is for JSON that was given as text, where `$type` is a key like any other."""
    keys_are_json = False
    while not in_text and isinstance(value, dict) and "$type" in value and not keys_are_json:
        keys_are_json, value = value["$type"] == "dict", _untagged(value)
    if isinstance(value, str):
        yield path, value
        if not value.lstrip().startswith(("{", "[")):
            return
        with suppress(DecodeError, RecursionError):
            value, in_text = json.decode(value), True
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            name = next(_entries("", json.decode(key), _MAX_DEPTH), ("", key))[1] if key and keys_are_json else key
            if depth < _MAX_DEPTH:
                inner = path if name is None else f"{path}.{name}" if path else name
                yield from _entries(inner, item, depth + 1, in_text=in_text)
    elif not isinstance(value, str):
        yield path, spelling(value)


def entries_of(stored: bytes) -> dict[str, str]:
    """Return the single values of stored baggage by their paths. Those of a list are joined by commas."""
    found: dict[str, str] = {}
    for path, value in islice(_entries("", json.decode(stored), 0), MAX_TERMS):
        found[path] = f"{found[path]},{value}" if path in found else value
    return found


def baggage_term(keyed_path: bytes) -> int:
    return term("baggage", keyed_path)


def entry_bytes(path: str, value: str) -> bytes:
    return f"{len(path)}:{path}={value}".encode("utf-8", "surrogatepass")


@lru_cache(maxsize=256)
def baggage_entries(unmasked: bytes) -> tuple[bytes, ...]:
    """List the entries of encoded, unmasked baggage, ready to be hashed with the ledger's key."""
    entries = tuple(islice((entry_bytes(*entry) for entry in _entries("", json.decode(unmasked), 0)), MAX_TERMS + 1))
    if len(entries) > MAX_TERMS:
        raise LimitError(f"baggage has more than {MAX_TERMS} values")
    return entries
