"""The list of tasks, and search."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from litestar import Response, get
from litestar.response import Redirect

from ledger.errors import InvalidInputError, NodeNotFoundError, TraceNotInitializedError
from ledger.log.events import KINDS, STATUSES
from ledger.search.nodes import NodeSummary, TaskSummary
from ledger.server.service import AnyRequest
from ledger.server.site import links
from ledger.server.site.visit import SIGNED_IN, Page, Visit, visit_of

PAGE = 50
Row = TypeVar("Row", TaskSummary, NodeSummary)
_FILTERS = ("task", "name", "agent", "status", "kind", "version", "fingerprint", "since", "until")


def _paged(visit: Visit, found: Sequence[Row]) -> tuple[list[Row], str | None]:
    """Take one row more than a page, oldest first. Return the page, newest first, and the link to the next."""
    rows = list(found[::-1][:PAGE])
    return rows, visit.link(before=rows[-1].cursor) if len(found) > PAGE else None


@get("/", opt=SIGNED_IN)
async def tasks(request: AnyRequest) -> Page:
    visit, found, problem = visit_of(request), [], None
    try:
        found = await visit.view.tasks(
            visit.text("id"),
            agent=visit.text("agent"),
            failed={"failed": True, "clean": False}.get(visit.text("status")),
            since=visit.text("since") or None,
            until=visit.text("until") or None,
            limit=PAGE + 1,
            before=visit.number("before"),
        )
    except InvalidInputError as error:
        problem = str(error)
    rows, older = _paged(visit, found)
    return visit.page("tasks", rows=rows, older=older, durations=await visit.view.durations(rows), problem=problem)


async def _named(visit: Visit, words: str) -> str | None:
    """Return the page of the task or node that the words are the id of."""
    with suppress(TraceNotInitializedError, InvalidInputError):
        return links.task((await visit.view.task(words)).id)
    with suppress(TraceNotInitializedError, NodeNotFoundError, InvalidInputError):
        return links.node((await visit.view.find_call(words)).node.id)
    return None


@get("/search", opt=SIGNED_IN)
async def search(request: AnyRequest) -> Response[Any]:
    visit, found, problem = visit_of(request), [], None
    words, baggage = visit.text("q"), visit.text("baggage")
    if words and "go" in visit.query and (page := await _named(visit, words)):
        return Redirect(page, status_code=303)
    try:
        key, equals, value = baggage.partition("=")
        if baggage and not equals:
            raise InvalidInputError("baggage takes KEY=VALUE, such as user.id=42")
        found = await visit.view.search(
            text=words or None,
            baggage={key.strip(): value.strip()} if baggage else None,
            limit=PAGE + 1,
            before=visit.number("before"),
            **{name: visit.text(name) or None for name in _FILTERS},
        )
    except (InvalidInputError, TraceNotInitializedError) as error:
        problem = str(error)
    rows, older = _paged(visit, found)
    return visit.page("search", rows=rows, older=older, problem=problem, kinds=KINDS, statuses=STATUSES)


ROUTES = [tasks, search]
