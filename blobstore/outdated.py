"""The one retry of a write that another writer, or a collection, overtook."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from blobstore.errors import OutdatedError

F = TypeVar("F", bound=Callable[..., Any])


def retry_if_outdated(attempt: F) -> F:
    """Call a function, async or not, until it no longer raises `OutdatedError`.

    The function must read afresh all that its write depends on. There is no pause and no limit, because each
    failure means that someone else has made progress.
    """

    def blocking(*arguments: Any, **options: Any) -> Any:
        while True:
            with suppress(OutdatedError):
                return attempt(*arguments, **options)

    async def awaited(*arguments: Any, **options: Any) -> Any:
        while True:
            with suppress(OutdatedError):
                return await attempt(*arguments, **options)

    return cast(F, functools.wraps(attempt)(awaited if inspect.iscoroutinefunction(attempt) else blocking))
