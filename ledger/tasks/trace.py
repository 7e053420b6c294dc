"""The methods of `Trace` that are about a task's tree. `ledger.api.trace` joins them to those about its files."""

from ledger.tasks.history import BlockingHistoryMethods, HistoryMethods
from ledger.tasks.nodes import BlockingNodeMethods, NodeMethods
from ledger.tasks.queries import BlockingQueryMethods, QueryMethods
from ledger.tasks.state import BlockingStateMethods, StateMethods


class TreeTrace(NodeMethods, QueryMethods, StateMethods, HistoryMethods):
    pass


class BlockingTreeTrace(BlockingNodeMethods, BlockingQueryMethods, BlockingStateMethods, BlockingHistoryMethods):
    pass
