"""Changing a node from what it holds now, without losing another writer's change."""

from collections.abc import Awaitable, Callable

from blobstore.sql import Session
from ledger.tasks.change import Change, commit
from ledger.tasks.task import Task
from ledger.tasks.tree import Node, NodeRef


async def amend(task: Task, reference: NodeRef, edit: Callable[[Node], Awaitable[Change | None]]) -> bool:
    """Commit what `edit` makes of a node, and say whether it made anything. If the node changes first, ask again."""
    log = task.storage.log
    async with task.ordering.take():
        while True:
            tree = await task.tree()
            node, seen = tree.find(reference), tree.last.seq

            def is_unchanged(session: Session, node: Node = node, seen: int = seen) -> bool:
                row = log.state.index.task(session, task.id)
                later = log.events_at(session, log.state.index.events_of(session, row.id, seen)) if row else []
                return all(getattr(event.body, "id", None) != node.id for _, event in later)

            change = await edit(node)
            if change is None or (await commit(change, decide=is_unchanged)).added:
                return change is not None
