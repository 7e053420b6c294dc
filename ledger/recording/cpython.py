"""The two private names of CPython's `threading` that recording needs. Both exist from 3.9 to 3.14."""

import threading
from collections.abc import Callable
from contextlib import suppress

_POOL_MODULES = ("concurrent.futures.thread", "multiprocessing.pool")


def is_pool_worker(thread: threading.Thread) -> bool:
    return getattr(getattr(thread, "_target", None), "__module__", None) in _POOL_MODULES


def before_thread_pools_stop(function: Callable[[], object]) -> None:
    """Call a function at exit, earlier than `atexit` would: while it can still use thread pools, as S3 does."""
    with suppress(RuntimeError):  # The interpreter is exiting already.
        threading._register_atexit(function)  # type: ignore[attr-defined]
