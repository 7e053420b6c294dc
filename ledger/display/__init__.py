"""Drawing a task for people: its tree, one node, its history, and the `/trace` command that asks for them."""

from ledger.display.command import trace_command, trace_command_async
from ledger.display.visualize import (
    format_node_detail_rich,
    format_node_detail_rich_async,
    visualize_rich,
    visualize_rich_async,
    visualize_text,
    visualize_text_async,
)

__all__ = [
    "format_node_detail_rich",
    "format_node_detail_rich_async",
    "trace_command",
    "trace_command_async",
    "visualize_rich",
    "visualize_rich_async",
    "visualize_text",
    "visualize_text_async",
]
