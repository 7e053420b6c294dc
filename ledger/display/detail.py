"""Everything about one node."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from ledger.display.phrases import STATUS_MARKS, View, pad, result_change
from ledger.tasks.interrupts import is_interrupt
from ledger.tasks.models import TraceNode
from ledger.tasks.trace import TreeTrace
from ledger.tasks.tree import NodeRef
from ledger.tasks.unsettled import is_question
from ledger.tasks.views import arguments_of
from ledger.values.display import counted, json_text, one_line, printable

_MOST_LINES = 40
_LONGEST_VALUE = 2000
_MOST_LISTED = 20
_WIDEST_KEY = 24


async def detail_view(trace: TreeTrace, node_id: NodeRef) -> View:
    node, current = await trace.get_node(node_id), await trace.get_current_node()
    asked = await trace.task.node(node_id)
    symbol, colour = STATUS_MARKS[node.status]
    title = Text.assemble((f"{symbol} ", colour), (node.node_id, "bold cyan"), "  ", (one_line(node.name, 200), "bold"))
    lines = [title.append("  ← current", "bold yellow") if node.node_id == current else title]
    lines += _field_lines(_header_fields(node))
    for heading, role, value in (
        ("Arguments", "input", arguments_of(node.action)),
        ("Result", "output", node.result),
        ("Error", "error", node.error),
        ("Metrics", "metrics", node.metrics),
        ("State", "state", node.state_snapshot),
        ("Context", "context", node.context),
        ("Baggage", "baggage", node.baggage),
    ):
        if value is None or (isinstance(value, Mapping) and not value):
            continue
        drawn = _field_lines(value) if isinstance(value, Mapping) else _value_lines(value, Text("  "))
        body = list(islice(drawn, _MOST_LINES + 1))
        lines += [Text(), Text(heading, "bold"), *body[:_MOST_LINES]]
        if len(body) > _MOST_LINES:
            whole = "add --json" if asked.is_of_graph else f"nodeledger cat {node.digests[role]}"
            lines.append(Text(f"  … all of it: {whole}", "dim"))
    if is_question(asked) and not is_interrupt(asked):
        lines += [Text(), Text(f"To answer differently: /trace fork {node.node_id}", "dim")]
    return View(Text("\n").join(lines), node)


def _comma_list(items: list[str]) -> str:
    if len(items) <= _MOST_LISTED:
        return ", ".join(items)
    return f"{', '.join(items[: _MOST_LISTED - 1])}, …, {items[-1]} ({len(items):,} in all)"


def _header_fields(node: TraceNode) -> dict[str, str]:
    facts = {
        "status": node.status,
        "kind": node.kind,
        "agent": node.agent,
        "version": node.version,
        "started": node.started_at and f"{node.started_at.astimezone():%Y-%m-%d %H:%M:%S %z}",
        "took": f"{node.duration_ms:,.1f} ms" if node.duration_ms else None,
        "result": result_change(node),
        "parent": node.parent_id,
        "merges": node.merged_from,
        "children": _comma_list(node.children),
        "caller": node.caller,
        "uses": _comma_list(node.uses),
        "id": node.id,
    }
    return {name: fact for name, fact in facts.items() if fact}


def _field_lines(mapping: Mapping[Any, Any]) -> Iterator[Text]:
    shown = [(one_line(key), value) for key, value in islice(mapping.items(), _MOST_LINES + 1)]
    width = min(_WIDEST_KEY, max(cell_len(key) for key, _ in shown))
    for key, value in shown:
        yield from _value_lines(value, Text.assemble("  ", (pad(key, max(width, cell_len(key))), "dim"), "  "))


def _value_lines(value: Any, lead: Text) -> Iterator[Text]:
    """Draw a value after `lead`. Every line is indented, so that recorded text cannot pass for a heading."""
    text = value if isinstance(value, str) else json_text(value)
    shown = printable(text[:_LONGEST_VALUE].replace("\r\n", "\n")).expandtabs(4)
    indent = Text(" " * lead.cell_len)
    for number, line in enumerate(shown.rstrip("\n").split("\n")):
        yield (indent if number else lead) + Text(line)
    if len(text) > _LONGEST_VALUE:
        yield indent + Text(f"… {counted(len(text) - _LONGEST_VALUE, 'more character')}; --json has them", "dim")
