"""The public face of a task."""

from ledger.files.methods import FileMethods
from ledger.tasks.history import HistoryMethods
from ledger.tasks.nodes import NodeMethods
from ledger.tasks.queries import QueryMethods
from ledger.tasks.state import StateMethods


class Trace(NodeMethods, QueryMethods, StateMethods, FileMethods, HistoryMethods):
    """One task's tree of nodes. Get one from `Ledger.trace`. Every method takes a node's label or UUID."""
