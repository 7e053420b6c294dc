"""How a library's type is stored as plain data, and rebuilt."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple


class Conversion(NamedTuple):
    """How the values of one type are stored and rebuilt."""

    tag: str
    flatten: Callable[[Any], Any]
    """Returns simpler values, which are then encoded in turn. Raises `ValueError` if that would lose something."""
    rebuild: Callable[[Any], Any]


@functools.cache
def class_of(package: str, name: str) -> Any:
    """Import a class when a value first needs it, so that starting stays quick. Never pass it a stored name."""
    return getattr(importlib.import_module(package), name)
