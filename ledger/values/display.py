"""Values as people and other programs read them. None of this can be turned back into the value."""

import dataclasses
import json
import re
from collections.abc import Mapping
from datetime import datetime
from itertools import islice
from math import isfinite
from typing import Any

from ledger.values.classes import StoredObject
from ledger.values.encoding import UNMASKED, encode

# Control characters, those that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAY_BE_EMPTY = (str, list, dict, type(None))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def printable(text: str) -> str:
    """Make text safe for a terminal: escapes in it are shown, not obeyed. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def jsonable(value: Any) -> Any:
    """Return plain JSON data. What JSON lacks keeps the tagged form that it has in storage."""
    if value is None or isinstance(value, str | bool) or (isinstance(value, float) and isfinite(value)):
        return value
    if type(value) is int and value.bit_length() < 4096:
        return value
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, StoredObject):
        return {"$type": value.form, "class": value.class_name, "value": jsonable(value.value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return {name: jsonable(getattr(value, name)) for name in names}
    return json.loads(encode(value, UNMASKED, {}).blob.data.replace(b"[masked::", b"[masked:"))


def json_text(value: Any, *, indent: int | None = None) -> str:
    """Return valid JSON that is also safe for a terminal."""
    text = json.dumps(jsonable(value), ensure_ascii=False, indent=indent)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _contents(value: Any, length: int) -> Any:
    """Keep what could show in `length` characters, and of a stored instance only the fields that say something."""
    if isinstance(value, StoredObject):
        value = value.value
        if isinstance(value, dict):
            value = {key: item for key, item in value.items() if not isinstance(item, _MAY_BE_EMPTY) or item}
    if isinstance(value, str):
        return value[: length * 8]
    if type(value) is list:
        return [_contents(item, length) for item in value[:length]]
    if type(value) is dict:
        return {key: _contents(item, length) for key, item in islice(value.items(), length)}
    return value


def one_line(value: Any, length: int = 80) -> str:
    """Return the start of a value, for a table cell or a line of a tree."""
    text = value if isinstance(value, str) else json_text(_contents(value, length))
    text = printable(" ".join(text[: length * 8].split()))
    return text if len(text) <= length else f"{text[: length - 1]}…"
