"""Which of a LangGraph thread's interrupts are still open. They are answered by resuming the graph."""

from ledger.log.ids import format_id
from ledger.log.notes import GraphWrites, note_in
from ledger.tasks.tree import GRAPH_KEY, Node, TaskTree


def is_interrupt(node: Node) -> bool:
    """The saver records an interrupt. The LangChain handler also sees it, as the end of the calls that it stopped."""
    return node.call.status == "waiting" and (node.call.key == GRAPH_KEY or node.is_in_graph_step)


def open_interrupts(tree: TaskTree) -> list[Node]:
    """A subgraph's interrupt is also recorded for the graph around it, and only that one is returned."""
    if not any(map(is_interrupt, tree.nodes)):
        return []
    notes = {event.position: note_in(event.body) for _, event in tree.notes}
    checkpoints: dict[str, Node] = {}
    stops: dict[str, dict[str, Node]] = {}
    for node in (node for node in tree.nodes if node.call.key == GRAPH_KEY):
        # The writes name the checkpoint. The node's parent may not: writes can be saved before their checkpoint.
        writes = notes.get(node.added.event.position - 1)
        if "state" in node.blobs:
            checkpoints[node.call.version or format_id(node.id)] = node
        elif isinstance(writes, GraphWrites) and not writes.at[0]:
            after = writes.at[1]
            stopped = stops.setdefault(format_id(after) if isinstance(after, bytes) else after, {})
            if node.call.name in stopped:  # The step ran again, and whatever is still unanswered stops again.
                stopped.clear()
            stopped[node.call.name] = node
    return [
        node
        for after, stopped in stops.items()
        for node in stopped.values()
        if node.status == "waiting" and not _has_gone_on(checkpoints.get(after), node)
    ]


def _has_gone_on(checkpoint: Node | None, interrupt: Node) -> bool:
    return any(
        child.call.key == GRAPH_KEY and "state" in child.blobs and child.added.seq > interrupt.added.seq
        for child in (checkpoint.children if checkpoint else ())
    )
