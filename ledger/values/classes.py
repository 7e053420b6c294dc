"""Instances of users' classes, as plain data and back.

A stored class name is only ever looked up in a registry that the program filled. Nothing is imported by
name, and constructors are bypassed, so rebuilding a value runs none of the program's validation or effects.
"""

import builtins
import dataclasses
import enum
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
_BASES: tuple[type, ...] = (str, int, float, bytes, list, dict, tuple, set, frozenset)


@dataclasses.dataclass(frozen=True)
class StoredObject:
    """Stands in for a value that cannot be rebuilt: its class is not registered, or it had no exact form."""

    class_name: str
    value: Any
    form: str = "opaque"
    state: Any = None

    def __hash__(self) -> int:
        return hash(self.class_name)  # It may be a key or a set member, and its value may be a dict.


STORED_NAMES: dict[type, str] = {}
"""Names that stored values hold, and that must therefore outlive any move of a class to another file."""


def class_name(kind: type) -> str:
    if kind in STORED_NAMES:
        return STORED_NAMES[kind]
    # A spawned worker runs the main module under another name.
    return f"{'__main__' if kind.__module__ == '__mp_main__' else kind.__module__}.{kind.__qualname__}"


def _field_names(kind: type) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if issubclass(kind, msgspec.Struct):
        return list(kind.__struct_fields__)
    if hasattr(kind, "__attrs_attrs__"):
        return [attribute.name for attribute in kind.__attrs_attrs__]
    return None


def flatten(instance: Any) -> StoredObject | None:
    """Take an instance apart, or return None if its class gives no way to know its whole state."""
    kind = type(instance)
    name, attributes = class_name(kind), getattr(instance, "__dict__", None) or {}
    if isinstance(instance, enum.Enum):
        return StoredObject(name, instance.value, "enum")
    if isinstance(instance, BaseException):
        # The `args` of an OSError leave out the file names.
        arguments = instance.__reduce__()[1] if isinstance(instance, OSError) else instance.args
        return StoredObject(name, list(arguments), "exception", attributes or None)
    if hasattr(kind, "__pydantic_fields_set__"):
        state = {
            "unset": [field for field in attributes if field not in instance.__pydantic_fields_set__],
            "extra": getattr(instance, "__pydantic_extra__", None),
            "private": getattr(instance, "__pydantic_private__", None),
        }
        return StoredObject(name, attributes, "model", {k: v for k, v in state.items() if v not in (None, [])} or None)
    if (names := _field_names(kind)) is not None:
        extra = {key: value for key, value in attributes.items() if key not in names}
        return StoredObject(name, {field: getattr(instance, field) for field in names}, "fields", extra or None)
    if isinstance(instance, tuple) and hasattr(kind, "_fields"):
        return StoredObject(name, dict(zip(kind._fields, instance, strict=True)), "namedtuple")
    for base in _BASES:
        if base in kind.__mro__ and all(_is_plain(parent) for parent in kind.__mro__ if parent not in (base, object)):
            plain = str.__str__(instance) if base is str else base(instance)
            return StoredObject(name, plain, "subclass", attributes or None)
    if name in registered and all(_is_plain(parent) for parent in kind.__mro__[:-1]):
        return StoredObject(name, attributes, "attributes")
    return None


def _is_plain(kind: type) -> bool:
    """Say whether the class keeps all its state in `__dict__`."""
    is_written_in_python = not kind.__flags__ & (1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE
    return is_written_in_python and not vars(kind).get("__slots__")


def _set_attributes(instance: T, attributes: dict[str, Any] | None) -> T:
    for name, value in (attributes or {}).items():
        object.__setattr__(instance, name, value)
    return instance


def _same_fields(stored: Any, now: Any) -> None:
    if set(stored) != set(now or ()):
        raise TypeError(f"its fields were {sorted(stored)} and are now {sorted(now or ())}")


def _fields(kind: Any, stored: StoredObject) -> Any:
    if issubclass(kind, msgspec.Struct):
        return kind(**stored.value)
    values = dict(stored.value)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.default is not dataclasses.MISSING:
            values.setdefault(field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING and field.name not in values:
            values[field.name] = field.default_factory()
    _same_fields(values, _field_names(kind))
    return _set_attributes(object.__new__(kind), values | (stored.state or {}))


def _model(kind: Any, stored: StoredObject) -> Any:
    state = stored.state or {}
    absent = {name: field for name, field in kind.model_fields.items() if name not in stored.value}
    if missing := [name for name, field in absent.items() if field.is_required()]:
        raise TypeError(f"it now requires {missing}")
    added = {name: field.get_default(call_default_factory=True) for name, field in absent.items()}
    attributes = {
        "__dict__": stored.value | added,
        "__pydantic_fields_set__": {*stored.value, *state.get("extra", ())}.difference(state.get("unset", ())),
    }
    if not kind.__pydantic_root_model__:
        attributes |= {"__pydantic_extra__": state.get("extra"), "__pydantic_private__": state.get("private")}
    return _set_attributes(object.__new__(kind), attributes)


def _namedtuple(kind: Any, stored: StoredObject) -> Any:
    _same_fields(stored.value, kind._fields)
    return tuple.__new__(kind, [stored.value[name] for name in kind._fields])


def _subclass(kind: Any, stored: StoredObject) -> Any:
    base: Any = type(stored.value)
    instance = base.__new__(kind, stored.value)
    if base in (list, dict, set):
        base.__init__(instance, stored.value)
    return _set_attributes(instance, stored.state)


def _exception(kind: Any, stored: StoredObject) -> Any:
    base: Any = next(parent for parent in kind.__mro__ if parent.__module__ == "builtins")
    instance = base.__new__(kind, *stored.value)
    try:
        base.__init__(instance, *stored.value)
    except TypeError:  # The class passed its base other arguments than it kept.
        instance.args = tuple(stored.value)
    vars(instance).update(stored.state or {})
    return instance


REBUILDERS: dict[str, Callable[[Any, StoredObject], Any]] = {
    "enum": lambda kind, stored: kind(stored.value),
    "foreign": lambda kind, stored: kind(stored.value),  # An integration's registry supplies the reader.
    "exception": _exception,
    "model": _model,
    "fields": _fields,
    "namedtuple": _namedtuple,
    "subclass": _subclass,
    "attributes": lambda kind, stored: _set_attributes(object.__new__(kind), stored.value),
}


class ClassRegistry:
    """The classes that stored values may be rebuilt as. Built-in exceptions are always among them."""

    def __init__(self, *annotations: object, parent: "ClassRegistry | None" = None) -> None:
        self._classes: dict[str, type] = {}
        self._parent = parent
        for annotation in annotations:
            self.add(annotation)

    def add(self, annotation: object) -> None:
        """Add a class or every class in an annotation, and the classes of their fields."""
        aliased = getattr(annotation, "__value__", None)
        for part in (typing.get_origin(annotation), *typing.get_args(annotation), aliased):
            if part is not None and id(part) != id(annotation) and repr(part) not in self._classes:
                self._classes[repr(part)] = object  # Marks it as visited: aliases can be recursive.
                self.add(type(part) if isinstance(part, enum.Enum) else part)
        if not isinstance(annotation, type) or self._classes.get(class_name(annotation)) is annotation:
            return
        self._classes[class_name(annotation)] = annotation
        if hasattr(annotation, "__pydantic_fields_set__"):
            for field in annotation.model_fields.values():  # type: ignore[attr-defined]
                self.add(field.annotation)
            return
        with suppress(Exception):  # A name in the annotations may exist only for type checkers.
            for hint in typing.get_type_hints(annotation).values():
                self.add(hint)

    def get(self, name: str) -> type | None:
        if name in self._classes:
            return self._classes[name]
        built_in = getattr(builtins, name.removeprefix("builtins."), None) if name.startswith("builtins.") else None
        if isinstance(built_in, type) and issubclass(built_in, BaseException):
            return built_in
        return self._parent.get(name) if self._parent else None

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None


registered = ClassRegistry()


def register(kind: type[T]) -> type[T]:
    """Let stored values come back as this class, or the classes of its fields. Also a class decorator."""
    registered.add(kind)
    return kind
