"""Where to begin explaining a task whose run was killed."""

from contextlib import suppress

from ledger.errors import InvalidInputError, TraceSystemError
from ledger.lineage.graph import Graph
from ledger.log.ids import format_id
from ledger.tasks.unsettled import last_unfinished


async def where_it_stopped(graph: Graph, reference: str) -> str:
    """A task alone stands for the call that its run never finished, if any. Other references are kept."""
    with suppress(TraceSystemError, InvalidInputError):
        task = await graph.load(await graph.task_row(str(reference)))
        if call := last_unfinished(await task.handle.tree()):
            return format_id(call)
    return reference
