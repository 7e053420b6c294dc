"""The actions from the root to a node."""

from rich.cells import cell_len
from rich.text import Text

from ledger.display.phrases import STATUS_MARKS, WIDEST_NAME, View, call_summary, pad
from ledger.tasks.trace import TreeTrace
from ledger.tasks.tree import NodeRef
from ledger.tasks.views import action_history
from ledger.values.display import counted, one_line

DEFAULT_NODES = 200


async def history_view(trace: TreeTrace, node_id: NodeRef | None, last: int | None, width: int) -> View:
    """List the actions of the `last` nodes on the path to a node. If `last` is None, list those of every node."""
    path = (await trace.task.node(node_id)).path()
    shown = path if last is None else path[max(len(path) - last, 0) :]
    actions = [
        (node, action)
        for node, own in zip(shown, await action_history(trace.task, shown), strict=True)
        for action in own
    ]
    names = [one_line(action.tool_name) for _, action in actions]
    label_width = len(path[-1].label)
    name_width = min(WIDEST_NAME, width // 3, max(map(cell_len, names), default=0))
    text = Text.assemble((one_line(trace.task_id), "bold"), f": history of {path[-1].label}\n")
    if earlier := len(path) - len(shown):
        text.append(f"\n⋮ {counted(earlier, 'earlier node')}; -n {len(path)} shows all", "dim")
    elif not actions:
        text.append("\nNo actions yet.")
    for (node, action), name in zip(actions, names, strict=True):
        symbol, colour = STATUS_MARKS[node.status]
        summary = call_summary(name, action.arguments, action.result, width - label_width - name_width - 6)
        text.append(f"\n{symbol} ", colour).append(node.label.ljust(label_width + 2), "cyan")
        text.append(pad(name, name_width), "bold").append(f"  {summary}").rstrip()
    return View(text, [{"node_id": node.label, **vars(action)} for node, action in actions])
