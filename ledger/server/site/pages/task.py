"""A task: its tree, its timeline and its conversation, each with one node's details beside it."""

from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from litestar import MediaType, Response, get
from litestar.params import FromPath

from ledger.display.phrases import call_summary
from ledger.log.ids import format_id
from ledger.server.access.calls import NodeInTask, ancestry, values_up_to
from ledger.server.service import AnyRequest
from ledger.server.site.drawing.rails import rails
from ledger.server.site.pages.node import details, draw_turns
from ledger.server.site.visit import SIGNED_IN, Page, Visit, visit_of
from ledger.tasks.task import Task
from ledger.tasks.tree import Node
from ledger.tasks.views import arguments_of

ROWS = 100
_MOST_UNFINISHED = 50
_TURNS = 40
_LARGEST_SUMMARISED = 32_000


class Window(NamedTuple):
    """The rows that one page shows, out of `total`."""

    start: int
    stop: int
    total: int


def _window(visit: Visit, total: int, around: int) -> Window:
    asked = visit.number("from")
    start = max(min(around - ROWS // 2 if asked is None else asked, total - ROWS), 0)
    return Window(start, min(start + ROWS, total), total)


async def _selected(visit: Visit, reference: str) -> NodeInTask:
    """Return the node that the query names, where `fault` is the first that failed, or else the current one."""
    task, wanted = (await visit.view.trace(reference)).task, visit.text("node")
    if wanted != "fault":
        return await NodeInTask.find(task, wanted or None)
    current = await NodeInTask.find(task, None)
    return current._replace(node=next(iter(current.calls.totals.faults), current.node))


async def summaries(task: Task, nodes: Sequence[Node]) -> dict[Node, str]:
    """Return the start of each node's input and output, on one line."""
    digests = {node: (node.blobs.get("input"), node.blobs.get("output")) for node in nodes}
    values, large = await values_up_to(task, (each for pair in digests.values() for each in pair), _LARGEST_SUMMARISED)
    found = {}
    for node, pair in digests.items():
        given = "…" if pair[0] in large else values.get(pair[0])
        got = "…" if pair[1] in large else values.result(pair[1])
        found[node] = call_summary(node.call.name, arguments_of(given), got, 110)
    return found


async def _page(visit: Visit, tab: str, subject: NodeInTask, **facts: Any) -> Page:
    calls = subject.calls
    if calls.usage is None:
        task = format_id(subject.task.id)
        (models,) = await visit.view.stats(task=task, kind="model")
        calls.usage = (await visit.view.task(task)).tokens, models["calls"]
    return visit.page(tab, tab=tab, subject=subject, totals=calls.totals, **facts)


@get("/tasks/{task:str}", opt=SIGNED_IN)
async def tree(request: AnyRequest, task: FromPath[str]) -> Page:
    visit = visit_of(request)
    subject = await _selected(visit, task)
    every = subject.tree.nodes
    window = _window(visit, len(every), subject.node.call.number if subject.finished else len(every))
    nodes = every[window.start : window.stop]
    unfinished = subject.calls.unfinished[-_MOST_UNFINISHED:] if window.stop == window.total else []
    drawn, width = rails(subject.tree, nodes)
    return await _page(
        visit,
        "tree",
        subject,
        window=window,
        rows=list(zip_longest([*nodes, *unfinished], drawn)),
        rail_width=width,
        summaries=await summaries(subject.task, [*nodes, *unfinished]),
        detail=await details(visit, subject),
    )


@get("/tasks/{task:str}/timeline", opt=SIGNED_IN)
async def timeline(request: AnyRequest, task: FromPath[str]) -> Page:
    visit = visit_of(request)
    subject = await _selected(visit, task)
    calls = subject.calls
    window = _window(visit, len(calls.nested), calls.places.get(subject.node, 0))
    rows = calls.nested[window.start : window.stop]
    start = min((row.node.started for row in rows), default=0)
    length = max(max((row.node.ended for row in rows), default=0) - start, 1)
    detail = await details(visit, subject)
    return await _page(visit, "timeline", subject, window=window, rows=rows, start=start, length=length, detail=detail)


@get("/tasks/{task:str}/conversation", opt=SIGNED_IN)
async def conversation(request: AnyRequest, task: FromPath[str]) -> Page:
    visit = visit_of(request)
    subject = await _selected(visit, task)
    nodes = list(islice(ancestry(subject.node), _TURNS))[::-1]
    turns, lines = await draw_turns(subject.task, nodes), await summaries(subject.task, nodes)
    return await _page(visit, "conversation", subject, turns=turns, summaries=lines, first=nodes[0])


@get("/tasks/{task:str}/pulse", opt=SIGNED_IN)
async def pulse(request: AnyRequest, task: FromPath[str]) -> Response[str]:
    """The log index of the task's last event, which an open page polls."""
    found = await visit_of(request).view.trace(task)
    return Response(str((await found.task.tree()).last.seq), media_type=MediaType.TEXT)


ROUTES = [tree, timeline, conversation, pulse]
