"""Field values as many formats spell them: JSON, times and message content."""

import json
from collections.abc import Container, Mapping
from datetime import UTC, datetime, timedelta
from math import isfinite
from pathlib import Path
from typing import Any

import msgspec
from blake3 import blake3

from ledger.formats.drafts import Json, Key

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LAST_MICROSECOND = (datetime(9999, 1, 1, tzinfo=UTC) - EPOCH) // _MICROSECOND
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_LONG_TEXT = 64
_LONGEST_SECONDS = 10**8
_decode = msgspec.json.Decoder().decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def parse(text: bytes | str) -> Any:
    """Decode JSON, with the NaN and half surrogate pairs that agents really write."""
    try:
        return _decode(text)
    except ValueError:
        return json.loads(text)


def parse_embedded(value: Any) -> Any:
    """The object or array that a string holds as JSON; anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return parse(value)
        except (ValueError, RecursionError):
            pass
    return value


def key_of(value: Any) -> Key:
    """Hash a JSON value, whatever its layout and key order."""
    try:
        encoded = _encode_sorted(value)
    except UnicodeEncodeError:
        encoded = json.dumps(value, sort_keys=True).encode()
    return Key(int.from_bytes(blake3(encoded).digest(15)))


def as_arguments(value: Any) -> Json:
    """A call's arguments as a mapping. Free text, and JSON that the model got wrong, go under `input`."""
    value = parse_embedded(value)
    if isinstance(value, dict):
        return value
    return {} if value in (None, "") else {"input": value}


def microseconds(value: Any) -> int | None:
    """Read ISO 8601 (UTC if it names no zone), or seconds or milliseconds since the epoch."""
    if isinstance(value, str):
        try:
            moment = datetime.fromisoformat(value)
        except ValueError:
            return None
        return plausible_time(((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - EPOCH) // _MICROSECOND)
    if type(value) in (int, float):
        # 1e11 is the year 5138 in seconds and 1973 in milliseconds.
        return plausible_time(value * (1_000_000 if value < 1e11 else 1_000))
    return None


def plausible_time(micros: float) -> int | None:
    return round(micros) if 0 < micros < _LAST_MICROSECOND else None


def duration_of(seconds: Any) -> int | None:
    """Microseconds from a number of seconds, unless it is too odd to be how long a call took."""
    found = number(seconds)
    return round(found * 1_000_000) if found and 0 < found < _LONGEST_SECONDS else None


def iso_time(micros: int) -> str:
    return (EPOCH + micros * _MICROSECOND).isoformat().replace("+00:00", "Z")


def run_name(path: Path) -> str:
    """A file's name without its suffixes."""
    return Path(path.name.removesuffix(".zst")).stem.removesuffix(".traj").removesuffix(".atif")


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def rest(record: Mapping[str, Any], taken: Container[str]) -> Json:
    """The fields that hold something and have no place of their own."""
    return {name: value for name, value in record.items() if name not in taken and (value or value == 0)}


def present(**fields: Any) -> Json:
    return rest(fields, ())


def without_copies(details: Json, *originals: Any) -> Json:
    """Drop the long texts of `details` that are already within one of `originals`."""
    texts = [original for original in originals if isinstance(original, str)]
    return {
        name: value
        for name, value in details.items()
        if not (isinstance(value, str) and len(value) > _LONG_TEXT and any(value in known for known in texts))
    }


def content_of(value: Any) -> Any:
    """Message content: a string where it is one part of plain text, otherwise as it came."""
    if isinstance(value, list) and len(value) == 1:
        part = value[0]
        if isinstance(part, dict) and part.get("type") in _TEXT_PARTS and "text" in part:
            return value if part.get("citations") or part.get("annotations") else part["text"]
    return value


def as_text(value: Any) -> str:
    """Any content as one string, for a field that takes nothing else."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(mapping(part).get("type") in _TEXT_PARTS for part in value):
        return "\n".join(str(part.get("text", "")) for part in value)
    return json.dumps(value, ensure_ascii=False, default=str)


def number(value: Any) -> float | None:
    """A finite number, also when written as text."""
    try:
        return found if value is not None and isfinite(found := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None
