"""Deciding what a restore does to each path. Nothing here writes."""

import errno
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ledger.files.disk import Stamp, open_folder, rules_within, stamp_in
from ledger.files.git import git_rules
from ledger.files.ignore import Rules
from ledger.files.intake import Intake
from ledger.files.paths import folders_above
from ledger.files.scan import judge, reason_to_skip
from ledger.files.tree import EMPTY, Entry


class FolderCursor:
    """The open folders down to one path, so that paths visited in order reopen few. Links are never entered."""

    def __init__(self, root: int) -> None:
        self.opened = [(b"", root)]

    def reach(self, path: bytes) -> tuple[bytes, int]:
        """The deepest real folder above `path`: its prefix and descriptor."""
        while not path.startswith(self.opened[-1][0]):
            os.close(self.opened.pop()[1])
        for name in path[len(self.opened[-1][0]) :].split(b"/")[:-1]:
            prefix, parent = self.opened[-1]
            try:
                self.opened.append((prefix + name + b"/", open_folder(parent, name)))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    raise
                break
        return self.opened[-1]

    def nearest(self, path: bytes) -> tuple[bytes, int, Stamp | None]:
        """`path`, or else the first step towards it that is no folder; its folder; and its stamp if it exists."""
        prefix, folder = self.reach(path)
        name = path[len(prefix) :].partition(b"/")[0]
        return prefix + name, folder, stamp_in(folder, name)

    def close(self) -> None:
        self.reach(b"")


class FoundLeaf(NamedTuple):
    stamp: Stamp
    entry: Entry

    def is_still(self, stamp: Stamp | None) -> bool:
        """Whether the leaf is unchanged. The change time is ignored, since replacing a hard link to it moves that."""
        return stamp is not None and stamp[:-1] == self.stamp[:-1]


@dataclass
class RestoreSteps:
    """What a restore does to each path, by its name on disk."""

    write: dict[bytes, Entry] = field(default_factory=dict)
    displace: dict[bytes, FoundLeaf] = field(default_factory=dict)
    """What is there now, and will be replaced or deleted."""
    blocked: dict[bytes, str] = field(default_factory=dict)
    already: dict[bytes, Entry | None] = field(default_factory=dict)
    """Where the user has made, since the last snapshot, the very change that the restore would."""


def restored_mode(recorded: int, existing: int) -> int:
    """The owner's permissions as recorded; the others' never wider than they are now."""
    may_execute = (existing & 0o044) >> 2
    return recorded & (0o700 | existing & 0o077 | may_execute)


class Survey:
    """Compares a directory with the leaves that are wanted in it.

    Only what a snapshot would take, or what is on record already, is ever displaced.
    """

    def __init__(self, directory: bytes, cursor: FolderCursor, intake: Intake, protected: Collection[bytes]) -> None:
        self._directory, self._cursor, self._intake, self._protected = directory, cursor, intake, protected
        self._rules: dict[bytes, Rules | str] = {}
        self._steps = RestoreSteps()
        self._in_place: dict[bytes, Stamp] = {}

    def run(
        self, wanted: Mapping[bytes, Entry], synced: Mapping[bytes, Entry], elsewhere: Mapping[bytes, Entry]
    ) -> RestoreSteps:
        """`synced` is what the directory last held. A leaf of `elsewhere` is deleted only if it is unedited."""
        for path in sorted((synced.keys() | elsewhere.keys()) - wanted.keys()):
            place, folder, stamp = self._cursor.nearest(path)
            was = synced.get(path) or elsewhere[path]
            if place != path or stamp is None or stat.S_ISDIR(stamp[0]) != was.is_folder:
                self._steps.already[path] = None
            elif not self._exclusion(path, stamp):
                found = self._look(folder, path, stamp)
                if found and (path in synced or found.entry == was):
                    self._steps.displace[path] = found
        needed = {folder for path in wanted for folder in folders_above(path)} if self._steps.displace else set()
        for path in needed & self._steps.displace.keys():
            if self._steps.displace[path].entry.is_folder:
                del self._steps.displace[path]
        for path, entry in wanted.items():
            if reason := self._make_room(path, entry, synced):
                self._steps.blocked[path] = reason
        # Where case is ignored, a name that is gone from the snapshot can be the very file that stays.
        for path, found in list(self._steps.displace.items()):
            if path not in wanted and self._in_place.get(path.lower()) == found.stamp:
                del self._steps.displace[path]
        return self._steps

    def _make_room(self, path: bytes, entry: Entry, synced: Mapping[bytes, Entry]) -> str | None:
        if any(path == kept or path.startswith(kept + b"/") for kept in self._protected):
            return "ledger"
        place, folder, stamp = self._cursor.nearest(path)
        if stamp and stat.S_ISDIR(stamp[0]):
            if entry.is_folder:
                return None
            if reason := self._clear_folder(path, is_users_edit=path in synced and not synced[path].is_folder):
                return reason
        elif stamp:
            found = self._look(folder, place, stamp)
            if found and place == path and _satisfies(found.entry, entry):
                self._in_place[path.lower()] = stamp
                if found.entry != synced.get(path):
                    self._steps.already[path] = found.entry
                return None
            reason = self._exclusion(place, stamp)
            if found is None or (reason and found.entry != synced.get(place)):
                return reason or "unreadable"
            self._steps.displace[place] = found
        self._steps.write[path] = entry
        return None

    def _clear_folder(self, path: bytes, *, is_users_edit: bool) -> str | None:
        """Plan to remove a folder where a file is wanted, if it replaced that file or holds nothing unknown."""
        inside = {}
        for leaf, folder, stamp in self._leaves_below(path):
            if leaf not in self._steps.displace:
                found = None if self._exclusion(leaf, stamp) else self._look(folder, leaf, stamp)
                if found is None or not (is_users_edit or found.entry.is_folder):
                    return "a folder with other files"
                inside[leaf] = found
        self._steps.displace.update(inside)
        return None

    def _leaves_below(self, path: bytes) -> Iterator[tuple[bytes, int, Stamp]]:
        _, folder, stamp = self._cursor.nearest(path)
        names = self._names(path) if stamp and stat.S_ISDIR(stamp[0]) and not self._exclusion(path, stamp) else []
        for name in names:
            yield from self._leaves_below(path + b"/" + os.fsencode(name))
        if stamp and not names:
            yield path, folder, stamp

    def _names(self, path: bytes) -> list[str]:
        return os.listdir(self._cursor.reach(path + b"/")[1])

    def _look(self, folder: int, path: bytes, stamp: Stamp) -> FoundLeaf | None:
        """What the leaf at `path` holds, or None if it is no leaf or cannot be read."""
        try:
            if stat.S_ISDIR(stamp[0]):
                return None if self._names(path) else FoundLeaf(stamp, Entry(stat.S_IFDIR | stamp[0] & 0o777, EMPTY, 0))
            if reason_to_skip("take at any size", stamp):
                return None
            return FoundLeaf(stamp, self._intake.leaf(folder, path, stamp).entry)
        except (PermissionError, FileNotFoundError):
            return None

    def _exclusion(self, path: bytes, stamp: Stamp) -> str | None:
        """Why a snapshot would leave `path` out, by the rules on disk before the restore."""
        self._cursor.reach(path)
        rules: Rules | str = Rules()
        for prefix, descriptor in self._cursor.opened:
            if prefix not in self._rules:
                if prefix and isinstance(rules, Rules):
                    verdict, inner = judge(rules, prefix[:-1], True, self._protected)
                    rules = inner or verdict
                if isinstance(rules, Rules):
                    asks_git = not prefix or stamp_in(descriptor, b".git")
                    git = git_rules(os.path.join(self._directory, prefix)) if asks_git else None
                    rules = rules_within(descriptor, prefix, rules, git)
                self._rules[prefix] = rules
            rules = self._rules[prefix]
        if isinstance(rules, str):
            return rules
        verdict, inner = judge(rules, path, is_folder := stat.S_ISDIR(stamp[0]), self._protected)
        return (None if inner else verdict) if is_folder else reason_to_skip(verdict, stamp)


def _satisfies(found: Entry, wanted: Entry) -> bool:
    same_type = stat.S_IFMT(found.mode) == stat.S_IFMT(wanted.mode)
    return same_type and found.digest == wanted.digest and restored_mode(wanted.mode, found.mode) == found.mode & 0o777
