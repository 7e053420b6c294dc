"""What this machine remembers of ledgers, outside them.

A signature cannot reveal that a log was cut short or swapped for another. The newest checkpoint seen at
each location can. And where each origin was last written tells a copy from a ledger that was moved.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json

from blobstore.files import make_directory, write_durably
from ledger.errors import IntegrityError
from ledger.log.keys import file_name
from ledger.log.notes import Checkpoint, VerifierKey, open_checkpoint

logger = logging.getLogger("ledger")


class Sighting(Struct):
    location: str
    first_key: str
    """Identifies the ledger, through rotations and adoptions."""
    key: str
    note: str

    @property
    def verifier_key(self) -> VerifierKey:
        return VerifierKey.parse(self.key)

    @property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.note, [self.verifier_key])


class Witness:
    def __init__(self, home: Path, location: str, still_holds: Callable[[str, str], bool]) -> None:
        """`still_holds(location, origin)` says whether that ledger may still be at that location."""
        self._folder = home / "seen"
        self.location = location
        self.path = self._folder / f"at-{file_name(location)}.json"
        self._still_holds = still_holds
        self._warned = False

    def seen_here(self, key: VerifierKey, first_key: VerifierKey) -> Sighting | None:
        """Return the checkpoint that the ledger now at this location has to extend."""
        here = self.last_here()
        if here is None or here.first_key != str(first_key):
            written = self.last_written(key.name)
            if written and written.location != self.location and not self.is_copy(key.name):
                return written  # It was moved here.
        return here

    def last_here(self) -> Sighting | None:
        return _read(self.path)

    def last_written(self, origin: str) -> Sighting | None:
        return _read(self._writer_path(origin))

    def is_copy(self, origin: str) -> bool:
        written = self.last_written(origin)
        return written is not None and written.location != self.location and self._still_holds(written.location, origin)

    def record(self, sighting: Sighting, *, as_writer: bool, replace: bool = False) -> None:
        """Remember a checkpoint, unless a newer one is remembered. It must already be durable and checked."""
        checkpoint = sighting.checkpoint
        paths = [self.path, self._writer_path(checkpoint.origin)] if as_writer else [self.path]
        try:
            make_directory(self._folder)
            for path in paths:
                old = None if replace else _read(path)
                if old is None or (old.first_key == sighting.first_key and old.checkpoint.size < checkpoint.size):
                    write_durably(path, json.encode(sighting))
        except OSError as error:
            if not self._warned:
                logger.warning("Cannot remember the newest checkpoint, so a cut log would go unnoticed: %s", error)
            self._warned = True

    def forget(self) -> None:
        """Drop what was seen at this location, where a new ledger is about to be made."""
        with suppress(OSError):
            self.path.unlink()

    def _writer_path(self, origin: str) -> Path:
        return self._folder / f"of-{file_name(origin)}.json"


def _read(path: Path) -> Sighting | None:
    try:
        return json.decode(path.read_bytes(), type=Sighting)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except DecodeError as error:
        raise IntegrityError(f"the remembered checkpoint in {path} is damaged; delete that file: {error}") from error
