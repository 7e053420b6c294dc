"""Three-way merge of snapshots."""

import stat
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from anyio.to_thread import run_sync

from blobstore import Digest
from ledger.files.diff3 import Side, merge_text
from ledger.files.lines import MAX_TEXT_BYTES, is_binary
from ledger.files.paths import folders_above
from ledger.files.renames import find_renames
from ledger.files.revisions import History, merge_bases
from ledger.files.tree import Entry, Trees

ConflictKind = Literal["content", "binary", "add/add", "modify/delete", "rename/delete", "rename/rename", "file/folder"]


class Merged(NamedTuple):
    root: Digest
    conflicts: dict[bytes, ConflictKind]


class _Placed(NamedTuple):
    path: bytes
    entry: Entry


@dataclass
class _Edits:
    """What one side did since the base."""

    originals: dict[bytes, Entry]
    fates: dict[bytes, _Placed | None]
    """By path in the base: what became of each leaf that changed."""
    added: dict[bytes, Entry]

    @classmethod
    async def between(cls, trees: Trees, base: Digest | None, side: Digest | None) -> "_Edits":
        changes = await trees.compare(base, side)
        renames = await find_renames(trees, changes)
        edits = cls({}, {}, {})
        for path, old, new in changes:
            stays = old and new and old.is_folder == new.is_folder
            if old:
                edits.originals[path] = old
                edits.fates.setdefault(path, _Placed(path, new) if new and stays else None)
            if new and path in renames:
                edits.fates[renames[path].old_path] = _Placed(path, new)
            elif new and not stays:
                edits.added[path] = new
        return edits

    def placed(self) -> Iterable[_Placed]:
        yield from filter(None, self.fates.values())
        yield from map(_Placed._make, self.added.items())


async def merge_revisions(
    trees: Trees, history: History, ours: int, theirs: int, *, labels: tuple[str, str], prefer: Side | None = None
) -> Merged:
    """Merge two revisions from their nearest common ancestor. The new blobs are left in `trees`.

    `prefer` settles every conflict for one side and keeps the other's clean changes.
    """
    base = await _base(trees, history, [ours], theirs)
    return await _Merge(trees, labels, prefer).run(base, history[ours].root, history[theirs].root)


async def _base(trees: Trees, history: History, ours: list[int], theirs: int) -> Digest | None:
    """Where merges crossed there are several nearest ancestors: their own merge is the base, as in git."""
    bases = merge_bases(history, ours, [theirs])
    root = history[bases[0]].root if bases else None
    for count, other in enumerate(bases[1:], start=1):
        older = await _base(trees, history, bases[:count], other)
        merge = _Merge(trees, ("base 1", "base 2"), prefer=None, makes_base=True)
        root = (await merge.run(older, root, history[other].root)).root
    return root


class _Merge:
    """Follows each changed leaf to its new path, then settles the paths that two leaves claim."""

    def __init__(self, trees: Trees, labels: tuple[str, str], prefer: Side | None, *, makes_base: bool = False) -> None:
        self._trees = trees
        self._labels = labels
        self._prefer = prefer
        # A merged base takes neither side of a conflict, or the merge built on it would silently take the other.
        self._makes_base = makes_base
        self._claims: dict[Side, dict[bytes, Entry]] = {"ours": {}, "theirs": {}}
        self._conflicts: dict[bytes, ConflictKind] = {}

    async def run(self, base: Digest | None, ours: Digest | None, theirs: Digest | None) -> Merged:
        our_edits, their_edits = [await _Edits.between(self._trees, base, side) for side in (ours, theirs)]
        self._claims["ours"].update(our_edits.added)
        self._claims["theirs"].update(their_edits.added)
        originals = our_edits.originals | their_edits.originals
        for path, entry in originals.items():
            original = _Placed(path, entry)
            await self._follow(original, our_edits.fates.get(path, original), their_edits.fates.get(path, original))
        result = await self._settle_shared_paths()
        await self._settle_files_against_folders(result, ours)
        current = {path: entry for path, entry in originals.items() if path not in our_edits.fates}
        current.update(our_edits.placed())
        changes = {path: result.get(path) for path in current | result if current.get(path) != result.get(path)}
        root = await self._trees.edit(ours, changes, like=theirs)
        return Merged(root, {} if self._prefer else dict(sorted(self._conflicts.items())))

    async def _follow(self, base: _Placed, ours: _Placed | None, theirs: _Placed | None) -> None:
        fates: dict[Side, _Placed | None] = {"ours": ours, "theirs": theirs}
        if ours and theirs and ours.path != theirs.path:
            # A link that replaced a file, or the reverse, is a new thing: it does not follow the old one's rename.
            for side, fate in fates.items():
                if fate and fate.entry.is_link != base.entry.is_link:
                    self._claim(side, fate, None)
                    fates[side] = None
        if ours and theirs and all(fates.values()):
            entry, conflict = await self._combine(base.path, base.entry, ours.entry, theirs.entry)
            moves = {side: fate.path for side, fate in fates.items() if fate and fate.path != base.path}
            if len(set(moves.values())) == 2:
                conflict = "rename/rename"
                moves = {self._prefer: moves[self._prefer]} if self._prefer else moves
            for side, path in (moves or {"ours": base.path}).items():
                self._claim(side, _Placed(path, entry), conflict)
            return
        for side, kept in fates.items():
            if kept and kept != base and not kept.entry.is_folder and self._prefer in (None, side):
                conflict = "modify/delete" if kept.path == base.path else "rename/delete"
                self._claim(side, base if self._makes_base else kept, conflict)

    def _claim(self, side: Side, placed: _Placed, conflict: ConflictKind | None) -> None:
        self._claims[side][placed.path] = placed.entry
        if conflict:
            self._conflicts[placed.path] = conflict

    async def _settle_shared_paths(self) -> dict[bytes, Entry]:
        ours, theirs = self._claims["ours"], self._claims["theirs"]
        result = ours | theirs
        for path in sorted(ours.keys() & theirs.keys()):
            result[path], conflict = await self._combine(path, None, ours[path], theirs[path])
            if conflict:
                self._conflicts[path] = "add/add"
        return result

    async def _settle_files_against_folders(self, result: dict[bytes, Entry], ours: Digest | None) -> None:
        """Where one side has a file and the other a folder, keep both, with the file as `name~label`."""
        holders: dict[bytes, list[bytes]] = {}
        for path in result:
            for folder in folders_above(path):
                if folder in result:
                    holders.setdefault(folder, []).append(path)
        for path, inside in holders.items():
            our_entry = self._claims["ours"].get(path)
            side: Side = "ours" if our_entry and not our_entry.is_folder else "theirs"
            if path not in result:
                continue
            if self._prefer == side and not result[path].is_folder:
                for below in inside:
                    result.pop(below, None)
                continue
            entry = result.pop(path)
            if not (entry.is_folder or self._prefer):
                aside = path + b"~" + self._labels[side == "theirs"].encode()
                while aside in result or await self._trees.find(ours, aside):
                    aside += b"_"
                result[aside] = entry
                self._conflicts.pop(path, None)
                self._conflicts[aside] = "file/folder"

    async def _combine(
        self, path: bytes, base: Entry | None, ours: Entry, theirs: Entry
    ) -> tuple[Entry, ConflictKind | None]:
        if theirs in (ours, base) or theirs.is_folder:
            return ours, None
        if ours == base or ours.is_folder:
            return theirs, None
        undecided = base if base and self._makes_base else theirs if self._prefer == "theirs" else ours
        if not (ours.is_file and theirs.is_file):
            return undecided, "binary"
        base = base if base and base.is_file else None
        mode = _merge_modes(base, ours, theirs)
        for kept, other in ((ours, theirs), (theirs, ours)):
            if other.digest in (kept.digest, base and base.digest):
                if base is None and (ours.mode ^ theirs.mode) & stat.S_IXUSR:
                    return undecided, "add/add"
                return Entry(mode, kept.digest, kept.size), None
        versions = [entry for entry in (base, ours, theirs) if entry]
        if max(entry.size for entry in versions) <= MAX_TEXT_BYTES:
            found = await self._trees.read(entry.digest for entry in versions)
            if not any(map(is_binary, found.values())):
                texts = found[base.digest] if base else b"", found[ours.digest], found[theirs.digest]
                merged = await run_sync(partial(merge_text, *texts, labels=self._labels, prefer=self._prefer))
                return self._trees.add_file(path, merged.content, mode), "content" if merged.conflicted else None
        return Entry(mode, undecided.digest, undecided.size), "binary"


def _merge_modes(base: Entry | None, ours: Entry, theirs: Entry) -> int:
    """Each bit follows the side that changed it. Without a base, the narrower permissions win."""
    if base is None:
        return ours.mode & theirs.mode
    return base.mode ^ ((base.mode ^ ours.mode) | (base.mode ^ theirs.mode))
