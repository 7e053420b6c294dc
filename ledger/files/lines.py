"""The difference between two texts, by line. Only a line feed ends a line, as in git."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import accumulate, compress, islice
from operator import getitem, ne
from typing import NamedTuple

from blobstore.sharing import agreement

MAX_TEXT_BYTES = 64 << 20
"""Larger files are not compared by line."""

_WINDOWS = (4, 64)  # How many lines ahead a short edit must end; most end at once.
_EXACT_CELLS = 1 << 29  # The exact search keeps one bit for each pair of lines: 64 MiB.
_BANDED_CELLS = 1 << 33  # The banded search is small, but its worst case takes time for each pair: a second.

_EqualRun = tuple[int, int, int]  # Equal lines: the start in each text, and how many.


class Hunk(NamedTuple):
    """`old[old_start:old_end]` became `new[new_start:new_end]`."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def split_lines(text: bytes) -> list[bytes]:
    return BytesIO(text).readlines()


def is_binary(content: bytes) -> bool:
    """Git's test: a NUL near the start."""
    return content.find(b"\0", 0, 8000) >= 0


def diff_lines(old: Sequence[bytes], new: Sequence[bytes]) -> list[Hunk]:
    """The hunks, in order, with an equal line between any two.

    They are as few lines as possible unless tens of thousands of lines lie between the first and last change.
    """
    texts = b"".join(old), b"".join(new)
    if (spans := _sparse_spans(*texts)) is None:
        return _slide(_searched_hunks(old, new), old, new)
    old_starts, new_starts = _line_starts(old), _line_starts(new)
    starts = old_starts, old_starts, new_starts, new_starts
    return _slide([Hunk(*map(bisect_left, starts, span)) for span in spans], old, new)


def diff_bytes(old: bytes, new: bytes) -> list[Hunk]:
    """As few lines as `diff_lines` finds, as offsets in bytes. Small edits cost no pass over the lines."""
    if (spans := _sparse_spans(old, new)) is not None:
        return spans
    sides = split_lines(old), split_lines(new)
    old_starts, new_starts = map(_line_starts, sides)
    starts = old_starts, old_starts, new_starts, new_starts
    return [Hunk(*map(getitem, starts, hunk)) for hunk in _slide(_searched_hunks(*sides), *sides)]


def _line_starts(lines: Sequence[bytes]) -> list[int]:
    return list(accumulate(map(len, lines), initial=0))


def _equal_lines(old: Iterable[bytes], new: Iterable[bytes], limit: int) -> int:
    """Count the equal lines at the start, up to `limit`."""
    return next(compress(range(limit), map(ne, old, new)), limit)


def _sparse_spans(old: bytes, new: bytes) -> list[Hunk] | None:
    """The usual case, in one pass: short edits, after each of which the texts agree again.

    If no line is both removed and added, no shorter answer exists. Otherwise give up.
    """
    spans: list[Hunk] = []
    removed: set[bytes] = set()
    added: set[bytes] = set()
    old_lines, new_lines = BytesIO(old), BytesIO(new)
    old_at = new_at = 0
    while True:
        if len(old) - old_at == len(new) - new_at and old.endswith(memoryview(new)[new_at:]):
            return spans
        equal = agreement(new, new_at, old, old_at, min(len(old) - old_at, len(new) - new_at), forwards=True)
        equal = max(0, old.rfind(b"\n", old_at, old_at + equal) + 1 - old_at)
        old_at, new_at = old_at + equal, new_at + equal
        for window in _WINDOWS:
            old_lines.seek(old_at)
            new_lines.seek(new_at)
            gone, come = list(islice(old_lines, window)), list(islice(new_lines, window))
            if skip := _next_match(gone, come):
                gone, come = gone[: skip[0]], come[: skip[1]]
                break
        else:
            if min(len(gone), len(come)) == window:
                return None
            gone, come = gone + old_lines.readlines(), come + new_lines.readlines()
        removed.update(gone)
        added.update(come)
        if not (removed.isdisjoint(come) and added.isdisjoint(gone)):
            return None
        spans.append(Hunk(old_at, old_at + sum(map(len, gone)), new_at, new_at + sum(map(len, come))))
        _, old_at, _, new_at = spans[-1]


def _next_match(old: Sequence[bytes], new: Sequence[bytes]) -> tuple[int, int] | None:
    for reach in range(1, max(len(old), len(new))):
        if reach < len(old) and old[reach] in new[: reach + 1]:
            return reach, new.index(old[reach])
        if reach < len(new) and new[reach] in old[:reach]:
            return old.index(new[reach]), reach
    return None


def _searched_hunks(old: Sequence[bytes], new: Sequence[bytes]) -> list[Hunk]:
    hunks: list[Hunk] = []
    old_at = new_at = 0
    for old_start, new_start, length in [*_equal_runs(old, new, anchor=True), (len(old), len(new), 0)]:
        if (old_start, new_start) != (old_at, new_at):
            if hunks and hunks[-1].old_end == old_at:
                old_at, _, new_at, _ = hunks.pop()
            hunks.append(Hunk(old_at, old_start, new_at, new_start))
        old_at, new_at = old_start + length, new_start + length
    return hunks


def _equal_runs(old: Sequence[bytes], new: Sequence[bytes], *, anchor: bool) -> Iterator[_EqualRun]:
    shorter = min(len(old), len(new))
    head = _equal_lines(old, new, shorter)
    tail = _equal_lines(reversed(old), reversed(new), shorter - head)
    yield 0, 0, head
    if head + tail < shorter:
        middle = _search(old[head : len(old) - tail], new[head : len(new) - tail], anchor=anchor)
        yield from ((head + old_at, head + new_at, length) for old_at, new_at, length in middle)
    yield len(old) - tail, len(new) - tail, tail


def _search(old: Sequence[bytes], new: Sequence[bytes], *, anchor: bool) -> Iterator[_EqualRun]:
    if set(old).isdisjoint(new):
        return
    cells = len(old) * len(new)
    cuts = _unique_pairs(old, new) if anchor and cells > _EXACT_CELLS else []
    if not cuts and cells > _BANDED_CELLS:
        cuts = [(len(old) // 2, len(new) // 2)]
    if cuts:
        for (old_at, new_at), (old_end, new_end) in zip([(0, 0), *cuts], [*cuts, (len(old), len(new))], strict=True):
            for old_start, new_start, length in _equal_runs(old[old_at:old_end], new[new_at:new_end], anchor=False):
                yield old_at + old_start, new_at + new_start, length
        return

    from rapidfuzz.distance import Indel, Levenshtein

    # rapidfuzz compares hashes; numbering the lines rules out a collision.
    numbers = {line: number for number, line in enumerate(old)}
    numbered = [numbers[line] for line in old], [numbers.get(line, len(old)) for line in new]
    edits = Indel.editops(*numbered) if cells <= _EXACT_CELLS else Levenshtein.editops(*numbered, score_hint=64)
    yield from ((block.a, block.b, block.size) for block in edits.as_matching_blocks())


def _unique_pairs(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    """The longest chain, in order on both sides, of lines that each text has once (patience sorting)."""
    old_counts, new_counts = Counter(old), Counter(new)
    places = {line: index for index, line in enumerate(new) if new_counts[line] == 1 == old_counts[line]}
    pairs = [(index, places[line]) for index, line in enumerate(old) if line in places]
    pile_tops: list[int] = []
    piles = []
    for _, place in pairs:
        piles.append(pile := bisect_left(pile_tops, place))
        pile_tops[pile : pile + 1] = [place]
    chain: list[tuple[int, int]] = []
    for pair, pile in zip(reversed(pairs), reversed(piles), strict=True):
        if pile == len(pile_tops) - 1 - len(chain):
            chain.append(pair)
    return chain[::-1]


def _slide(hunks: list[Hunk], old: Sequence[bytes], new: Sequence[bytes]) -> list[Hunk]:
    """Where repeated lines let an insertion or deletion move, join it to a neighbour or else put it last.

    Two sides of a merge then describe the same edit in the same way.
    """
    settled: list[Hunk] = []
    for index, hunk in enumerate(hunks):
        while settled and (gap := hunk.old_start - settled[-1].old_end) == _slack(hunk, old, new, -1, gap):
            before = settled.pop()
            hunk = Hunk(before.old_start, hunk.old_end - gap, before.new_start, hunk.new_end - gap)
        limit = hunks[index + 1].old_start if index + 1 < len(hunks) else len(old)
        moved = _slack(hunk, old, new, 1, limit - hunk.old_end)
        settled.append(Hunk(*(edge + moved for edge in hunk)) if moved else hunk)
    return settled


def _slack(hunk: Hunk, old: Sequence[bytes], new: Sequence[bytes], direction: int, limit: int) -> int:
    """How many lines, up to `limit`, a hunk can move down (1) or up (-1) and mean the same."""
    if hunk.old_start == hunk.old_end:
        lines, start, end = new, hunk.new_start, hunk.new_end
    elif hunk.new_start == hunk.new_end:
        lines, start, end = old, hunk.old_start, hunk.old_end
    else:
        return 0
    offsets = range(limit) if direction > 0 else range(-1, -limit - 1, -1)
    return next((moved for moved, by in enumerate(offsets) if lines[start + by] != lines[end + by]), limit)
