"""The walk up a chain of callers."""

from collections.abc import Iterator, Mapping

from ledger.log.ids import NodeId
from ledger.projections.tree import Node


def callers_of(node: Node, by_id: Mapping[NodeId, Node]) -> Iterator[Node]:
    """Yield the calls among `by_id` that enclose a node, innermost first."""
    met = {node}  # Imported spans can call each other in a loop.
    while node.call.caller and (caller := by_id.get(node.call.caller)) and caller not in met:
        met.add(node := caller)
        yield node
