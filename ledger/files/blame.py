"""Which revision introduced each line of a file."""

import struct
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection
from heapq import heappop, heappush
from itertools import accumulate
from typing import NamedTuple

import msgspec

from blobstore import Digest
from ledger.files.cache import TaskCache
from ledger.files.lines import MAX_TEXT_BYTES, diff_bytes, is_binary, split_lines
from ledger.files.renames import Rename, find_renames
from ledger.files.revisions import History
from ledger.files.tree import Entry, Trees

_LOOKAHEAD = 256
_WORTH_CACHING = 3  # Versions compared.
_CACHED_PER_PATH = 8

_Place = tuple[int, bytes]  # A revision, and the file's path in it.


class Version(NamedTuple):
    """A file in one revision, and where it is in that revision's parents."""

    revision: int
    path: bytes
    entry: Entry
    sources: list[_Place]


class _Cached(msgspec.Struct, array_like=True):
    root: Digest | None
    origins: list[int]


class _Blamed(NamedTuple):
    content: bytes
    marks: bytes
    """The revision of each byte. Marking bytes, and not lines, saves splitting every version into lines."""


_mark = struct.Struct("I").pack
_WIDTH = len(_mark(0))


class Touches:
    """Which ancestors of one revision changed each path. Blaming every file then walks the history only once."""

    def __init__(self) -> None:
        self._by_path: defaultdict[bytes, list[int]] = defaultdict(list)
        self._spans: dict[int, range] = {}

    @classmethod
    async def up_to(cls, trees: Trees, history: History, newest: int) -> "Touches":
        sizes = {newest: 1}
        for number in range(newest, -1, -1):
            for order, parent in enumerate(history[number].parents if number in sizes else ()):
                sizes[parent] = sizes.get(parent, 1) + (0 if order else sizes[number])
        # Each revision gets a span that holds the spans of all that descend from it by first parents.
        touches, free = cls(), dict[int | None, int]()
        for number in sorted(sizes):
            root, parents = history[number]
            first = parents[0] if parents else None
            start = free.get(first, 0)
            touches._spans[number] = range(start, start + sizes[number])
            free[first], free[number] = start + sizes[number], start + 1
            if root != (before := None if first is None else history[first].root):
                for change in await trees.compare(before, root):
                    touches._by_path[change.path].append(number)
        return touches

    def last(self, number: int, path: bytes) -> int | None:
        """The newest of `number` and its first parents that changed `path`."""
        touched, place = self._by_path.get(path, []), self._spans[number].start
        earlier = (touched[index] for index in reversed(range(bisect_right(touched, number))))
        return next((other for other in earlier if place in self._spans[other]), None)


class Blamer:
    """Follows files through one history, sharing what it learns between them."""

    def __init__(self, trees: Trees, history: History, cache: TaskCache) -> None:
        self._trees, self._history, self._cache = trees, history, cache
        self._renames: dict[tuple[Digest | None, Digest | None], dict[bytes, Rename]] = {}
        self._earliest: dict[int, int] = {}
        self._touches: Touches | None = None

    async def expect_many_files(self, revision: int) -> None:
        """Compare each ancestor with its parent once, which pays when many files of `revision` will be blamed."""
        self._touches = await Touches.up_to(self._trees, self._history, revision)

    async def blame(self, revision: int, path: bytes) -> list[tuple[bytes, int]] | None:
        """Each line of a file that exists, with the revision that introduced it; or None if it is binary.

        A line comes from the first parent that has it, as in git.
        """
        cached = self._load(path)
        versions = await self._versions(revision, path, stop_at=cached)
        steps = _content_changes(versions)
        readers = Counter(source for step in steps for source in step.sources)
        blamed: dict[_Place, _Blamed] = {}
        contents = self._trees.contents([step.entry for step in steps])
        for step in steps:
            content = await anext(contents)
            # The newest version decides if the file is binary. It is slow to read, so wait for a binary one.
            if is_binary(content) and is_binary(await self._trees.store.get(steps[-1].entry.digest)):
                return None
            if step.path == path and step.revision in cached:
                marks = _spread(cached[step.revision].origins, content)
            else:
                marks = _inherit(content, step.revision, [blamed[source] for source in step.sources])
            blamed[step.revision, step.path] = _Blamed(content, marks)
            for source in step.sources:
                readers[source] -= 1
                if not readers[source]:
                    del blamed[source]
        lines, by_byte = split_lines(content), memoryview(marks).cast("I")
        origins = [by_byte[end - 1] for end in accumulate(map(len, lines))]
        if len(versions) >= _WORTH_CACHING:
            newest = versions[-1].revision
            cached[newest] = _Cached(self._history[newest].root, origins)
            self._cache.save("blame", path, dict(list(cached.items())[-_CACHED_PER_PATH:]))
        return list(zip(lines, origins, strict=True))

    async def changes(self, revision: int, path: bytes) -> list[Version]:
        """The versions that added, edited, renamed or changed the mode of a file, oldest first."""
        versions = await self._versions(revision, path, stop_at=())
        entries = {(version.revision, version.path): version.entry for version in versions}
        return [
            version
            for version in versions
            if not any(source[1] == version.path and entries[source] == version.entry for source in version.sources)
        ]

    async def last_seen(self, revision: int, path: bytes) -> tuple[int | None, int | None]:
        """The newest of `revision` and its first parents that has `path`, and the one after it if that lacks it."""
        lacking = None
        chain = self._first_parents(self._skip(revision, path), path, ())
        while chain:
            found = await self._trees.find_in_each([self._history[link].root for link in chain], path)
            for link, entry in zip(chain, found, strict=True):
                if entry and not entry.is_folder:
                    return link, lacking
                lacking = link
            chain = self._first_parents(chain[-1], path, ())[1:]
        return None, None

    def _load(self, path: bytes) -> dict[int, _Cached]:
        stored = self._cache.load("blame", path, dict[int, _Cached])
        return {
            number: cached
            for number, cached in (stored or {}).items()
            if number in self._history and self._history[number].root == cached.root
        }

    async def _versions(self, revision: int, path: bytes, stop_at: Collection[int]) -> list[Version]:
        """The file in `revision` and in its ancestors, oldest first. Only folders are read."""
        history = self._history
        entries: dict[_Place, Entry | None] = {}

        async def find(number: int, name: bytes) -> Entry | None:
            if (number, name) not in entries:
                chain = self._first_parents(number, name, stop_at)
                found = await self._trees.find_in_each([history[link].root for link in chain], name)
                for link, entry in zip(chain, found, strict=True):
                    entries[link, name] = entry if entry and not entry.is_folder else None
            return entries[number, name]

        versions = []
        waiting = [(-self._skip(revision, path), path)]
        queued = set()
        while waiting:
            negated, name = heappop(waiting)
            if not (entry := await find(number := -negated, name)):
                continue
            sources = []
            for parent in () if name == path and number in stop_at else history[number].parents:
                source = self._skip(parent, name), name
                if not (old := await find(*source)) and (rename := await self._rename(parent, number, name)):
                    old = await find(*(source := (self._skip(parent, rename.old_path), rename.old_path)))
                if old:
                    sources.append(source)
                    if source not in queued:
                        queued.add(source)
                        heappush(waiting, (-source[0], source[1]))
            versions.append(Version(number, name, entry, sources))
        return versions[::-1]

    def _skip(self, number: int, path: bytes) -> int:
        """Go back past revisions that left `path` alone: at least those that changed no file, as most do not."""
        if self._touches:
            return self._touches.last(number, path) or 0
        passed = []
        while number not in self._earliest:
            passed.append(number)
            root, parents = self._history[number]
            if not parents or self._history[parents[0]].root != root:
                self._earliest[number] = number
            else:
                number = parents[0]
        self._earliest.update(dict.fromkeys(passed, self._earliest[number]))
        return self._earliest[number]

    def _first_parents(self, number: int, path: bytes, stop_at: Collection[int]) -> list[int]:
        chain = [number]
        while len(chain) < _LOOKAHEAD and chain[-1] not in stop_at and (parents := self._history[chain[-1]].parents):
            chain.append(self._skip(parents[0], path))
        return chain

    async def _rename(self, parent: int, child: int, path: bytes) -> Rename | None:
        roots = self._history[parent].root, self._history[child].root
        if roots[0] is None:
            return None
        if roots not in self._renames:
            self._renames[roots] = await find_renames(self._trees, await self._trees.compare(*roots))
        return self._renames[roots].get(path)


def _content_changes(versions: list[Version]) -> list[Version]:
    """The versions to compare, oldest first. A version with the same content as a source is left out."""
    earliest_equal: dict[_Place, Version] = {}
    for version in versions:
        sources = [earliest_equal[source] for source in version.sources]
        same = [source for source in sources if source.entry.digest == version.entry.digest]
        places = [(source.revision, source.path) for source in sources if source.entry.size <= MAX_TEXT_BYTES]
        earliest_equal[version.revision, version.path] = same[0] if same else Version(*version[:3], places)
    last = earliest_equal[versions[-1].revision, versions[-1].path]
    needed, steps = {(last.revision, last.path)}, []
    for version in reversed(versions):
        if (place := (version.revision, version.path)) in needed:
            steps.append(earliest_equal[place])
            needed.update(earliest_equal[place].sources)
    return steps[::-1]


def _spread(origins: list[int], content: bytes) -> bytes:
    return b"".join([_mark(origin) * len(line) for origin, line in zip(origins, split_lines(content), strict=True)])


def _inherit(content: bytes, revision: int, sources: list[_Blamed]) -> bytes:
    marks = None
    for source in reversed(sources):
        parts: list[bytes | memoryview] = []
        inherited, done = memoryview(source.marks), 0
        for old_start, old_end, new_start, new_end in diff_bytes(source.content, content):
            own = marks[new_start * _WIDTH : new_end * _WIDTH] if marks else _mark(revision) * (new_end - new_start)
            parts += (inherited[done * _WIDTH : old_start * _WIDTH], own)
            done = old_end
        marks = b"".join([*parts, inherited[done * _WIDTH :]])
    return _mark(revision) * len(content) if marks is None else marks
