"""A node's files."""

from ledger.projections.tree import NodeRef
from ledger.trace.base import BlockingTraceBase, TraceBase
from ledger.trace.change import Change


async def add_node_with_files(
    change: Change, files: dict[str, str | bytes | None], parent: NodeRef | None, *, once: bool
) -> None:
    """Commit `change`, whose last event adds a node, with the parent's files edited by `files`."""
    raise NotImplementedError


class FileMethods(TraceBase):
    pass


class BlockingFileMethods(BlockingTraceBase):
    pass
