"""Work that waits, written once as a generator of steps, and driven by blocking and by async callers."""

import asyncio
import os
from collections.abc import Callable, Generator
from concurrent import futures
from contextlib import closing
from contextvars import Context
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Wait(NamedTuple):
    """Until the future is done, or for this long."""

    future: "futures.Future[None]"
    seconds: float


Steps = Generator[Callable[[], object] | Wait, None, None]


class _Workers:
    """Not the loop's own pool, which the program's work may have filled."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pool = futures.ThreadPoolExecutor(32, thread_name_prefix="nodeledger")


_workers = _Workers()
os.register_at_fork(after_in_child=_workers.reset)


async def in_thread(work: Callable[[], T]) -> T:
    """If the caller is cancelled, the work still happens."""
    future = Context().run(_workers.pool.submit, work)
    return await asyncio.shield(asyncio.wrap_future(future))


def drive(steps: Steps) -> None:
    with closing(steps):
        for step in steps:
            if isinstance(step, Wait):
                futures.wait([step.future], step.seconds)
            else:
                Context().run(step)  # So that the ledger's own threads do not pass for the program's.


async def adrive(steps: Steps) -> None:
    with closing(steps):
        for step in steps:
            if isinstance(step, Wait):
                await asyncio.wait([asyncio.wrap_future(step.future)], timeout=step.seconds)
            else:
                await in_thread(step)
