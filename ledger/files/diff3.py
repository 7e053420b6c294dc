"""Three-way merge of one text."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from ledger.files.lines import Hunk, diff_lines, split_lines

Side = Literal["ours", "theirs"]

_JOIN_WITHIN = 3  # As in git, conflicts this few lines apart, or with only punctuation between, are shown as one.


class MergedText(NamedTuple):
    content: bytes
    conflicted: bool


class _Piece(NamedTuple):
    """Lines of the result: a conflict if the sides differ."""

    ours: list[bytes]
    theirs: list[bytes]
    one_sided: bool = False


def merge_text(
    base: bytes, ours: bytes, theirs: bytes, *, labels: tuple[str, str], prefer: Side | None = None
) -> MergedText:
    """Combine both sides' edits. Those that overlap or touch get markers, or the preferred side."""
    pieces = list(_pieces(split_lines(base), split_lines(ours), split_lines(theirs), _narrow))
    if prefer:
        return MergedText(b"".join(line for piece in pieces for line in getattr(piece, prefer)), False)
    newline = b"\r\n" if (ours or theirs).partition(b"\n")[0].endswith(b"\r") else b"\n"
    parts, conflicted = [], False
    for piece in _join_close_conflicts(pieces):
        if piece.ours == piece.theirs:
            parts += piece.ours
            continue
        conflicted = True
        for marker, lines in ((b"<<<<<<< " + labels[0].encode(), piece.ours), (b"=======", piece.theirs)):
            parts += [marker, newline, *lines]
            if not parts[-1].endswith(b"\n"):
                parts.append(newline)
        parts += [b">>>>>>> " + labels[1].encode(), newline]
    return MergedText(b"".join(parts), conflicted)


def merge_resolving(base: bytes, ours: bytes, theirs: bytes, resolve: Callable[[bytes, bytes, bytes], bytes]) -> bytes:
    """Combine both sides' edits. Where they overlap or touch, `resolve` is given the three versions of that stretch."""

    def settled(*versions: list[bytes]) -> Iterator[_Piece]:
        yield _Piece([resolve(*map(b"".join, versions))], [])

    pieces = _pieces(split_lines(base), split_lines(ours), split_lines(theirs), settled)
    return b"".join(line for piece in pieces for line in piece.ours)


def _pieces(
    base: list[bytes], ours: list[bytes], theirs: list[bytes], on_conflict: Callable[..., Iterator[_Piece]]
) -> Iterator[_Piece]:
    done = 0
    for start, end, by_side in _regions(diff_lines(base, ours), diff_lines(base, theirs)):
        yield _Piece(base[done:start], base[done:start])
        done = end
        versions = [
            lines[hunks[0].new_start - (hunks[0].old_start - start) : hunks[-1].new_end + (end - hunks[-1].old_end)]
            for lines, hunks in zip((ours, theirs), by_side, strict=True)
            if hunks
        ]
        if len(versions) == 1:
            yield _Piece(versions[0], versions[0], one_sided=True)
        else:
            yield from on_conflict(base[start:end], *versions)
    yield _Piece(base[done:], base[done:])


def _regions(*sides: Sequence[Hunk]) -> Iterator[tuple[int, int, list[list[Hunk]]]]:
    """Stretches of the base whose hunks overlap or touch, with each side's hunks there."""
    ordered = sorted((hunk, side) for side, hunks in enumerate(sides) for hunk in hunks)
    index = 0
    while index < len(ordered):
        start = end = ordered[index][0].old_start
        by_side: list[list[Hunk]] = [[], []]
        while index < len(ordered) and ordered[index][0].old_start <= end:
            hunk, side = ordered[index]
            by_side[side].append(hunk)
            end = max(end, hunk.old_end)
            index += 1
        yield start, end, by_side


def _narrow(_: list[bytes], ours: list[bytes], theirs: list[bytes]) -> Iterator[_Piece]:
    """Leave out of a conflict the lines on which both sides agree."""
    done = 0
    for hunk in diff_lines(ours, theirs):
        yield _Piece(ours[done : hunk.old_start], ours[done : hunk.old_start])
        yield _Piece(ours[hunk.old_start : hunk.old_end], theirs[hunk.new_start : hunk.new_end])
        done = hunk.old_end
    yield _Piece(ours[done:], ours[done:])


def _join_close_conflicts(pieces: list[_Piece]) -> list[_Piece]:
    joined: list[_Piece] = []
    last_conflict = None
    for piece in pieces:
        if piece.one_sided:
            last_conflict = None
        elif piece.ours != piece.theirs:
            if last_conflict is not None:
                between = [line for agreed in joined[last_conflict + 1 :] for line in agreed.ours]
                if len(between) <= _JOIN_WITHIN or not re.search(rb"[A-Za-z0-9]", b"".join(between)):
                    del joined[last_conflict + 1 :]
                    joined[-1].ours.extend(between + piece.ours)
                    joined[-1].theirs.extend(between + piece.theirs)
                    continue
            last_conflict = len(joined)
        joined.append(piece)
    return joined
