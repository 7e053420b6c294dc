"""Search keys for baggage: one for each entry, and for each dotted path into an entry that is JSON."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from msgspec import DecodeError, json

from ledger.errors import LimitError
from ledger.log.events import term

MAX_TERMS = 2000
_MAX_DEPTH = 16


def _entries(path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
        if not value.startswith(("{", "[")):
            return
        with suppress(DecodeError, RecursionError):
            value = json.decode(value)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            if depth < _MAX_DEPTH:
                yield from _entries(path if key is None else f"{path}.{key}" if path else key, item, depth + 1)
    elif not isinstance(value, str):
        yield path, json.encode(value).decode()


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
