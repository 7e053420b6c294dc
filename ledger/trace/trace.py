"""The public face of a task."""

from ledger.trace.files import FileMethods
from ledger.trace.history import HistoryMethods
from ledger.trace.nodes import NodeMethods
from ledger.trace.queries import QueryMethods
from ledger.trace.state import StateMethods


class Trace(NodeMethods, QueryMethods, StateMethods, FileMethods, HistoryMethods):
    """One task's tree of nodes. Get one from `Ledger.trace`. Every method takes a node's label or UUID."""
