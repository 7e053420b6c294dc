"""Following an agent between the worktrees of a repository. Each has a branch of the task's tree to itself."""

import os

from ledger.files.git import checkout_around
from ledger.integrations.programs.locking import LockedTask
from ledger.log.notes import WorktreeEntered
from ledger.tasks.change import Change


def counterpart(directory: str, visited: str) -> str:
    """Return the same folder as `directory` in the worktree that holds `visited`, if both are of one repository."""
    path = os.fsencode(os.path.realpath(directory))
    home, there = checkout_around(path), checkout_around(os.fsencode(os.path.realpath(visited)))
    while home and there and there.common != home.common and there.top != b"/":  # It may be a submodule.
        there = checkout_around(os.path.dirname(there.top))
    if not home or not there or there.common != home.common or there.top == home.top:
        return directory
    other = os.path.normpath(os.path.join(there.top, os.path.relpath(path, home.top)))
    return os.fsdecode(other) if os.path.isdir(other) else directory


async def enter(locked: LockedTask, directory: str, visited: str) -> bytes:
    """Record the files of the worktree that holds `visited`, under the last node that was recorded there.

    Return a short hash that stands for it, which is empty for `directory` itself.
    """
    locked.directory = counterpart(directory, visited)
    place = b"" if locked.directory == directory else locked.task.storage.keyed_hash(os.fsencode(locked.directory))[:6]
    here, heads = "", {}
    for note in locked.notes(WorktreeEntered):
        heads[here], here = note.left_at, note.worktree
    if place.hex() != here:
        heads[here] = (await locked.task.node(None)).label
        change = Change(locked.task)
        change.note(WorktreeEntered(place.hex(), heads[here]))
        change.move_head(locked.tree.find(heads.get(place.hex(), heads[""])).id)
        await change.commit()
        if place.hex() not in heads:
            await locked.note_edits(())  # No call wrote what the checkout differs by.
    return place
