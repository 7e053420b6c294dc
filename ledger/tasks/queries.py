"""Questions about the shape of the tree and the metrics along it."""

from ledger.bridge import blocking
from ledger.tasks.base import BlockingTraceBase, TraceBase
from ledger.tasks.metrics import along_path, is_number
from ledger.tasks.models import Comparison
from ledger.tasks.tree import NodeRef, common_ancestor
from ledger.tasks.views import trace_nodes
from ledger.values import same

_UNSUCCESSFUL = ("failed", "timeout", "cancelled")
_COMPARED = ("name", "kind", "status", "action", "result", "error", "context", "state_snapshot", "agent", "version")


class QueryMethods(TraceBase):
    async def get_path_to_node(self, id: NodeRef) -> list[str]:
        """Return the labels from the root to a node, both included."""
        return [node.label for node in (await self.task.node(id)).path()]

    async def get_node_depth(self, id: NodeRef) -> int:
        """Return how many steps a node is from the root."""
        return (await self.task.node(id)).depth

    async def get_all_leaf_nodes(self) -> list[str]:
        """Return the label of the tip of each branch, oldest first."""
        return [node.label for node in (await self.task.tree()).leaves()]

    async def get_best_leaf_node(self, metric: str = "performance", minimize: bool = False) -> str | None:
        """Return the earliest leaf with the best value, among those that have one and did not fail."""
        leaves = [leaf for leaf in (await self.task.tree()).leaves() if leaf.status not in _UNSUCCESSFUL]
        digests = {leaf.label: leaf.blobs.get("metrics") for leaf in leaves}
        values = await self.task.values(digests.values())
        scores = {label: values.get(digest, {}).get(metric) for label, digest in digests.items()}
        scored = [label for label, score in scores.items() if is_number(score)]
        return (min if minimize else max)(scored, key=scores.__getitem__, default=None)

    async def find_lca(self, a: NodeRef, b: NodeRef) -> str:
        """Return the lowest common ancestor of two nodes."""
        tree = await self.task.tree()
        return common_ancestor(tree.find(a), tree.find(b)).label

    async def compare_nodes(self, a: NodeRef, b: NodeRef) -> Comparison:
        """Compare two nodes and their paths from the root, along which tokens and durations are summed."""
        tree = await self.task.tree()
        nodes = tree.find(a), tree.find(b)
        fork, paths = common_ancestor(*nodes), [node.path() for node in nodes]
        digests = [[node.blobs.get("metrics") for node in path] for path in paths]
        values = await self.task.values(digests[0] + digests[1])
        metrics = [along_path(values.get(digest, {}) for digest in path) for path in digests]
        first, second = await trace_nodes(self.task, tree, nodes)
        pairs = {field: (getattr(first, field), getattr(second, field)) for field in _COMPARED}
        for name in metrics[0] | metrics[1]:
            pairs[f"metrics.{name}"] = metrics[0].get(name), metrics[1].get(name)
        labels = [[node.label for node in path] for path in paths]
        return Comparison(
            fork_point=fork.label,
            path_1=labels[0],
            path_2=labels[1],
            metrics_1=metrics[0],
            metrics_2=metrics[1],
            only_1=labels[0][fork.depth + 1 :],
            only_2=labels[1][fork.depth + 1 :],
            differences={name: pair for name, pair in pairs.items() if not same(*pair)},
        )


class BlockingQueryMethods(BlockingTraceBase):
    get_path_to_node = blocking(QueryMethods.get_path_to_node)
    get_node_depth = blocking(QueryMethods.get_node_depth)
    get_all_leaf_nodes = blocking(QueryMethods.get_all_leaf_nodes)
    get_best_leaf_node = blocking(QueryMethods.get_best_leaf_node)
    find_lca = blocking(QueryMethods.find_lca)
    compare_nodes = blocking(QueryMethods.compare_nodes)
