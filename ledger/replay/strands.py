"""Which failures a program has not got past, when its threads and tasks make calls side by side."""

import asyncio
import threading
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from ledger.log.ids import NodeId

_REMEMBERED = 256
_clock = count()


@dataclass(eq=False, slots=True)
class Strand:
    """One task, or one job of a thread. It is first seen when it makes a call."""

    owner: int
    ancestors: tuple[int, ...]
    born: int


class Moment(NamedTuple):
    strand: Strand
    time: int


_strand: ContextVar[Strand | None] = ContextVar("ledger.strand", default=None)


def moment(*, is_async: bool) -> Moment:
    """Say where and when a call begins."""
    owner, strand = id(asyncio.current_task()) if is_async else threading.get_ident(), _strand.get()
    if strand is None or strand.owner != owner:  # It was copied from whatever started this one.
        strand = Strand(owner, (*strand.ancestors[-_REMEMBERED:], strand.born) if strand else (), next(_clock))
        _strand.set(strand)
    return Moment(strand, next(_clock))


class OpenFailures:
    """A later call that went well shows that a failure was handled, unless its strand was already running alongside."""

    def __init__(self) -> None:
        self._failed: deque[tuple[NodeId, Strand, int]] = deque(maxlen=_REMEMBERED)

    def failed(self, node: NodeId, began: Moment) -> None:
        self._failed.append((node, began.strand, next(_clock)))

    def went_well(self, began: Moment) -> None:
        here = began.strand
        for failure in list(self._failed):
            _, strand, ended = failure
            is_later = here.born > ended or (here.born in strand.ancestors and began.time > ended)
            if strand is here or is_later:
                self._failed.remove(failure)

    def nodes(self) -> list[NodeId]:
        return [node for node, *_ in self._failed]
