"""Telling storage that will plainly vanish, as a container's own does, from storage that lasts. Only Linux says."""

import os
import re
from contextlib import suppress
from pathlib import Path

MOUNT_TABLE = Path("/proc/self/mountinfo")
_MEMORY = ("tmpfs", "ramfs")
_CONTAINER_LAYERS = ("overlay", "aufs", "fuse.fuse-overlayfs")


def vanishing_storage(path: Path) -> str | None:
    """Describe the storage that this path is on, if that goes with the container or the next restart."""
    real, found, depth = Path(os.path.realpath(path)), None, 0
    with suppress(OSError):
        for line in os.fsdecode(MOUNT_TABLE.read_bytes()).split("\n")[:-1]:
            fields = line.split(" ")
            source, point, kind = fields[3], Path(_unescaped(fields[4])), fields[fields.index("-", 6) + 1]
            if real.is_relative_to(point) and len(point.parts) >= depth:  # A later mount covers an earlier one.
                found, depth = _describe(source, point, kind), len(point.parts)
    return found


def _describe(source: str, point: Path, kind: str) -> str | None:
    if kind in _MEMORY:
        return "a file system in memory"
    if kind in _CONTAINER_LAYERS and point == Path("/"):
        return "the container's own file system"
    return "an emptyDir volume" if "kubernetes.io~empty-dir" in source else None


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
