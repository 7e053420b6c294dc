"""Files in a run's directory that no snapshot of it has, and what a resume or a fork does with them.

A run notes when it takes a directory and when it leaves. If the last one left, such files are the user's, and are
*kept* in place. If it was killed, they may be its work, which is about to be done again. So they are set *aside*
until it has been, and those that the program did not make again then come back.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec import UNSET

from blobstore import Blob, Digest
from blobstore.outdated import retry_if_outdated
from ledger.errors import NodeNotFoundError
from ledger.files.apply import is_staged_file
from ledger.files.cache import short_hash
from ledger.files.directory import Scan, Workspace
from ledger.files.ignore import GITIGNORE, TRACECONFIG
from ledger.files.paths import folders_above
from ledger.files.revisions import revealer
from ledger.files.secrets import FileMasker
from ledger.files.snapshots import keep_unsaved, origin_of
from ledger.files.tree import Entry, Trees
from ledger.log.notes import WorkspaceUsed, note_in
from ledger.tasks.change import Change
from ledger.tasks.task import Task
from ledger.tasks.tree import Node, TaskTree

_LISTED = 20
logger = logging.getLogger("ledger")

Saved = dict[bytes, Node]
"""Stored paths, each with the node that holds its content."""


class UntrackedFiles:
    """They are listed in the run's notes, so that they outlast a kill, and every later rewind of the directory."""

    def __init__(self, task: Task, workspace: Workspace) -> None:
        self._task, self._workspace = task, workspace
        self._place = task.storage.keyed_hash(b"workspace " + os.fsencode(workspace.directory)).hex()
        self._kept: Saved = {}
        self._aside: Saved = {}
        self._seen: set[bytes] = set()
        """Those set aside that this run has had all the same. If their places are free, it has deleted them."""
        self._back_early: Saved = {}
        self._left_at: Node | None = None
        self._was_used = self._was_killed = False
        self.are_away = False
        """Some may be missing from the directory because of a rewind, and not because anyone deleted them."""

    async def recall(self, tree: TaskTree, *, may_have_moved: bool) -> None:
        """Read what the last run in this directory noted or, if it `may_have_moved`, the last run in any."""
        notes = [(note, event) for _, event in tree.notes if isinstance(note := note_in(event.body), WorkspaceUsed)]
        here = [(note, event) for note, event in notes if note.directory == self._place]
        if not here and not (may_have_moved and notes):
            return
        note, event = (here or notes)[-1]
        self._was_killed, self.are_away = note.running, note.away
        self._was_used = bool(here) or self._was_killed
        with suppress(NodeNotFoundError):  # The directory may be ahead of a ledger that came from a backup.
            self._left_at = tree.find(note.node) if note.node else None
        trees = Trees(self._task.storage.blobs)
        for kind, by_node in (await self._task.value(event.blobs.get("value"), {})).items():
            for label, hashes in by_node.items():
                node, listed = tree.find(label), set(hashes)
                paths = [path for path in await trees.leaves(node.snapshot) if _name_of(path) in listed]
                (self._kept if kind == "kept" else self._aside).update(dict.fromkeys(paths, node))

    async def gather(self, start: Node, keep: Iterable[bytes]) -> None:
        """Save the strays, so that a restore of `start` removes all but those that are kept."""
        await self._gather(start, set(map(FileMasker(self._task.storage.masker).mask_path, keep)))

    @retry_if_outdated
    async def _gather(self, start: Node, keep: set[bytes]) -> None:
        scan, trees = await self._scan()
        if not self.are_away:
            for saved in (self._kept, self._aside):
                for path in [path for path in saved if await trees.find(scan.root, path) is None]:
                    del saved[path]
        unsaved, strays = await self._unknown(scan, trees, start)
        self.are_away = bool(self._kept or self._aside or strays)
        if unsaved:
            node = await self._save(scan)
            for path in strays:
                self._sort(path, node, keep)
            await self._accept(scan, trees, node)
        self._kept |= {path: self._aside.pop(path) for path in list(self._aside) if _is_among(path, keep)}
        if self._aside:
            logger.warning(
                "a run that was killed may have made these files, so they are set aside until its last step has been "
                "done again, or this run ends: %s. If the program needs one sooner, name it in keep=",
                _listed(self._aside),
            )

    async def _unknown(self, scan: Scan, trees: Trees, start: Node) -> tuple[bool, list[bytes]]:
        """Say whether a restore of `start` would leave unsaved files that it should not. List the strays."""
        current, synced = (await self._task.tree()).current, await self._workspace.synced()
        roots = [start.snapshot, synced.root, current.snapshot, (self._left_at or current).snapshot]
        changes = await trees.compare(start.snapshot, scan.root)
        replaced = {path for path, old, _ in changes if old and not old.is_folder}
        unsaved, strays = False, []
        for path, _, entry in changes:
            if entry is None or not replaced.isdisjoint(folders_above(path)):
                continue
            at_start, known, *later = await trees.find_in_each(roots, path)
            if at_start:
                continue
            if path in self._kept:
                if entry not in (known, await self._entry(trees, self._kept, path)):
                    unsaved = True
                    strays += [] if self._was_killed else [path]
            elif not known:
                unsaved = True
                is_the_tasks = entry == later[0] or (self._was_used and any(later))
                strays += [] if is_the_tasks else [path]
        return unsaved, strays

    def _sort(self, path: bytes, node: Node, keep: set[bytes]) -> None:
        name = path.rpartition(b"/")[2]
        if is_staged_file(name):
            return
        # Without its rule files, a snapshot would take what they keep out.
        may_be_the_runs = (self._was_killed or path in self._aside) and name not in (GITIGNORE, TRACECONFIG)
        self._aside.pop(path, None)
        (self._aside if may_be_the_runs and not _is_among(path, keep) else self._kept)[path] = node

    async def put_back_kept(self) -> None:
        """A snapshot may have taken them since they were found, and then a rewind has just removed them."""
        await self._put_back(self._kept)

    async def put_back_as_in(self, node: Node) -> None:
        """Return those that had come back by this node, so that the step after it sees them again."""
        trees = Trees(self._task.storage.blobs)
        due = {
            path: holder
            for path, holder in self._aside.items()
            if await trees.find(node.snapshot, path) == await self._entry(trees, self._aside, path)
        }
        self._back_early = await self._put_back(due)

    async def see(self, old: Digest | None, new: Digest | None, blobs: Sequence[Blob] = ()) -> None:
        """Take notice that the directory's files have gone from one snapshot to another."""
        trees = Trees(self._task.storage.blobs, blobs)
        for path, _, entry in await trees.compare(old, new) if self._aside else ():
            if path in self._aside and entry == await self._entry(trees, self._aside, path):
                self._seen.add(path)

    async def put_back(self, *, has_run: bool = True) -> None:
        """Return the strays whose places are free. If the program `has_run`, a place that is filled is its own."""
        returned = await self._put_back({path: node for path, node in self._aside.items() if path not in self._seen})
        self._aside, self.are_away = self._back_early | returned if has_run else self._aside, False
        if returned:
            logger.warning(
                "these files were set aside, and are back because the run has not made them again: %s. "
                "Delete any that an interrupted run left behind",
                _listed(returned),
            )

    @retry_if_outdated
    async def claim_new_files(self) -> None:
        """Save what the program has made since the last snapshot, so that the next rewind removes it."""
        scan, trees = await self._scan()
        changes = await trees.compare((await self._workspace.synced()).root, scan.root)
        if any(new and not old and path not in self._kept for path, old, new in changes):
            await self._accept(scan, trees, await self._save(scan))

    async def is_as(self, node: Node) -> bool:
        """Say whether the directory has just the node's files, and the strays that are kept."""
        scan, trees = await self._scan()
        return all(path in self._kept and not old for path, old, _ in await trees.compare(node.snapshot, scan.root))

    async def note(self, *, running: bool) -> None:
        listed: dict[str, dict[str, list[str]]] = {}
        for kind, saved in (("kept", self._kept), ("aside", self._aside)):
            for path, node in saved.items():
                listed.setdefault(kind, {}).setdefault(node.label, []).append(_name_of(path))
        node_id = (await self._workspace.synced()).node
        change = Change(self._task)
        change.note(WorkspaceUsed(self._place, running, self.are_away, node_id), listed or UNSET)
        await change.commit()

    async def _scan(self) -> tuple[Scan, Trees]:
        scan = await self._workspace.scan(self._task.storage.masker)
        return scan, Trees(self._task.storage.blobs, scan.blobs)

    async def _save(self, scan: Scan) -> Node:
        nodes = (await self._task.tree()).nodes
        if same := next((node for node in reversed(nodes) if node.snapshot == scan.root), None):
            return same
        label = await keep_unsaved(self._task, self._workspace, scan, await origin_of(self._task, self._workspace))
        logger.warning("the directory, with its unsaved edits and unknown files, is kept in %s", label)
        return await self._task.node(label)

    async def _accept(self, scan: Scan, trees: Trees, node: Node) -> None:
        # The note first: once the scan is accepted, nothing else tells the strays from the run's own files.
        await self.note(running=True)
        reveal, unknown = revealer(self._task, exact=True), []
        for path in self._kept:
            if await trees.find(scan.root, path) == await self._entry(trees, self._kept, path):
                unknown.append(await reveal(path))
        self._workspace.accept(scan, node.label, unknown=unknown)

    @staticmethod
    async def _entry(trees: Trees, saved: Saved, path: bytes) -> Entry | None:
        return await trees.find(saved[path].snapshot, path)

    async def _put_back(self, saved: Saved) -> Saved:
        returned: Saved = {}
        masker, reveal = self._task.storage.masker, revealer(self._task, exact=True)
        for node in set(saved.values()):
            paths = [path for path, holder in saved.items() if holder is node]
            returned |= dict.fromkeys(await self._workspace.fill_in(node.snapshot, paths, masker, reveal), node)
        return returned


def _name_of(path: bytes) -> str:
    return short_hash(path).hex()


def _is_among(path: bytes, chosen: set[bytes]) -> bool:
    return not chosen.isdisjoint([path, *folders_above(path)])


def _listed(saved: Saved) -> str:
    names = sorted(saved)
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(f"{os.fsdecode(name)!r} (in {saved[name].label})" for name in names[:_LISTED]) + more
