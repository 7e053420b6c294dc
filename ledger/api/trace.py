"""The public face of a task."""

from ledger.api import adding
from ledger.files.methods import FileMethods
from ledger.tasks.trace import TreeTrace


class Trace(TreeTrace, FileMethods):
    """One task's tree of nodes. Get one from `Ledger.trace`. Every method takes a node's label or UUID."""

    add_node = adding.add_node
