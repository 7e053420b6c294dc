"""The roots that a compaction was given, in memory: a table takes ten times as long for each."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from blobstore.blob import Digest

_MOST_HELD = 2_750_000
"""They take about 300 MB, and a few more would double the size of the dict."""
_RECENT, _FOUND = 1, 2
_FLAG_BITS = 2


@lru_cache(maxsize=4096)
def _shared(facts: int) -> int:
    """An integer object for each blob would take a quarter as much again."""
    return facts


class Marks:
    def __init__(self) -> None:
        self._facts: dict[Digest, int] = {}
        """A blob's kin, above its flags."""

    def add(self, digests: Iterable[Digest], recent: bool, kin: Mapping[Digest, int]) -> list[Digest]:
        """Return those for which there is no room."""
        facts, refused = self._facts, []
        for digest in digests:
            if (known := facts.get(digest)) is not None or len(facts) < _MOST_HELD:
                facts[digest] = _shared(kin.get(digest, 0) << _FLAG_BITS | recent | (known or 0) & _RECENT)
            else:
                refused.append(digest)
        return refused

    def note_found(self, digests: Iterable[Digest]) -> tuple[list[Digest], bool]:
        """Return those that are not marked, and whether any of the others is recent."""
        facts, others, recent = self._facts, [], 0
        for digest in digests:
            if (known := facts.get(digest)) is None:
                others.append(digest)
            else:
                facts[digest] = _shared(known | _FOUND)
                recent |= known & _RECENT
        return others, bool(recent)

    def kin_of(self, digests: Iterable[Digest]) -> dict[Digest, int]:
        """It leaves out those that are not marked."""
        return {digest: self._facts[digest] >> _FLAG_BITS for digest in digests if digest in self._facts}

    def not_found(self) -> list[Digest]:
        return [digest for digest, facts in self._facts.items() if not facts & _FOUND]
