"""Running the `trace` command."""

import inspect
from collections.abc import Awaitable, Callable

from rich.text import Text

from ledger.bridge import run_blocking
from ledger.display.actions import DEFAULT_NODES, history_view
from ledger.display.detail import detail_view
from ledger.display.outline import DEFAULT_DEPTH
from ledger.display.phrases import DEFAULT_WIDTH, View, question_of
from ledger.display.request import TraceRequest, parse_line
from ledger.display.terminal import ask_user, ask_user_async
from ledger.display.tree import tree_view
from ledger.display.visualize import AnyTrace, async_trace
from ledger.tasks.questions import fork_question, local_user
from ledger.tasks.trace import TreeTrace
from ledger.tasks.unsettled import is_question
from ledger.tasks.views import arguments_of
from ledger.values.display import json_text, printable

Ask = Callable[[str], Awaitable[str | None] | str | None]


def trace_command(
    trace: AnyTrace, line: str = "", *, ask: Callable[[str], str | None] = ask_user, width: int = DEFAULT_WIDTH
) -> Text:
    """Run a line such as `/trace show 005`, and return what to print, with `print` or a rich console.

    For `fork`, `ask` is called on this thread with the question and returns the answer. With no answer the new node
    is left waiting; if `ask` raises, nothing is added. A line that makes no sense raises a `LedgerError`.
    """
    opened, request = async_trace(trace), parse_line(line)
    question = run_blocking(_question(opened, request))
    answer = None if question is None else ask(question)
    return run_blocking(_respond(opened, request, question, answer, width)).text


async def trace_command_async(
    trace: AnyTrace, line: str = "", *, ask: Ask = ask_user_async, width: int = DEFAULT_WIDTH
) -> Text:
    """Like `trace_command`. Here `ask` may be async."""
    return (await run_request(async_trace(trace), parse_line(line), ask, width)).text


async def run_request(
    trace: TreeTrace, request: TraceRequest, ask: Ask, width: int, *, whole_history: bool = False
) -> View:
    if whole_history and request.form == "history" and request.depth is None:
        return await history_view(trace, request.node, None, width)
    question = await _question(trace, request)
    answer = None if question is None else ask(question)
    return await _respond(trace, request, question, await answer if inspect.isawaitable(answer) else answer, width)


async def _question(trace: TreeTrace, request: TraceRequest) -> str | None:
    if request.form != "fork" or request.node is None:
        return None
    if not is_question(await trace.task.node(request.node)):
        return None
    question = question_of(arguments_of((await trace.get_node(request.node)).action))
    return printable(question) if isinstance(question, str) else json_text(question)


async def _respond(
    trace: TreeTrace, request: TraceRequest, question: str | None, answer: str | None, width: int
) -> View:
    form, node, depth = request
    if form == "history":
        return await history_view(trace, node, DEFAULT_NODES if depth is None else depth, width)
    depth = DEFAULT_DEPTH if depth is None else depth
    if form == "tree" or node is None:
        return await tree_view(trace, node, depth, width)
    if form == "show":
        return await detail_view(trace, node)
    asked, answer = await trace.task.node(node), answer if answer and answer.strip() else None
    source, label = asked.label, await fork_question(trace.task, asked, answer, by=local_user())
    outcome = "is waiting for an answer" if answer is None else "has the new answer"
    tree = await tree_view(trace, label, depth, width)
    return View(
        Text.assemble(f"Forked {source}: {label} {outcome}.\n\n", tree.text),
        {
            "node_id": label,
            "forked_from": source,
            "status": "waiting" if answer is None else "completed",
            "question": question,
            "answer": answer,
        },
    )
