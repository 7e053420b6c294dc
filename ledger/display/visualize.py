"""The drawing functions. Each takes a `Trace` or a `TraceSystem`, and each blocking one has an async form."""

from typing import Any

from rich.text import Text

from ledger.bridge import Twin, run_blocking
from ledger.display.detail import detail_view
from ledger.display.outline import DEFAULT_DEPTH
from ledger.display.phrases import DEFAULT_WIDTH
from ledger.display.tree import tree_view
from ledger.errors import InvalidInputError
from ledger.tasks.trace import TreeTrace
from ledger.tasks.tree import NodeRef

AnyTrace = TreeTrace | Twin


def async_trace(trace: Any) -> TreeTrace:
    found = getattr(trace, "asynchronous", trace)
    if not isinstance(found, TreeTrace):
        raise InvalidInputError(f"a Trace or a TraceSystem is needed, not {type(trace).__name__}")
    return found


async def visualize_rich_async(
    trace: AnyTrace, focus_node: NodeRef | None = None, depth: int = DEFAULT_DEPTH, *, width: int = DEFAULT_WIDTH
) -> Text:
    """See `visualize_rich`."""
    return (await tree_view(async_trace(trace), focus_node, depth, width)).text


async def visualize_text_async(
    trace: AnyTrace, focus_node: NodeRef | None = None, depth: int = DEFAULT_DEPTH, *, width: int = DEFAULT_WIDTH
) -> str:
    """See `visualize_text`."""
    return (await visualize_rich_async(trace, focus_node, depth, width=width)).plain


async def format_node_detail_rich_async(trace: AnyTrace, node_id: NodeRef) -> Text:
    """See `format_node_detail_rich`."""
    return (await detail_view(async_trace(trace), node_id)).text


def visualize_rich(
    trace: AnyTrace, focus_node: NodeRef | None = None, depth: int = DEFAULT_DEPTH, *, width: int = DEFAULT_WIDTH
) -> Text:
    """Draw the tree to `depth` nodes above and below a node, by default the current one, for a rich console."""
    return run_blocking(visualize_rich_async(async_trace(trace), focus_node, depth, width=width))


def visualize_text(
    trace: AnyTrace, focus_node: NodeRef | None = None, depth: int = DEFAULT_DEPTH, *, width: int = DEFAULT_WIDTH
) -> str:
    """Like `visualize_rich`, as plain text."""
    return run_blocking(visualize_text_async(async_trace(trace), focus_node, depth, width=width))


def format_node_detail_rich(trace: AnyTrace, node_id: NodeRef) -> Text:
    """Draw one node with its arguments, result, metrics and state, for a rich console."""
    return run_blocking(format_node_detail_rich_async(async_trace(trace), node_id))
