"""Walking a directory into a snapshot. A folder in which nothing changed costs one `stat` for each file."""

import os
import stat
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ledger.errors import LimitError
from ledger.workspace.disk import MAX_FILE_BYTES, Skipped, Stamp, open_folder, rules_within, stamp_in, stamp_of
from ledger.workspace.ignore import GITIGNORE, Rules, Verdict
from ledger.workspace.intake import Intake, Seen
from ledger.workspace.paths import MAX_DEPTH, is_safe_name
from ledger.workspace.tree import MAX_FILES, Entry, folder_blob


def judge(rules: Rules, path: bytes, is_folder: bool, protected: Collection[bytes]) -> tuple[str, Rules | None]:
    """`Rules.judge`, after what no rule can bring in."""
    if path in protected:
        return "ledger", None
    return rules.judge(path, is_folder) if is_safe_name(path.rpartition(b"/")[2]) else ("git", None)


def reason_to_skip(verdict: Verdict | str, stamp: Stamp) -> str | None:
    """Why a file with this verdict is left out, if it is."""
    if not verdict.startswith("take"):
        return verdict
    if not (stat.S_ISREG(stamp[0]) or stat.S_ISLNK(stamp[0])):
        return "special"
    return "too large" if stamp[1] > MAX_FILE_BYTES and verdict == "take" else None


@dataclass(slots=True)
class _Plan:
    """What the rules make of a folder's names."""

    listing: dict[str, bool]
    rules: Rules
    files: dict[bytes, str] = field(default_factory=dict)
    folders: dict[bytes, Rules] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    stored_names: dict[bytes, bytes] = field(default_factory=dict)


@dataclass(slots=True)
class _Files:
    """A folder's files and links. `stamps` follows the plan, with `_NEVER` for one to read again."""

    stamps: list[Stamp | None] = field(default_factory=list)
    seen: dict[bytes, Seen] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(slots=True)
class Walked:
    """One folder as a walk found it. It is never changed afterwards, so a failed snapshot leaves no trace."""

    plan: _Plan
    files: _Files
    folders: Mapping[bytes, "Walked"]
    entry: Entry
    is_kept: bool


class Walk:
    def __init__(self, intake: Intake, protected: Collection[bytes]) -> None:
        self._intake = intake
        self._protected = protected
        self.skipped: list[Skipped] = []
        self.file_count = 0

    def folder(self, descriptor: int, prefix: bytes, outer: Rules, before: Walked | None) -> Walked:
        # Listed every time: not every file system moves a folder's times when its names change.
        with os.scandir(descriptor) as names:
            listing = {item.name: item.is_dir(follow_symlinks=False) for item in names}
        rules = rules_within(descriptor, prefix, outer) if not prefix or GITIGNORE.decode() in listing else outer
        is_same = before and before.plan.listing == listing and before.plan.rules == rules
        plan = before.plan if before and is_same else self._plan(prefix, listing, rules, before)
        self.file_count += len(plan.files)
        if self.file_count > MAX_FILES or prefix.count(b"/") >= MAX_DEPTH:
            raise LimitError(f"a snapshot holds at most {MAX_FILES:,} files, {MAX_DEPTH} folders deep; ignore some")
        files = self._files(descriptor, prefix, plan, before)
        self.file_count -= len(plan.files) - len(files.seen)
        self.skipped += plan.skipped + files.skipped
        folders = self._folders(descriptor, prefix, plan, before.folders if before else {})
        mode = stat.S_IFDIR | os.fstat(descriptor).st_mode & 0o777
        if before and files is before.files and _are_same(folders, before.folders) and mode == before.entry.mode:
            return before
        entries = {name: seen.entry for name, seen in files.seen.items()}
        entries.update({name: walked.entry for name, walked in folders.items() if walked.is_kept})
        blob = folder_blob(prefix, {plan.stored_names[name]: entry for name, entry in entries.items()})
        is_kept = bool(entries) or not prefix or (not listing and rules.keeps_empty_folder)
        # A folder that is left out is not stored, so it must not enter the stat cache.
        entry = self._intake.folder(prefix, blob, mode) if is_kept else Entry(mode, blob.digest, 0)
        return Walked(plan, files, folders, entry, is_kept)

    def _plan(self, prefix: bytes, listing: dict[str, bool], rules: Rules, before: Walked | None) -> _Plan:
        plan = _Plan(listing, rules)
        known_names = before.plan.stored_names if before else {}
        for text, is_folder in listing.items():
            name = os.fsencode(text)
            verdict, inner = judge(rules, prefix + name, is_folder, self._protected)
            if is_folder and inner:
                plan.folders[name] = inner
            elif verdict.startswith("take"):
                plan.files[name] = verdict
            else:
                plan.skipped.append(Skipped(os.fsdecode(prefix + name), verdict))
                continue
            plan.stored_names[name] = known_names.get(name) or self._intake.masker.mask(name)
        return plan

    def _files(self, descriptor: int, prefix: bytes, plan: _Plan, before: Walked | None) -> _Files:
        lstat = os.lstat
        stamps: list[Stamp | None]
        try:
            stamps = [stamp_of(lstat(name, dir_fd=descriptor)) for name in plan.files]
        except FileNotFoundError:
            stamps = [stamp_in(descriptor, name) for name in plan.files]
        if before and plan is before.plan and stamps == before.files.stamps:
            return before.files
        files = _Files()
        earlier = before.files.seen if before else {}
        for (name, verdict), stamp in zip(plan.files.items(), stamps, strict=True):
            reason = reason_to_skip(verdict, stamp) if stamp else None
            if stamp and not reason:
                try:
                    seen = earlier.get(name)
                    if seen is None or seen.stamp != stamp:
                        seen = self._intake.leaf(descriptor, prefix + name, stamp)
                    files.seen[name], stamp = seen, seen.stamp
                except PermissionError:
                    reason = "unreadable"
                except FileNotFoundError:
                    stamp = None
            files.stamps.append(stamp or _NEVER)
            if reason:
                files.skipped.append(Skipped(os.fsdecode(prefix + name), reason))
        return files

    def _folders(self, parent: int, prefix: bytes, plan: _Plan, before: Mapping[bytes, Walked]) -> dict[bytes, Walked]:
        folders = {}
        for name, rules in plan.folders.items():
            try:
                descriptor = open_folder(parent, name)
                try:
                    folders[name] = self.folder(descriptor, prefix + name + b"/", rules, before.get(name))
                finally:
                    os.close(descriptor)
            except PermissionError:
                self.skipped.append(Skipped(os.fsdecode(prefix + name), "unreadable"))
            except (FileNotFoundError, NotADirectoryError):
                continue  # It went while we walked.
        return folders


_NEVER: Stamp = (0, 0, 0, 0, 0)


def _are_same(folders: Mapping[bytes, Walked], before: Mapping[bytes, Walked]) -> bool:
    return len(folders) == len(before) and all(walked is before.get(name) for name, walked in folders.items())
