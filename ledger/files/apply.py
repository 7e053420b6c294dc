"""Carrying out a restore: first every new file is written beside its place, and only then is anything changed."""

import os
import re
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import BufferedWriter

from ledger.errors import IntegrityError
from ledger.files.paths import base_name, folders_above
from ledger.files.survey import FolderCursor, RestoreSteps, restored_mode

_CHANGED = "changed during the restore"


def is_staged_file(name: bytes) -> bool:
    """Whether this is a new file on its way into place, such as a restore that is killed leaves behind."""
    return re.fullmatch(rb"\.nodeledger-[0-9a-f]{12}-\d+", name) is not None


class RestoreWriter:
    """Stages the new files of a restore, then moves them into place. Its methods block, and must not overlap."""

    def __init__(self, cursor: FolderCursor, steps: RestoreSteps, folder_modes: Mapping[bytes, int]) -> None:
        self._cursor, self._steps, self._folder_modes = cursor, steps, folder_modes
        self._staged: dict[bytes, bytes] = {}
        self._stem = b".nodeledger-%s-" % os.urandom(6).hex().encode()
        self.blocked: dict[bytes, str] = {}

    def stage(self, contents: Iterable[tuple[bytes, bytes]]) -> None:
        for path, content in contents:
            if self._steps.write[path].is_link:
                if b"\0" in content:
                    raise IntegrityError(
                        f"the snapshot gives the link {os.fsdecode(path)!r} a target that none can have"
                    )
                folder, name = self._reserve(path)
                os.symlink(content, name, dir_fd=folder)
            else:
                with self.create(path) as file:
                    file.write(content)

    def create(self, path: bytes) -> BufferedWriter:
        """Open the staged copy of a file. Its permissions are never wider than those that the file will have."""
        folder, name = self._reserve(path)
        mode, old = self._steps.write[path].mode & 0o777, self._steps.displace.get(path)
        replaces = old is not None and old.entry.is_file
        if old and replaces:
            mode = restored_mode(mode, old.entry.mode)
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
        if replaces:
            os.fchmod(descriptor, mode)  # The umask narrows only new files.
        return open(descriptor, "wb")

    def _reserve(self, path: bytes) -> tuple[int, bytes]:
        prefix, folder = self._cursor.reach(path)
        name = b"%s%d" % (self._stem, len(self._staged))
        self._staged[path] = prefix + name
        return folder, name

    def commit(self) -> None:
        """Delete and replace files. A path that changed since the survey is in no snapshot, so it is left alone."""
        steps = self._steps
        emptied = set()
        for path, found in sorted(steps.displace.items()):
            if path not in self._staged or found.entry.is_folder:
                _, folder, stamp = self._cursor.nearest(path)
                if found.is_still(stamp) and found.entry.is_folder:
                    emptied.add(path)
                elif found.is_still(stamp):
                    os.unlink(base_name(path), dir_fd=folder)
                elif stamp:
                    self.blocked[path] = _CHANGED
                emptied.update(folders_above(path))
        for path in sorted(emptied - self._folder_modes.keys(), reverse=True):
            place, folder, _ = self._cursor.nearest(path)
            with suppress(OSError):  # The folder is not empty.
                if place == path:
                    os.rmdir(base_name(path), dir_fd=folder)
        for path in steps.write:
            if not self._put_in_place(path):
                self.blocked[path] = _CHANGED

    def _put_in_place(self, path: bytes) -> bool:
        is_folder = self._steps.write[path].is_folder
        source = None if is_folder else os.dup(self._cursor.reach(self._staged[path])[1])
        try:
            place, folder, stamp = self._cursor.nearest(path)
            while stamp is None and (place != path or is_folder):
                os.mkdir(base_name(place), self._folder_modes.get(place, 0) & 0o777 | stat.S_IRWXU, dir_fd=folder)
                place, folder, stamp = self._cursor.nearest(path)
            if place != path or is_folder:
                return stamp is not None and stat.S_ISDIR(stamp[0])
            if stamp and not (path in self._steps.displace and self._steps.displace[path].is_still(stamp)):
                return False
            os.rename(base_name(self._staged[path]), base_name(path), src_dir_fd=source, dst_dir_fd=folder)
            del self._staged[path]
            return True
        finally:
            if source is not None:
                os.close(source)

    def discard_staged(self) -> None:
        for staged in self._staged.values():
            with suppress(OSError):
                os.unlink(base_name(staged), dir_fd=self._cursor.reach(staged)[1])
