"""Walking a directory into a snapshot. A folder in which nothing changed costs one `stat` for each file."""

import os
import stat
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ledger.errors import LimitError
from ledger.files.disk import (
    MAX_FILE_BYTES,
    Skipped,
    Stamp,
    is_settled,
    open_folder,
    rules_within,
    stamp_in,
    stamp_of,
    stamps_folders,
)
from ledger.files.git import git_rules
from ledger.files.ignore import GITIGNORE, TRACECONFIG, GitRules, Rules, Verdict
from ledger.files.intake import CachedStat, Intake
from ledger.files.paths import MAX_DEPTH, is_safe_name
from ledger.files.tree import MAX_FILES, Entry, folder_blob


def judge(rules: Rules, path: bytes, is_folder: bool, protected: Collection[bytes]) -> tuple[str, Rules | None]:
    """Like `Rules.judge`, but the ledger's own files and `.git` are left out whatever the rules say."""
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
class _FolderPlan:
    """What the rules make of a folder's names."""

    listing: dict[str, bool]
    rules: Rules
    files: dict[bytes, str] = field(default_factory=dict)
    folders: dict[bytes, Rules] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    stored_names: dict[bytes, bytes] = field(default_factory=dict)


@dataclass(slots=True)
class _Files:
    """A folder's files and links. `stamps` follows the plan, with None for one to read again."""

    stamps: list[Stamp | None] = field(default_factory=list)
    seen: dict[bytes, CachedStat] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Walked:
    """One folder as a walk found it. It is never changed afterwards, so a failed snapshot leaves no trace."""

    outer: Rules
    plan: _FolderPlan
    files: _Files
    folders: Mapping[bytes, "Walked"]
    entry: Entry | None
    """None if the folder is left out, as one that holds only ignored files is."""
    watched: list[bytes]
    stamps: list[Stamp | None]
    """While the watched paths have these stamps, nothing directly in the folder has changed."""
    file_count: int
    skipped: list[Skipped]
    git: tuple[bytes, GitRules | None] | None
    """For the root, and a folder with a `.git`: its path, and what git said of it. No stamp here vouches for that."""


class Walk:
    """One pass over a directory. It reuses the folders of the previous walk that have not changed."""

    def __init__(self, directory: bytes, intake: Intake, protected: Collection[bytes]) -> None:
        self._directory = directory
        self._intake = intake
        self._protected = protected
        self._unchanged: set[Walked] = set()
        self._files_met = 0

    def run(self, root: int, before: Walked | None) -> Walked:
        if before and self._note_unchanged(root, before):
            return before
        return self._folder(root, b"", Rules(), before)

    def _note_unchanged(self, root: int, walked: Walked) -> bool:
        """Find the folders with no change at any depth, by stamps alone: none is opened or listed."""
        lstat = os.lstat
        try:
            unchanged = [stamp_of(lstat(path, dir_fd=root)) for path in walked.watched] == walked.stamps
        except OSError:
            unchanged = False
        if unchanged and walked.git:
            unchanged = git_rules(walked.git[0]) == walked.git[1]
        for inner in walked.folders.values():
            unchanged &= self._note_unchanged(root, inner)
        if unchanged:
            self._unchanged.add(walked)
        return unchanged

    def _folder(self, descriptor: int, prefix: bytes, outer: Rules, before: Walked | None) -> Walked:
        # Stamps are taken before what they vouch for is read, so a change in between shows next time.
        status = os.fstat(descriptor)
        with os.scandir(descriptor) as names:
            listing = {item.name: item.is_dir(follow_symlinks=False) for item in names}
        rule_files = [name for name in (GITIGNORE, TRACECONFIG) if name.decode() in listing]
        stamps = [stamp_of(status) if stamps_folders(status.st_dev) else None]
        stamps += [stamp_in(descriptor, name) for name in rule_files]
        git = None
        if not prefix or ".git" in listing:
            git = (path := os.path.join(self._directory, prefix)), git_rules(path)
        rules = rules_within(descriptor, prefix, outer, git and git[1]) if rule_files or git else outer
        is_same = before and before.plan.listing == listing and before.plan.rules == rules
        plan = before.plan if before and is_same else self._plan(prefix, listing, rules, before)
        self._files_met += len(plan.files)
        if self._files_met > MAX_FILES or prefix.count(b"/") >= MAX_DEPTH:
            raise LimitError(f"a snapshot holds at most {MAX_FILES:,} files, {MAX_DEPTH} folders deep; ignore some")
        files = self._files(descriptor, prefix, plan, before)
        skipped = plan.skipped + files.skipped
        folders = self._folders(descriptor, prefix, plan, before.folders if before else {}, skipped)

        entries = {name: seen.entry for name, seen in files.seen.items()}
        entries.update({name: walked.entry for name, walked in folders.items() if walked.entry})
        entry = None
        if entries or not prefix or (not listing and rules.keeps_empty_folder):
            blob = folder_blob(prefix, {plan.stored_names[name]: entry for name, entry in entries.items()})
            entry = self._intake.folder(prefix, blob, stat.S_IFDIR | status.st_mode & 0o777)
        is_whole = len(folders) == len(plan.folders)
        stamps = [
            stamp if is_whole and stamp and is_settled(stamp, self._intake.started_ns) else None for stamp in stamps
        ]
        watched = [prefix[:-1] or b".", *[prefix + name for name in (*rule_files, *plan.files)]]
        count = len(files.seen) + sum(walked.file_count for walked in folders.values())
        return Walked(outer, plan, files, folders, entry, watched, stamps + files.stamps, count, skipped, git)

    def _plan(self, prefix: bytes, listing: dict[str, bool], rules: Rules, before: Walked | None) -> _FolderPlan:
        plan = _FolderPlan(listing, rules)
        known_names = before.plan.stored_names if before else {}
        # In order, so that files that are restored together are stored together.
        for text, is_folder in sorted(listing.items()):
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

    def _files(self, descriptor: int, prefix: bytes, plan: _FolderPlan, before: Walked | None) -> _Files:
        stamps = [stamp_in(descriptor, name) for name in plan.files]
        if before and plan is before.plan and all(stamps) and stamps == before.files.stamps:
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
            files.stamps.append(stamp)
            if reason:
                files.skipped.append(Skipped(os.fsdecode(prefix + name), reason))
        return files

    def _folders(
        self, parent: int, prefix: bytes, plan: _FolderPlan, before: Mapping[bytes, Walked], skipped: list[Skipped]
    ) -> dict[bytes, Walked]:
        folders = {}
        for name, rules in plan.folders.items():
            walked = before.get(name)
            try:
                if not (walked and walked in self._unchanged and walked.outer == rules):
                    descriptor = open_folder(parent, name)
                    try:
                        walked = self._folder(descriptor, prefix + name + b"/", rules, walked)
                    finally:
                        os.close(descriptor)
                folders[name] = walked
                skipped += walked.skipped
            except PermissionError:
                skipped.append(Skipped(os.fsdecode(prefix + name), "unreadable"))
            except (FileNotFoundError, NotADirectoryError):
                continue  # The folder was removed during the walk.
        return folders
