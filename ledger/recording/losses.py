"""Telling the log how many queued calls never reached it, even if the program that made them has ended."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from blobstore import digest_of
from blobstore.sql import Session
from ledger.log import Draft, Log
from ledger.log.events import Noted, new_event
from ledger.log.ids import POLICIES
from ledger.log.keys import home

CALLS_LOST = "calls_lost"
_FILE_NAME = re.compile(r"(\d{1,18})-(\d{1,17})-(\d{1,17})-([0-9a-f]{16})")
logger = logging.getLogger("ledger")


@dataclass
class Loss:
    """So many calls, which ended between two times."""

    calls: int
    first: int
    last: int
    id: str = field(default_factory=lambda: os.urandom(8).hex())

    def record(self, log: Log) -> None:
        """Block while it is appended. Doing so again adds nothing."""

        def is_new(session: Session) -> bool:
            row = log.state.index.task(session, POLICIES)
            earlier = log.events_at(session, log.state.index.events_of(session, row.id)) if row else []
            return all(event.body != note for _, event in earlier)

        note = Noted(CALLS_LOST, asdict(self))
        log.writer.append_blocking(Draft([new_event(POLICIES, note)], decide=is_new))

    def leave_word(self, url: str) -> Path:
        """Keep it for the next program that records to this ledger. The file is empty, as the disk may be full."""
        path = _folder(url) / f"{self.calls}-{self.first}-{self.last}-{self.id}"
        try:
            home().mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        except OSError as error:
            logger.error("the ledger will not learn of %d calls that were lost: %s", self.calls, error)
        return path


def record_earlier_losses(log: Log, url: str) -> None:
    for path in sorted(_folder(url).glob("*")):
        if found := _FILE_NAME.fullmatch(path.name):
            Loss(int(found[1]), int(found[2]), int(found[3]), found[4]).record(log)
            with suppress(OSError):
                path.unlink()


def _folder(url: str) -> Path:
    return home() / "lost" / digest_of(os.fsencode(url)).hex()[:16]
