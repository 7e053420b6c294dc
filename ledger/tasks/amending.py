"""Changing a node from what it holds now, without losing another writer's change."""

from collections.abc import Awaitable, Callable

from blobstore.outdated import retry_if_outdated
from ledger.log.commits import NodeUnchanged
from ledger.tasks.change import Change
from ledger.tasks.task import Task
from ledger.tasks.tree import Node, NodeRef


@retry_if_outdated
async def amend(task: Task, reference: NodeRef, edit: Callable[[Node], Awaitable[Change | None]]) -> bool:
    """Commit what `edit` makes of a node, and say whether it made anything. If the node changes first, ask again."""
    async with task.ordering.take():
        tree = await task.tree()
        node = tree.find(reference)
        unchanged = NodeUnchanged(task.id, node.id, tree.last.seq)
        if change := await edit(node):
            await change.commit(unchanged)
        return change is not None
