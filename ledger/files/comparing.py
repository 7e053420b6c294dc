"""Two nodes' files: their difference, and their merge."""

import os
from collections.abc import AsyncIterator

from ledger.errors import InvalidInputError
from ledger.files.diff3 import Side
from ledger.files.merge import merge_revisions
from ledger.files.patch import FileChange, file_changes, patch
from ledger.files.revision_graph import merge_bases
from ledger.files.revisions import Revisions, commit_unless_outdated, revealer
from ledger.files.tree import Trees
from ledger.log.events import Attached
from ledger.log.ids import label_of
from ledger.tasks.change import Change, NodeSpec
from ledger.tasks.state import PENDING_TOOLS, STATE
from ledger.tasks.task import Task
from ledger.tasks.tree import NodeRef


async def _changes(task: Task, trees: Trees, old: NodeRef, new: NodeRef) -> list[FileChange]:
    tree = await task.tree()
    return await file_changes(trees, tree.find(old).snapshot, tree.find(new).snapshot)


async def diff_sections(task: Task, old: NodeRef, new: NodeRef) -> AsyncIterator[str]:
    """The patch from one node's files to another's, a file at a time."""
    trees = Trees(task.storage.blobs)
    async for section in patch(trees, await _changes(task, trees, old, new), revealer(task)):
        yield section


async def changed_files(task: Task, old: NodeRef, new: NodeRef) -> list[dict[str, str]]:
    """For each section of the patch, its `change` and `path`, and for a rename its `old_path`."""
    reveal, listed = revealer(task), []
    for change in await _changes(task, Trees(task.storage.blobs), old, new):
        item = {"change": change.kind, "path": os.fsdecode(await reveal(change.new_path))}
        if change.kind == "renamed":
            item["old_path"] = os.fsdecode(await reveal(change.old_path))
        listed.append(item)
    return listed


async def merge(task: Task, target: NodeRef, source: NodeRef, strategy: Side | None) -> str:
    if strategy not in (None, "ours", "theirs"):
        raise InvalidInputError(f"a merge strategy is 'ours' or 'theirs', not {strategy!r}")
    async with task.ordering.take():
        while True:
            if merged := await _try_merge(task, target, source, strategy):
                return merged


async def _try_merge(task: Task, target: NodeRef, source: NodeRef, strategy: Side | None) -> str | None:
    tree, trees, change = await task.tree(), Trees(task.storage.blobs), Change(task)
    seen, revisions, ours, theirs = tree.last, Revisions.of(tree), tree.find(target), tree.find(source)
    sides, labels = (revisions.latest[ours.id], revisions.latest[theirs.id]), (ours.label, theirs.label)
    merged = await merge_revisions(trees, revisions.history, *sides, labels=labels, prefer=strategy)
    reveal = revealer(task, exact=True)
    kinds = {os.fsdecode(await reveal(path)): kind for path, kind in merged.conflicts.items()}
    base = revisions.nodes[merge_bases(revisions.history, sides[:1], sides[1:])[0]]
    arguments = {"target": ours.label, "source": theirs.label} | ({"strategy": strategy} if strategy else {})
    change.blobs += trees.new_blobs
    added = change.add_node(
        NodeSpec(
            name="merge",
            action={"type": "merge", "arguments": arguments},
            result={"base": base.label, "conflicts": list(kinds), "conflict_kinds": kinds},
            kind="merge",
            status="conflict" if kinds else "completed",
            parent=ours.id,
            merged=theirs.id,
            snapshot=merged.root,
        )
    )
    if "state" in ours.blobs:
        change.events[-1].blobs["state"] = ours.blobs["state"]
    for name in (STATE, PENDING_TOOLS):
        if name in ours.attachments:
            change.add(Attached(added.id, name), {"value": ours.attachments[name]})
    return label_of(added.number) if await commit_unless_outdated(change, seen, [ours, theirs]) else None
