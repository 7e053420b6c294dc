"""Reading a directory without following a link or blocking on a pipe.

Everything is opened by name within an open folder, so no path can lead out of the directory.
"""

import codecs
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import FileIO
from operator import attrgetter
from typing import NamedTuple

from ledger.errors import LimitError
from ledger.files.ignore import GITIGNORE, MAX_RULES_BYTES, TRACECONFIG, GitRules, Rules

MAX_FILE_BYTES = 64 << 20
"""Larger files are skipped unless `.traceconfig` includes them."""

_LOCAL = (b"ext4 ", b"xfs ", b"btrfs ", b"zfs ", b"f2fs ", b"tmpfs ", b"overlay ")
_FINE_TICK_NS = 30_000_000
_COARSE_TICK_NS = 2_030_000_000

Stamp = tuple[int, int, int, int, int]
stamp_of: Callable[[os.stat_result], Stamp] = attrgetter("st_mode", "st_size", "st_ino", "st_mtime_ns", "st_ctime_ns")


class Skipped(NamedTuple):
    path: str
    reason: str


def is_settled(stamp: Stamp, now_ns: int) -> bool:
    """Whether any edit after `now_ns` is sure to change the stamp.

    No program can set the change time, but it moves in ticks: a second edit within one leaves no trace.
    """
    *_, modified, changed = stamp
    tick = _FINE_TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS
    return changed < now_ns - tick and abs(modified - now_ns) > tick


@cache
def stamps_folders(device: int) -> bool:
    """Whether a folder's stamp is known to move with its names. On network and FUSE mounts it may not."""
    number = b"%d:%d" % (os.major(device), os.minor(device))
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        return any(line.split()[2] == number and line.partition(b" - ")[2].startswith(_LOCAL) for line in mounts)
    return False


def stamp_in(folder: int | None, name: bytes) -> Stamp | None:
    try:
        return stamp_of(os.lstat(name, dir_fd=folder))
    except FileNotFoundError:
        return None


def open_folder(parent: int, name: bytes) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


@contextmanager
def open_root(directory: bytes) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_file(folder: int | None, name: bytes) -> FileIO:
    return FileIO(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder))


def rules_within(folder: int, prefix: bytes, outer: Rules, git: GitRules | None) -> Rules:
    """Add a folder's own rule files, and what its repository says, to the rules that reach it."""
    rules = outer if prefix else Rules.from_config(read_rules(folder, TRACECONFIG))
    rules = rules.with_repository(prefix, git) if git else rules
    text = read_rules(folder, GITIGNORE, prefix)
    return rules.with_gitignore(prefix, text) if text else rules


def read_rules(folder: int | None, name: bytes, prefix: bytes = b"") -> bytes:
    """Read a small file of rules, if it is a regular file. With no `folder`, the name is a whole path."""
    stamp = stamp_in(folder, name)
    if stamp is None or not stat.S_ISREG(stamp[0]):
        return b""
    if stamp[1] > MAX_RULES_BYTES:
        raise LimitError(f"{os.fsdecode(prefix + name)!r} is larger than {MAX_RULES_BYTES >> 20} MiB")
    with open_file(folder, name) as file:
        text = file.readall()
    # PowerShell's `>` writes UTF-16. Read as bytes it would match nothing, and let in what it should keep out.
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return text.decode("utf-16", "replace").encode()
    return text.removeprefix(codecs.BOM_UTF8)
