"""What is known of a skill before it is called."""

import inspect
import os
import subprocess
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from types import CodeType, ModuleType
from typing import Any

from blobstore import digest_of
from ledger.errors import InvalidInputError
from ledger.log.events import KINDS, Kind
from ledger.tasks.change import MAX_NAME
from ledger.values import UNMASKED, ClassRegistry, Encoded, Masker, Originals, encode, registered
from ledger.values.classes import class_name

_Parameter = inspect.Parameter
_RECEIVERS = ("self", "cls")
RECEIVER = "self"
"""Stands for a method's receiver in `exclude` and `ignore`. `self.NAME` stands for one of its attributes."""


@dataclass(eq=False)
class Definition:
    """A skill's options, as `ledger.skill` describes them, and its function."""

    name: str
    kind: Kind = "tool"
    version: str | None = None
    context: Mapping[str, Any] = field(default_factory=dict)
    idempotent: bool = False
    key: Callable[..., object] | None = None
    critical: bool = False
    exclude: Collection[str] = ()
    fingerprints_only: bool = False
    agent: str | None = None
    ignore: Collection[str] = ()
    function: Callable[..., Any] | None = None
    owner: str = ""
    """The class in which the function was defined, if any."""
    observed: bool = False
    """The code runs whatever the record says, so a replay can neither skip it nor refuse it."""
    revive: Callable[[Mapping[str, Any], Any], BaseException | None] | None = None
    """Makes the exception of a recorded error and output, where the stored one will not do."""
    since_rules: int = 1
    """The first version of the matching rules under which such calls were recorded."""
    encoded_context: tuple[Masker, Encoded | None, Originals] | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InvalidInputError(f"a kind is one of {', '.join(KINDS)}, not {self.kind!r}")
        for what, text in (("name", self.name), ("version", self.version or "-"), ("agent", self.agent or "-")):
            if not isinstance(text, str) or not 0 < len(text) <= MAX_NAME:
                raise InvalidInputError(f"a skill's {what} is text of 1 to {MAX_NAME} characters, not {text!r:.80}")
        if self.key is not None and not callable(self.key):
            raise InvalidInputError("key= takes a function of the skill's arguments, such as `lambda client, url: url`")
        if not isinstance(self.context, Mapping):
            raise InvalidInputError(f"context= takes a mapping, not {type(self.context).__name__}")

    @property
    def may_repeat(self) -> bool:
        return self.idempotent or self.kind == "model"

    @cached_property
    def full_context(self) -> dict[str, Any]:
        code = getattr(self.function and inspect.unwrap(self.function), "__code__", None)
        commit = _git_commit(os.path.dirname(code.co_filename)) if code and os.path.isfile(code.co_filename) else None
        return {"git_commit": commit, **self.context} if commit else dict(self.context)

    @cached_property
    def return_type(self) -> Any:
        """None if the skill has no annotation for it that can be read."""
        return self._annotations.get("return")

    @cached_property
    def classes(self) -> ClassRegistry:
        """Those that the skill's annotations name, and the exceptions that its module can name."""
        if self.function is None:
            return registered
        return _Families(*_exception_classes(self._names), *self._annotations.values(), parent=registered)

    @cached_property
    def _names(self) -> dict[str, Any]:
        function = self.function and inspect.unwrap(self.function)
        names = dict(getattr(function, "__globals__", {}))
        with suppress(TypeError, ValueError):  # It is not a plain function, or a variable has no value yet.
            names.update(inspect.getclosurevars(function).nonlocals if function else {})
        return names

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        found = {}
        for name, annotation in getattr(self.function and inspect.unwrap(self.function), "__annotations__", {}).items():
            holder = type("Holder", (), {"__annotations__": {"value": annotation}})
            with suppress(Exception):  # One by one, because a name may exist only for type checkers.
                found[name] = typing.get_type_hints(holder, self._names, {})["value"]
        return found


class _Families(ClassRegistry):
    """Naming a class, such as `BaseMessage`, admits its subclasses. Naming `object` or `dict` does not."""

    def get(self, name: str) -> type | None:
        if found := super().get(name):
            return found
        family = [kind for kind in list(self._classes.values()) if kind.__module__ not in ("builtins", "typing")]
        for kind in family:
            family += type.__subclasses__(kind)
            found = kind if class_name(kind) == name else found  # Where a name was used twice, the later one wins.
        self.add(found)
        return found


def _exception_classes(names: Mapping[str, Any]) -> Iterator[type]:
    for value in names.values():
        for candidate in list(vars(value).values()) if type(value) is ModuleType else (value,):
            if issubclass(type(candidate), type) and issubclass(candidate, BaseException):
                yield candidate


@cache
def _git_commit(directory: str) -> str | None:
    if "site-packages" in directory:  # A repository around an installed package is not that package's.
        return None
    try:
        command = ["git", "-C", directory or ".", "rev-parse", "--verify", "--quiet", "HEAD"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None


def source_context(function: Callable[..., Any]) -> dict[str, Any]:
    """Read this when the skill is defined: an agent may edit the file afterwards."""
    found: dict[str, Any] = {}
    if description := inspect.getdoc(function) if inspect.isroutine(function) else None:
        found["description"] = description
    try:
        found["source_hash"] = digest_of(inspect.getsource(function).encode()).hex()
    except (OSError, TypeError, SyntaxError):
        if code := getattr(inspect.unwrap(function), "__code__", None):
            found["source_hash"] = encode(_compiled(code), UNMASKED, {}).fingerprint.hex()
    return found


def _compiled(code: CodeType) -> list[Any]:
    constants = [_compiled(item) if isinstance(item, CodeType) else item for item in code.co_consts]
    return [code.co_code, code.co_names, constants]


def owner_of(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__qualname__", "")
    return name.rpartition("<locals>.")[2].rpartition(".")[0]


class Binder:
    """Names a call's arguments, so that `f(1)` and `f(x=1)` are one call. It is much faster than `Signature.bind`."""

    def __init__(self, function: Callable[..., Any], named: Collection[str]) -> None:
        """`named` are the arguments that the skill's options speak of."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = [_Parameter("kwargs", _Parameter.VAR_KEYWORD)]
        takes_any = any(each.kind is _Parameter.VAR_KEYWORD for each in parameters)
        unknown = {name for name in named if name.partition(".")[0] != RECEIVER} - {each.name for each in parameters}
        if unknown and not takes_any:
            raise InvalidInputError(
                f"exclude= or ignore= names {', '.join(sorted(unknown))}, which the skill does not take"
            )
        self._positional = [each.name for each in parameters if each.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self._rest = next((each.name for each in parameters if each.kind is _Parameter.VAR_POSITIONAL), "args")
        by_position = (_Parameter.POSITIONAL_ONLY, _Parameter.VAR_POSITIONAL)
        self._not_keywords = {each.name for each in parameters if each.kind in by_position}
        self._receiver = next((name for name in self._positional[:1] if name in _RECEIVERS), None)
        # A default with no exact form is a marker for "not given", and would only stop the call from matching.
        self._defaults = [
            (each.name, each.default)
            for each in parameters
            if each.default is not each.empty and encode(each.default, UNMASKED, {}).exact
        ]
        self._bound_to = _bound_to(function)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(self._positional, args))  # noqa: B905 - Passing `strict` costs more than the rest.
        if len(args) > len(arguments):
            arguments[self._rest] = list(args[len(arguments) :])
        if kwargs and self._not_keywords:  # A keyword with such a parameter's name belongs to `**kwargs`.
            arguments.update({f"**{name}" if name in self._not_keywords else name: v for name, v in kwargs.items()})
        elif kwargs:
            arguments.update(kwargs)
        for name, default in self._defaults:
            arguments.setdefault(name, default)
        if self._receiver:
            arguments.pop(self._receiver, None)
        return arguments

    def receiver(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Return the object that a method is called on, or None."""
        if self._receiver:
            return args[0] if args else kwargs.get(self._receiver)
        return self._bound_to


def _bound_to(function: Callable[..., Any]) -> object:
    """A bound method has its receiver already. A callable object is its own, and so is a `partial` of arguments."""
    if isinstance(function, partial):
        return function if function.args else _bound_to(function.func)
    function = inspect.unwrap(function, stop=inspect.ismethod)
    return function.__self__ if inspect.ismethod(function) else None if inspect.isroutine(function) else function
