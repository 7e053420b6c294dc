"""Recording what other frameworks and programs do. Each framework is an optional extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from ledger.errors import MissingExtraError


@contextmanager
def needing(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import of a framework into the advice to install its extra."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(feature, extra) from error
