"""The difference between two snapshots as a patch that `git apply` takes."""

import base64
import hashlib
import stat
import string
import zlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from anyio.to_thread import run_sync

from blobstore import Digest
from ledger.files.lines import MAX_TEXT_BYTES, Hunk, diff_lines, is_binary, split_lines
from ledger.files.paths import quote_path
from ledger.files.renames import find_renames
from ledger.files.secrets import Reveal
from ledger.files.tree import Entry, Trees

_CONTEXT = 3
_LENGTH_LETTERS = (string.ascii_uppercase + string.ascii_lowercase).encode()  # A binary line holds 1 to 52 bytes.


class FileChange(NamedTuple):
    """One section of a patch. The paths differ only for a rename."""

    old_path: bytes
    new_path: bytes
    old: Entry | None
    new: Entry | None
    similarity: int = 0

    @property
    def kind(self) -> str:
        if self.old and self.new:
            return "modified" if self.old_path == self.new_path else "renamed"
        return "added" if self.new else "deleted"


def _git_mode(entry: Entry) -> bytes:
    return b"120000" if entry.is_link else b"100755" if entry.mode & stat.S_IXUSR else b"100644"


async def file_changes(trees: Trees, old_root: Digest | None, new_root: Digest | None) -> list[FileChange]:
    """What a patch can express: no empty folders, and of the permissions only the executable bit."""
    changes = await trees.compare(old_root, new_root)
    # Git cannot move a link away and write below its old name in one patch.
    renames = await find_renames(trees, [change for change in changes if not (change.old and change.old.is_link)])
    moved = {rename.old_path for rename in renames.values()}
    before = {change.path: change.old for change in changes}
    found = []
    for path, old, new in changes:
        old = old if old and not old.is_folder and path not in moved else None
        new = new if new and not new.is_folder else None
        if rename := renames.get(path):
            found.append(FileChange(rename.old_path, path, before[rename.old_path], new, rename.similarity))
        elif old and new and old.is_link != new.is_link:
            found += [FileChange(path, path, old, None), FileChange(path, path, None, new)]
        elif (old and (old.digest, _git_mode(old))) != (new and (new.digest, _git_mode(new))):
            found.append(FileChange(path, path, old, new))
    return found


def _needs_content(change: FileChange) -> bool:
    if change.old and change.new and change.old.digest == change.new.digest:
        return False
    return all(entry.size <= MAX_TEXT_BYTES for entry in (change.old, change.new) if entry)


async def patch(trees: Trees, changes: Sequence[FileChange], show: Reveal) -> AsyncIterator[str]:
    """The section for each change. `show` turns stored names and contents into those to print."""
    wanted = [entry for change in changes if _needs_content(change) for entry in (change.old, change.new) if entry]
    contents = trees.contents(wanted)
    for change in changes:
        change = change._replace(old_path=await show(change.old_path), new_path=await show(change.new_path))
        parts = list(_header(change))
        if _needs_content(change):
            old = await show(await anext(contents)) if change.old else b""
            new = await show(await anext(contents)) if change.new else b""
            parts.append(await run_sync(b"".join, _body(change, old, new)))
        elif not (change.old and change.new and change.old.digest == change.new.digest):
            parts.append(b"Binary files %s and %s differ\n" % _labels(change))
        yield b"".join(parts).decode()


def _labels(change: FileChange) -> tuple[bytes, bytes]:
    return (
        quote_path(b"a/" + change.old_path) if change.old else b"/dev/null",
        quote_path(b"b/" + change.new_path) if change.new else b"/dev/null",
    )


def _header(change: FileChange) -> Iterator[bytes]:
    old_path, new_path, old, new, similarity = change
    yield b"diff --git %s %s\n" % (quote_path(b"a/" + old_path), quote_path(b"b/" + new_path))
    if old and new:
        if _git_mode(old) != _git_mode(new):
            yield b"old mode %s\nnew mode %s\n" % (_git_mode(old), _git_mode(new))
    elif new:
        yield b"new file mode %s\n" % _git_mode(new)
    elif old:
        yield b"deleted file mode %s\n" % _git_mode(old)
    if old_path != new_path:
        yield b"similarity index %d%%\n" % similarity
        yield b"rename from %s\nrename to %s\n" % (quote_path(old_path), quote_path(new_path))


def _is_text(content: bytes) -> bool:
    """A patch is a string, so text in another encoding travels as binary."""
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return not is_binary(content)


def _git_id(entry: Entry | None, content: bytes) -> bytes:
    if entry is None:
        return b"0" * 40
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest().encode()


def _body(change: FileChange, old: bytes, new: bytes) -> Iterator[bytes]:
    as_text = _is_text(old) and _is_text(new)
    digits = 7 if as_text else 40  # Git checks a binary patch against the whole ids.
    same_mode = change.old and change.new and _git_mode(change.old) == _git_mode(change.new)
    mode = b" " + _git_mode(change.new) if same_mode and change.new else b""
    yield b"index %s..%s%s\n" % (_git_id(change.old, old)[:digits], _git_id(change.new, new)[:digits], mode)
    if not as_text:
        yield b"GIT binary patch\n"
        yield from _literal(new)
        yield from _literal(old)
    elif old != new:
        for marker, label in zip((b"---", b"+++"), _labels(change), strict=True):
            yield b"%s %s%s\n" % (marker, label, b"\t" if b" " in label else b"")
        yield from _hunks(split_lines(old), split_lines(new))


def _literal(content: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(content)
    packed = zlib.compress(content, 1)
    for start in range(0, len(packed), len(_LENGTH_LETTERS)):
        piece = packed[start : start + len(_LENGTH_LETTERS)]
        yield b"%c%s\n" % (_LENGTH_LETTERS[len(piece) - 1], base64.b85encode(piece, pad=True))
    yield b"\n"


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    groups: list[list[Hunk]] = []
    for hunk in diff_lines(old, new):
        if not groups or hunk.old_start - groups[-1][-1].old_end > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(hunk)
    for group in groups:
        first, last = group[0], group[-1]
        lead, trail = min(_CONTEXT, first.old_start), min(_CONTEXT, len(old) - last.old_end)
        done = first.old_start - lead
        yield b"@@ -%s +%s @@\n" % (
            _span(done, last.old_end + trail),
            _span(first.new_start - lead, last.new_end + trail),
        )
        for hunk in group:
            yield from _signed(b" ", old[done : hunk.old_start])
            yield from _signed(b"-", old[hunk.old_start : hunk.old_end])
            yield from _signed(b"+", new[hunk.new_start : hunk.new_end])
            done = hunk.old_end
        yield from _signed(b" ", old[done : done + trail])


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _signed(sign: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield sign + line if line.endswith(b"\n") else sign + line + b"\n\\ No newline at end of file\n"
