"""Writing files so that a power cut leaves either all of one or none of it."""

import errno
import fcntl
import os
from pathlib import Path


def sync(descriptor: int) -> None:
    """Wait until a file is on the medium. On macOS, `fsync` leaves it in the drive's cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # Network file systems lack it.
                raise
    os.fsync(descriptor)


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path, mode: int = 0o700) -> None:
    """Create `path` and its parents, durably. Only `path` itself gets `mode`."""
    if not path.is_dir():
        make_directory(path.parent, 0o777)
        path.mkdir(mode, exist_ok=True)
        try:
            sync_directory(path.parent)
        except OSError:
            path.rmdir()  # Otherwise the next call would assume that the directory is durable.
            raise


def write_durably(path: Path, data: bytes, *, mode: int = 0o600) -> None:
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            sync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    sync_directory(path.parent)
