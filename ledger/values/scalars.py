"""Library types that JSON lacks, as plain data and back. They are matched by exact class name."""

import collections
import datetime as dt
import pathlib
import types
import uuid
from collections.abc import Callable
from typing import Any

from ledger.values.conversion import Conversion, class_of
from ledger.values.http import HTTP


def _flatten_moment(moment: dt.datetime | dt.time) -> Any:
    zone = moment.tzinfo
    if type(zone).__name__ == "ZoneInfo" and getattr(zone, "key", None):
        return [moment.replace(tzinfo=None).isoformat(), moment.fold, zone.key, None]  # type: ignore[union-attr]
    # pydantic parses fixed offsets into a class of its own, which compares equal to `timezone`.
    if zone is not None and type(zone).__name__ not in ("timezone", "TzInfo"):
        raise ValueError("a time zone of another library")
    offset = moment.utcoffset()
    name = moment.tzname() if type(zone) is dt.timezone and offset is not None else None
    if moment.fold or (name and offset is not None and name != dt.timezone(offset).tzname(None)):
        return [moment.isoformat(), moment.fold, None, name]
    return moment.isoformat()


def _moment_rebuilder(kind: Any) -> Callable[[Any], Any]:
    def rebuild(flat: Any) -> Any:
        import zoneinfo

        if isinstance(flat, str):
            return kind.fromisoformat(flat)
        text, fold, key, name = flat
        moment = kind.fromisoformat(text).replace(fold=fold)
        if key or name:
            return moment.replace(tzinfo=zoneinfo.ZoneInfo(key) if key else dt.timezone(moment.utcoffset(), name))
        return moment

    return rebuild


_FACTORIES: dict[str, Any] = {"None": None} | {kind.__name__: kind for kind in (list, dict, set, int, float, str)}


def _flatten_defaultdict(mapping: collections.defaultdict[Any, Any]) -> Any:
    for name, factory in _FACTORIES.items():
        if mapping.default_factory is factory:
            return [name, dict(mapping)]
    raise ValueError("a default factory that is not a built-in type")


def _flatten_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.kind not in "biufcmMSUO":
        raise ValueError("a structured array")
    # Text goes as text, where masking can see it.
    return [dtype.str, list(array.shape), array.ravel().tolist() if dtype.kind in "SUO" else array.tobytes()]


def _array(flat: Any) -> Any:
    import numpy

    dtype, shape, content = flat
    if isinstance(content, bytes):
        return numpy.frombuffer(content, dtype).reshape(shape).copy()
    array = numpy.empty(len(content), dtype)
    for position, item in enumerate(content):
        array[position] = item
    return array.reshape(shape)


def _fraction(parts: list[int]) -> Any:
    return class_of("fractions", "Fraction")(parts[0], parts[1])


def _url(name: str) -> Conversion:
    return Conversion(f"pydantic.{name}", str, lambda text: class_of("pydantic", name)(text))


def _secret(name: str) -> Conversion:
    """A pydantic secret is stored under the key `secret`, whose value masking always seals."""
    return Conversion(
        f"pydantic.{name}",
        lambda secret: {"secret": secret.get_secret_value()},
        lambda flat: class_of("pydantic", name)(flat["secret"]),
    )


def _validation_error(flat: Any) -> Any:
    title, errors = flat
    return class_of("pydantic_core", "ValidationError").from_exception_data(title, errors)


def _flatten_validation_error(error: Any) -> Any:
    flat = [error.title, error.errors(include_url=False)]
    if str(_validation_error(flat)) != str(error):
        raise ValueError("it hides its input, or has messages of its own")
    return flat


NUMPY_SCALAR = Conversion("numpy", _flatten_array, lambda flat: _array(flat)[()])

# By top-level module, because `pathlib` moves its classes between submodules from release to release.
STANDARD: dict[tuple[str, str], Conversion] = {
    ("builtins", "tuple"): Conversion("tuple", list, tuple),
    ("builtins", "bytearray"): Conversion("bytearray", bytes, bytearray),
    ("builtins", "complex"): Conversion("complex", lambda z: [z.real, z.imag], lambda flat: complex(*flat)),
    ("builtins", "range"): Conversion("range", lambda r: [r.start, r.stop, r.step], lambda flat: range(*flat)),
    ("datetime", "datetime"): Conversion("datetime", _flatten_moment, _moment_rebuilder(dt.datetime)),
    ("datetime", "time"): Conversion("time", _flatten_moment, _moment_rebuilder(dt.time)),
    ("datetime", "date"): Conversion("date", dt.date.isoformat, dt.date.fromisoformat),
    ("datetime", "timedelta"): Conversion(
        "timedelta", lambda span: [span.days, span.seconds, span.microseconds], lambda flat: dt.timedelta(*flat)
    ),
    ("decimal", "Decimal"): Conversion("decimal", str, lambda text: class_of("decimal", "Decimal")(text)),
    ("fractions", "Fraction"): Conversion("fraction", lambda ratio: [ratio.numerator, ratio.denominator], _fraction),
    ("uuid", "UUID"): Conversion("uuid", str, uuid.UUID),
    ("pathlib", "PosixPath"): Conversion("path", str, pathlib.PosixPath),
    ("pathlib", "PurePosixPath"): Conversion("posix_path", str, pathlib.PurePosixPath),
    ("pathlib", "PureWindowsPath"): Conversion("windows_path", str, pathlib.PureWindowsPath),
    ("types", "SimpleNamespace"): Conversion("namespace", vars, lambda flat: types.SimpleNamespace(**flat)),
    ("collections", "OrderedDict"): Conversion(
        "ordered_dict", lambda mapping: dict(mapping.items()), collections.OrderedDict
    ),
    ("collections", "Counter"): Conversion("counter", dict, collections.Counter),
    ("collections", "deque"): Conversion(
        "deque", lambda queue: [list(queue), queue.maxlen], lambda flat: collections.deque(*flat)
    ),
    ("collections", "defaultdict"): Conversion(
        "defaultdict", _flatten_defaultdict, lambda flat: collections.defaultdict(_FACTORIES[flat[0]], flat[1])
    ),
    ("subprocess", "CompletedProcess"): Conversion(
        "completed_process", vars, lambda flat: class_of("subprocess", "CompletedProcess")(**flat)
    ),
    **{("pydantic", name): _url(name) for name in ("AnyUrl", "AnyHttpUrl", "HttpUrl", "FileUrl")},
    **{("pydantic", name): _secret(name) for name in ("SecretStr", "SecretBytes")},
    ("pydantic_core", "ValidationError"): Conversion("validation_error", _flatten_validation_error, _validation_error),
    ("numpy", "ndarray"): Conversion("ndarray", _flatten_array, _array),
    **HTTP,
}
BY_TAG = {standard.tag: standard for standard in (*STANDARD.values(), NUMPY_SCALAR)}


def standard_for(kind: type) -> Conversion | None:
    package = str(kind.__module__).partition(".")[0]
    if package == "numpy" and any(base.__name__ == "generic" for base in kind.__mro__):
        return NUMPY_SCALAR
    return STANDARD.get((package, kind.__name__))
