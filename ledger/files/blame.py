"""The versions of each file that lead to one revision of a task, through merges and renames."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Self

from blobstore import Digest
from ledger.files.renames import Rename, find_renames
from ledger.files.revisions import History
from ledger.files.tracing import Edit, Place, Version
from ledger.files.tree import Entry, EntryChange, Trees

_COMPARED_AT_ONCE = 256


async def edits_between(
    trees: Trees, roots: Sequence[tuple[int, Digest | None, Digest | None]]
) -> AsyncIterator[list[Edit]]:
    """Yield, in batches, the edits of revisions that are each given with their snapshots before and after."""
    for start in range(0, len(roots), _COMPARED_AT_ONCE):
        batch = roots[start : start + _COMPARED_AT_ONCE]
        changes = await trees.compare_each([(before, after) for _, before, after in batch])
        yield [
            Edit(number, path, _as_file(old), _as_file(new))
            for (number, _, _), changed in zip(batch, changes, strict=True)
            for path, old, new in changed
            if _as_file(old) or _as_file(new)
        ]


def _as_file(entry: Entry | None) -> Entry | None:
    return None if entry is None or entry.is_folder else entry


class Ancestry:
    """What the ancestors of one revision did to each path. Make it with `await Ancestry.of(…)`."""

    def __init__(self, trees: Trees, history: History, newest: int) -> None:
        self._trees, self._history, self._newest = trees, history, newest
        self.edits: list[Edit] = []
        self._by_path = defaultdict[bytes, list[Edit]](list)
        self._spans: dict[int, range] = {}
        """Each revision's span holds the spans of all that descend from it by first parents."""
        self._first_with_files: dict[int, int] = {}
        """The oldest of a revision's first parents that has a snapshot. Its files may be many, and are not listed."""
        self._renames: dict[tuple[int, int], dict[bytes, Rename]] = {}

    @classmethod
    async def of(cls, trees: Trees, history: History, newest: int) -> Self:
        self, sizes = cls(trees, history, newest), {newest: 1}
        for number in range(newest, -1, -1):
            for order, parent in enumerate(history[number].parents if number in sizes else ()):
                sizes[parent] = sizes.get(parent, 1) + (0 if order else sizes[number])
        free, changed = dict[int | None, int](), list[tuple[int, Digest | None, Digest | None]]()
        for number in sorted(sizes):
            root, parents = history[number]
            first = parents[0] if parents else None
            start = free.get(first, 0)
            self._spans[number] = range(start, start + sizes[number])
            free[first], free[number] = start + sizes[number], start + 1
            if first is None or history[first].root is None:
                self._first_with_files[number] = number
            else:
                self._first_with_files[number] = self._first_with_files[first]
                if root != history[first].root:
                    changed.append((number, history[first].root, root))
        edits = [edit async for batch in edits_between(trees, changed) for edit in batch]
        for edit in edits:
            self._by_path[edit.path].append(edit)
        self.edits = [edit for edit in edits if edit.old]  # A new file removes no line, so it need not be read.
        return self

    async def versions(self, path: bytes) -> tuple[list[Version], Version]:
        """See `FileHistories`."""
        wanted = await self._last_edit(self._newest, path)
        found = await self._reach([*self._by_path.get(path, ()), wanted])
        return list(found.values()), found[wanted.revision, path]

    async def changes(self, path: bytes) -> list[Version]:
        """The versions that added, edited, renamed, changed the mode of or at last deleted a file, oldest first."""
        last = await self._last_edit(self._newest, path)
        deletion = [Version(last.revision, path, None, [])] if last.old and not last.new else []
        if deletion:
            last = await self._last_edit(self._history[last.revision].parents[0], path)
        return [
            version
            for version in (await self._reach([last] if last.new else [])).values()
            if not any(source.path == version.path and source.entry == version.entry for source in version.sources)
        ] + deletion

    async def _last_edit(self, number: int, path: bytes) -> Edit:
        """The newest edit of `path` by `number` and its first parents."""
        edits, place = self._by_path.get(path, []), self._spans[number].start
        for index in reversed(range(bisect_right(edits, number, key=lambda edit: edit.revision))):
            if place in self._spans[edits[index].revision]:
                return edits[index]
        first = self._first_with_files[number]
        return Edit(first, path, None, _as_file(await self._trees.find(self._history[first].root, path)))

    async def _reach(self, edits: Iterable[Edit]) -> dict[Place, Version]:
        """The versions that these edits made and all that they continue, oldest first."""
        waiting, made = list(edits), dict[Place, tuple[Edit, list[Edit]]]()
        while waiting:
            edit = waiting.pop()
            if (edit.revision, edit.path) not in made:
                made[edit.revision, edit.path] = edit, (sources := await self._sources(edit))
                waiting += sources
        versions: dict[Place, Version] = {}
        for place in sorted(made):
            edit, sources = made[place]
            versions[place] = Version(*place, edit.new, [versions[each.revision, each.path] for each in sources])
        return versions

    async def _sources(self, edit: Edit) -> list[Edit]:
        parents, sources = self._history[edit.revision].parents, []
        if edit.new is None:  # A file that was only renamed lost no lines.
            renames = await self._renames_since(parents[0], edit.revision) if edit.old else {}
            is_deleted = edit.old and all(rename.old_path != edit.path for rename in renames.values())
            return [await self._last_edit(parents[0], edit.path)] if is_deleted else []
        for parent in parents:
            source = await self._last_edit(parent, edit.path)
            if not source.new and (rename := (await self._renames_since(parent, edit.revision)).get(edit.path)):
                source = await self._last_edit(parent, rename.old_path)
            if source.new:
                sources.append(source)
        return sources

    async def _renames_since(self, parent: int, child: int) -> dict[bytes, Rename]:
        if (parent, child) not in self._renames:
            before, after = self._history[parent].root, self._history[child].root
            changes: list[EntryChange] = await self._trees.compare(before, after) if before else []
            self._renames[parent, child] = await find_renames(self._trees, changes)
        return self._renames[parent, child]
