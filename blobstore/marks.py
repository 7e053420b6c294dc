"""A compaction's roots, held in memory because a scratch table takes ten times as long for each root."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from blobstore.blob import Digest

_MAX_ROOTS = 2_750_000
"""This many roots take about 300 MB. A few more would make the dict double its size."""
_RECENT, _FOUND = 1, 2
_FLAG_BITS = 2


@lru_cache(maxsize=4096)
def _interned(mark: int) -> int:
    """Reuse one object for equal integers. A separate object for each root would take 25% more memory."""
    return mark


class Marks:
    """A bounded set of roots. Each has a locality group, and may be recent or found in a frame."""

    def __init__(self) -> None:
        self._marks: dict[Digest, int] = {}
        """For each root: its locality group, shifted left past the flag bits, and its flags."""

    def add(self, digests: Iterable[Digest], recent: bool, groups: Mapping[Digest, int]) -> list[Digest]:
        """Mark blobs as roots. Return the digests for which there is no room."""
        marks, refused = self._marks, []
        for digest in digests:
            if (known := marks.get(digest)) is not None or len(marks) < _MAX_ROOTS:
                marks[digest] = _interned(groups.get(digest, 0) << _FLAG_BITS | recent | (known or 0) & _RECENT)
            else:
                refused.append(digest)
        return refused

    def note_found(self, digests: Iterable[Digest]) -> tuple[list[Digest], bool]:
        """Flag the roots among `digests` as found. Return the other digests, and whether any root was recent."""
        marks, others, recent = self._marks, [], 0
        for digest in digests:
            if (known := marks.get(digest)) is None:
                others.append(digest)
            else:
                marks[digest] = _interned(known | _FOUND)
                recent |= known & _RECENT
        return others, bool(recent)

    def locality_groups(self, digests: Iterable[Digest]) -> dict[Digest, int]:
        """Return the locality group of each of these blobs that is a root."""
        return {digest: self._marks[digest] >> _FLAG_BITS for digest in digests if digest in self._marks}

    def not_found(self) -> list[Digest]:
        return [digest for digest, mark in self._marks.items() if not mark & _FOUND]
