"""What this machine remembers of ledgers, outside them.

A signature cannot reveal that a log was cut short or swapped for another. The newest checkpoint seen at
each location can. And where each origin was last written tells a copy from a ledger that was moved.

Sightings are synced, so they are saved only now and then. Between them, each commit leaves a mark, which is
not synced: it outlasts a killed writer, though perhaps not a power cut.
"""

import logging
import os
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace as replaced

from blobstore.files import make_directory, write_durably
from ledger.errors import IntegrityError
from ledger.log.keys import file_name
from ledger.log.signed_notes import Checkpoint, VerifierKey, format_note, open_checkpoint

logger = logging.getLogger("ledger")
_MARK = struct.Struct(">Q32s64s")
"""The size, root and signature of a checkpoint."""


class SeenCheckpoint(Struct):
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


class SeenCheckpoints:
    def __init__(self, home: Path, location: str, still_holds: Callable[[str, str], bool]) -> None:
        """`still_holds(location, origin)` says whether that ledger may still be at that location."""
        self._folder = home / "seen"
        self.location = location
        self.path = self._folder / f"at-{file_name(location)}.json"
        self._still_holds = still_holds
        self._warned = False
        self._marks: int | None = None

    def seen_here(self, key: VerifierKey, first_key: VerifierKey) -> SeenCheckpoint | None:
        """Return the checkpoint that the ledger now at this location has to extend."""
        here = self.last_here()
        if here is None or here.first_key != str(first_key):
            written = self.last_written(key.name)
            if written and written.location != self.location and not self.is_copy(key.name):
                return written  # It was moved here.
        return here

    def last_here(self) -> SeenCheckpoint | None:
        return self._with_mark(_read(self.path))

    def last_written(self, origin: str) -> SeenCheckpoint | None:
        return self._with_mark(_read(self._writer_path(origin)))

    def is_copy(self, origin: str) -> bool:
        written = self.last_written(origin)
        return written is not None and written.location != self.location and self._still_holds(written.location, origin)

    def record(self, sighting: SeenCheckpoint, *, as_writer: bool, replace: bool = False) -> None:
        """Remember a checkpoint, unless a newer one is remembered. It must already be durable and checked."""
        checkpoint = sighting.checkpoint
        paths = [self.path, self._writer_path(checkpoint.origin)] if as_writer else [self.path]
        try:
            make_directory(self._folder)
            if replace or not self.path.exists():  # The mark must not bring back what was forgotten on purpose.
                with suppress(FileNotFoundError):
                    os.truncate(self._mark_path(self.location), 0)
            for path in paths:
                old = None if replace else _read(path)
                if old is None or (old.first_key == sighting.first_key and old.checkpoint.size < checkpoint.size):
                    write_durably(path, json.encode(sighting))
        except OSError as error:
            self._warn(error)

    def mark(self, checkpoint: Checkpoint, signature: bytes) -> None:
        """Note a durable commit, after a sighting with the same key was recorded."""
        try:
            if self._marks is None:
                self._marks = os.open(self._mark_path(self.location), os.O_WRONLY | os.O_CREAT, 0o600)
            os.pwrite(self._marks, _MARK.pack(checkpoint.size, checkpoint.root, signature), 0)
        except OSError as error:
            self._warn(error)

    def close(self) -> None:
        marks, self._marks = self._marks, None
        if marks is not None:
            with suppress(OSError):
                os.close(marks)

    def forget(self) -> None:
        """Drop what was seen at this location, where a new ledger is about to be made."""
        with suppress(OSError):
            self.path.unlink()

    def _with_mark(self, seen: SeenCheckpoint | None) -> SeenCheckpoint | None:
        """A mark that is torn, or is of another key, fails its signature and is passed over."""
        if seen is not None:
            with suppress(OSError, struct.error):
                size, root, signature = _MARK.unpack(self._mark_path(seen.location).read_bytes())
                key = seen.verifier_key
                text = Checkpoint(key.name, size, root).text
                if key.signed(text, signature) and size > seen.checkpoint.size:
                    return replaced(seen, note=format_note(text, key, signature))
        return seen

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            logger.warning("Cannot remember the newest checkpoint, so a cut log would go unnoticed: %s", error)
        self._warned = True

    def _mark_path(self, location: str) -> Path:
        return self._folder / f"at-{file_name(location)}.mark"

    def _writer_path(self, origin: str) -> Path:
        return self._folder / f"of-{file_name(origin)}.json"


def _read(path: Path) -> SeenCheckpoint | None:
    try:
        return json.decode(path.read_bytes(), type=SeenCheckpoint)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (DecodeError, RecursionError) as error:
        raise IntegrityError(f"the remembered checkpoint in {path} is damaged; delete that file: {error}") from error
