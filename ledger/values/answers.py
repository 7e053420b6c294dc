"""Giving a person's answer the type that a skill returns.

Whoever answers does not have the program's classes. So a question records its type as a JSON Schema, an answer is
checked against that when it is given, and it is converted when the program gets it.
"""

import enum
import operator
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

from ledger.errors import InvalidInputError
from ledger.values.display import one_line

Schema = dict[str, Any]

_WORDS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False, "none": None, "": None}
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list, tuple, set, frozenset),
    "object": (dict,),
}
_FORMATS = {"date-time": datetime, "date": date, "time": time, "duration": timedelta, "uuid": UUID, "decimal": Decimal}
_BOUNDS: dict[str, Callable[[Any, Any], Any]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "pattern": lambda text, pattern: re.search(pattern, text),
    **dict.fromkeys(("minLength", "minItems"), lambda value, least: len(value) >= least),
    **dict.fromkeys(("maxLength", "maxItems"), lambda value, most: len(value) <= most),
}


def describe_type(annotation: Any) -> Schema | None:
    """Return a JSON Schema whose title names the type, or None if the annotation says nothing that can be checked."""
    if members := _members(annotation):
        described = [describe_type(member) for member in members]
        return {"title": _name(annotation), "anyOf": described} if all(described) else None
    try:
        # None stands for no annotation, and so does `NoReturn` on a skill that only pauses.
        schema = {} if annotation is None else msgspec.json.schema(annotation, schema_hook=_custom_schema)
    except Exception:  # Any class can be an annotation, and so can text that names one which is not imported.
        return None
    if isinstance(annotation, enum.EnumType):
        schema["names"] = {name: member.value for name, member in annotation.__members__.items()}  # type: ignore[var-annotated]
    if name := next((name for name, kind in _FORMATS.items() if kind is annotation), None):
        schema["format"] = name
    return schema | {"title": _name(annotation)} if schema else None


def fit_to(value: Any, schema: Schema | None) -> Any:
    """Return the value or, if it is text that does not fit, what it spells. Raise `InvalidInputError` for a misfit."""
    if not schema:
        return value
    reason = None
    for reading in _readings(value, schema):
        if (found := _misfit(reading, schema, {})) is None:
            return reading
        reason = found if reason is None or isinstance(reading, dict | list) else reason
    raise _refusal(value, schema["title"], reason)


def as_type(value: Any, annotation: Any) -> Any:
    """Convert text, JSON data or a Python value to the annotated type. Raise `InvalidInputError` for a misfit."""
    if (schema := describe_type(annotation)) is None:
        return value
    fitted, reason = fit_to(value, schema), None
    for member in _members(annotation) or [annotation]:
        try:
            if _misfit(fitted, describe_type(member) or {}, {}) is None:
                return msgspec.convert(_without_enums(fitted), member, dec_hook=_custom_value, str_keys=True)
        except ValueError as error:  # The class has checks of its own.
            reason = str(error)
    raise _refusal(value, schema["title"], reason)


def _refusal(value: Any, name: str, reason: str | None) -> InvalidInputError:
    return InvalidInputError(f"the answer {one_line(value)!r} does not fit the type {name}: {reason}")


def _members(annotation: Any) -> tuple[Any, ...]:
    """Unions are taken apart here, because msgspec refuses those with two classes or two kinds of text."""
    return typing.get_args(annotation) if typing.get_origin(annotation) in (typing.Union, types.UnionType) else ()


def _name(annotation: Any) -> str:
    if members := _members(annotation):
        return " | ".join(map(_name, members)).replace("NoneType", "None")
    return annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")


def _without_enums(value: Any) -> Any:
    """msgspec makes a member of an enum from its value, and refuses the member itself."""
    if type(value) is dict:
        return {_without_enums(key): _without_enums(item) for key, item in value.items()}
    if type(value) in _JSON_TYPES["array"]:
        return type(value)(map(_without_enums, value))
    return value.value if isinstance(value, enum.Enum) else value


def _custom_schema(kind: Any) -> Schema:
    schema: Schema = {"type": "string"} if issubclass(kind, PurePath) else kind.model_json_schema()
    return schema


def _custom_value(kind: Any, value: Any) -> Any:
    return kind(value) if issubclass(kind, PurePath) else kind.model_validate(value)


def _readings(value: Any, schema: Schema) -> Iterator[Any]:
    yield value
    if isinstance(value, str):
        text = value.strip()
        yield from (each["names"][text] for each in (schema, *schema.get("anyOf", ())) if text in each.get("names", ()))
        if text.lower() in _WORDS:
            yield _WORDS[text.lower()]
        for parse in (msgspec.json.decode, int):
            with suppress(ValueError, RecursionError):
                yield parse(text)


def _misfit(value: Any, schema: Schema, definitions: Schema) -> str | None:
    """Say why a value does not fit. Keywords that are not known here are left to the conversion."""
    definitions = definitions | schema.get("$defs", {})
    if "$ref" in schema:
        return _misfit(value, definitions.get(schema["$ref"].rpartition("/")[2], {}), definitions)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        reasons = [_misfit(value, choice, definitions) for choice in choices]
        return ", or ".join(dict.fromkeys(filter(None, reasons))) if all(reasons) else None
    if type(value).__name__ == schema.get("title"):
        return None  # It is an instance of the class.
    if isinstance(value, enum.Enum | PurePath | bytes | date | time | timedelta | UUID | Decimal):
        value = msgspec.to_builtins(value, enc_hook=str)
    if allowed := [schema["const"]] if "const" in schema else schema.get("enum"):
        is_allowed = any(type(value) is type(each) and value == each for each in allowed)
        return None if is_allowed else f"expected one of {', '.join(map(repr, allowed))}"
    if schema.get("type") in _JSON_TYPES and type(value) not in _JSON_TYPES[schema["type"]]:
        return "expected yes or no" if schema["type"] == "boolean" else f"expected a JSON {schema['type']}"
    if schema.get("format") in _FORMATS:
        try:
            msgspec.convert(value, _FORMATS[schema["format"]])
        except msgspec.ValidationError as error:
            return str(error)
    for keyword, holds in _BOUNDS.items():
        with suppress(TypeError, re.error):  # The bound is for another type, or in another dialect.
            if keyword in schema and not holds(value, schema[keyword]):
                return f"its {keyword} is {schema[keyword]}"
    if isinstance(value, Mapping) and (missing := [name for name in schema.get("required", ()) if name not in value]):
        return f"it lacks {', '.join(missing)}"
    for key, item, part in _parts(value, schema):
        if reason := "not expected" if part is False else part is not True and _misfit(item, part, definitions):
            return f"at {key!r}, {reason}"
    return None


def _parts(value: Any, schema: Schema) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each key or position, with its item and that item's schema."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield key, item, schema.get("properties", {}).get(key, schema.get("additionalProperties", True))
    elif type(value) in _JSON_TYPES["array"]:
        first = schema.get("prefixItems", ())
        for position, item in enumerate(value):
            yield position, item, first[position] if position < len(first) else schema.get("items", True)
