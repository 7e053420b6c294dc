"""The tree around a node."""

from typing import Any

from rich.cells import cell_len
from rich.text import Text

from ledger.display.outline import Gap, Outline, OutlineRow
from ledger.display.phrases import STATUS_MARKS, WIDEST_NAME, View, brief, call_summary, clip, pad, result_change
from ledger.log.ids import format_id
from ledger.tasks.models import TraceNode
from ledger.tasks.task import Task
from ledger.tasks.trace import TreeTrace
from ledger.tasks.tree import NodeRef, TaskTree
from ledger.tasks.unsettled import unfinished_calls
from ledger.tasks.views import arguments_of, trace_nodes
from ledger.times import moment
from ledger.values.display import counted, one_line

_MOST_UNFINISHED = 20


async def tree_view(trace: TreeTrace, focus_node: NodeRef | None, depth: int, width: int) -> View:
    current, tree = await trace.task.node(None), await trace.task.tree()
    focus = current if focus_node is None else tree.find(focus_node)
    outline, total = Outline(tree, focus, current, depth), len(tree.nodes)
    rows = outline.rows
    nodes = dict(zip(rows, await trace_nodes(trace.task, tree, [row.node for row in rows]), strict=True))
    marks = {focus.label: "← focus", current.label: "← current"}
    label_width = max(len(row.rails) + len(row.node.label) for row in rows)
    name_width = min(WIDEST_NAME, width // 3, max(cell_len(one_line(node.name)) for node in nodes.values()))

    title = f": {counted(total - 1, 'node')} under the root, current {current.label}"
    lines = [Text.assemble((one_line(trace.task_id), "bold"), title), Text()]
    for line in outline.lines:
        if isinstance(line, Gap):
            lines.append(Text(f"{line.rails}⋮ {_describe(line)}", "dim"))
        else:
            lines.append(_draw(line, nodes[line], marks.get(line.node.label), label_width, name_width, width))
    hidden = total - len(rows)
    left_out = [f"{counted(outline.folded_branches, 'branch')} folded"] * bool(outline.folded_branches)
    left_out += [f"{counted(hidden, 'node')} not shown. Name a node or raise -n to see more."] * bool(hidden)
    unfinished = await _unfinished(trace.task, tree)
    if unfinished:
        lines += [
            Text(),
            Text("Unfinished: still running, or killed. `nodeledger waiting` lists those to settle.", "yellow"),
        ]
        lines += [_draw_unfinished(call, width) for call in unfinished[-_MOST_UNFINISHED:]]
        left_out += [f"{len(unfinished) - _MOST_UNFINISHED:,} more unfinished"] * (len(unfinished) > _MOST_UNFINISHED)
    if left_out:
        lines += [Text(), Text(", ".join(left_out), "dim")]
    data = {
        "task_id": trace.task_id,
        "current_node": current.label,
        "focus_node": focus.label,
        "depth": depth,
        "total_nodes": total,
        "hidden_nodes": hidden,
        "folded_branches": outline.folded_branches,
        "unfinished": unfinished,
        "nodes": [
            vars(node) | {"depth": row.node.depth, "current": row.node is current, "folded": row.folded is not None}
            for row, node in nodes.items()
        ],
    }
    return View(Text("\n").join(lines), data)


async def _unfinished(task: Task, tree: TaskTree) -> list[dict[str, Any]]:
    calls = unfinished_calls(tree)
    values = await task.values((each.blobs.get("input") for each in calls), labels=(each.call.name for each in calls))
    return [
        {
            "id": format_id(each.call.id),
            "name": values.text(each.call.name),
            "arguments": arguments_of(values.get(each.blobs.get("input"))),
            "caller": format_id(each.call.caller) if each.call.caller else None,
            "started_at": moment(each.call.started or each.began.event.time),
        }
        for each in calls
    ]


def _draw_unfinished(call: dict[str, Any], width: int) -> Text:
    symbol, colour = STATUS_MARKS["running"]
    name = clip(one_line(call["name"]), WIDEST_NAME)
    line = Text.assemble((f"{symbol} ", colour), (call["id"], "cyan"), "  ", (name, "bold"), "  ")
    line.append(clip(brief(call["arguments"]), width - line.cell_len)).rstrip()
    return line


def _describe(gap: Gap) -> str:
    nodes = counted(gap.nodes, "earlier node" if gap.earlier else "more node")
    if not gap.branches:
        return nodes
    return f"{nodes}, {'with' if gap.earlier else 'in'} {counted(gap.branches, 'branch')} folded"


def _draw(row: OutlineRow, node: TraceNode, mark: str | None, label_width: int, name_width: int, width: int) -> Text:
    symbol, colour = STATUS_MARKS[node.status]
    line = Text.assemble(
        (row.rails, "dim"),
        (f"{symbol} ", colour),
        (node.node_id.ljust(label_width - len(row.rails)), "bold cyan" if mark else "cyan"),
        "  ",
        (pad(one_line(node.name), name_width), "bold" if row.folded is None else "dim"),
    )
    notes = [
        (node.status if node.status != "completed" else "", colour),
        (result_change(node), "yellow"),
        (f"merges {node.merged_from}" if node.merged_from else "", "cyan"),
        ("" if row.folded is None else f"(folded, +{row.folded:,})" if row.folded else "(folded)", "dim"),
        (mark or "", "bold yellow"),
    ]
    room = width - line.cell_len - sum(len(note) + 2 for note, _ in notes if note) - 2
    metrics = clip(brief(node.metrics), room // 3) if room >= 30 else ""
    outcome = node.result if node.error is None else node.error
    if metrics:
        room -= cell_len(metrics) + 2
    summary = call_summary(node.name, arguments_of(node.action), outcome, room)
    for part, style in ((summary, "" if row.folded is None else "dim"), (metrics, "magenta"), *notes):
        if part:
            line.append("  ").append(part, style)
    line.rstrip()
    return line
