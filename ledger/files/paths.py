"""Which paths a snapshot may hold, and how they are shown."""

import os
import re

from ledger.errors import InvalidInputError, LimitError

MAX_DEPTH = 128
MAX_NAME_BYTES = 255

_NEEDS_QUOTING = re.compile(rb'[^ -~]|["\\]')
_ESCAPES = {b"\t": rb"\t", b"\n": rb"\n", b"\r": rb"\r", b'"': rb"\"", b"\\": rb"\\"}


def is_safe_name(name: bytes) -> bool:
    """Whether writing this name stays inside its folder and out of git's, also where case is ignored."""
    return name.lower() not in (b"", b".", b"..", b".git") and b"/" not in name and b"\0" not in name


def parse_path(path: str | os.PathLike[str]) -> bytes:
    """Check a user's file name and return it as a snapshot holds it."""
    try:
        raw = os.fsencode(path)
    except (TypeError, UnicodeEncodeError) as error:
        raise InvalidInputError(f"{path!r} is not a file name: {error}") from error
    names = [name for name in raw.split(b"/") if name not in (b"", b".")]
    if raw.startswith(b"/") or not names or not all(map(is_safe_name, names)):
        raise InvalidInputError(f"{path!r} is not a file name: it must be relative, without '..', '.git' or NUL")
    if len(names) > MAX_DEPTH or max(map(len, names)) > MAX_NAME_BYTES:
        raise LimitError(f"a path holds at most {MAX_DEPTH} names of {MAX_NAME_BYTES} bytes: {os.fsdecode(raw[:80])!r}")
    return b"/".join(names)


def base_name(path: bytes) -> bytes:
    return path.rpartition(b"/")[2]


def folders_above(path: bytes) -> list[bytes]:
    """The folders that hold `path`, outermost first, without the root."""
    names = path.split(b"/")
    return [b"/".join(names[:depth]) for depth in range(1, len(names))]


def quote_path(path: bytes) -> bytes:
    """Spell a path as git does in a patch: C-quoted unless it is plain ASCII."""
    escaped = _NEEDS_QUOTING.sub(lambda found: _ESCAPES.get(found[0], b"\\%03o" % found[0][0]), path)
    return path if escaped == path else b'"' + escaped + b'"'
