"""The routes that take the filters of a search, and the one that adds a score."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from litestar import Response, get, post
from litestar.di import NamedDependency, Provide
from litestar.params import FromQuery, JSONBody, QueryParameter

from ledger.inputs import parse_pairs
from ledger.log.events import Kind, Status
from ledger.search.nodes import NodeSummary, Sort
from ledger.server.api import Before, Limit, NodePath, When
from ledger.server.responses import as_json
from ledger.server.service import AnyRequest, needs, view, writer

_READ = needs("reader")
Milliseconds = Annotated[float | None, QueryParameter(ge=0, le=10**12)]
Chosen = NamedDependency[dict[str, Any]]


class NewScore(msgspec.Struct, forbid_unknown_fields=True):
    """Only an admin's word is taken for `by`. Otherwise the author is the token's name."""

    name: str
    value: float | bool
    by: str | None = None
    comment: str | None = None


@dataclass(frozen=True)
class ScoreReceipt:
    id: str
    by: str


@dataclass(frozen=True)
class Count:
    count: int


async def _filters(
    text: Annotated[str | None, QueryParameter(description='Words or "phrases" of the input, output or error.')] = None,
    task: FromQuery[str | None] = None,
    name: FromQuery[str | None] = None,
    kind: FromQuery[Kind | None] = None,
    agent: FromQuery[str | None] = None,
    status: FromQuery[Status | None] = None,
    failed: Annotated[bool | None, QueryParameter(description="The status is failed, timeout or conflict.")] = None,
    model: FromQuery[str | None] = None,
    prompt: Annotated[str | None, QueryParameter(description="The start of its hash, or its whole text.")] = None,
    version: FromQuery[str | None] = None,
    score: Annotated[str | None, QueryParameter(description="Such as helpful, helpful=1 or helpful<0.5.")] = None,
    min_duration_ms: Milliseconds = None,
    max_duration_ms: Milliseconds = None,
    fingerprint: FromQuery[str | None] = None,
    since: When = None,
    until: When = None,
    baggage: Annotated[list[str] | None, QueryParameter(max_items=16, description="KEY=VALUE.")] = None,
) -> dict[str, Any]:
    return {**locals(), "baggage": parse_pairs(baggage or (), "baggage")}


_FILTERED = {"filters": Provide(_filters)}


@get("/v1/search", opt=_READ, dependencies=_FILTERED)
async def search(
    request: AnyRequest, filters: Chosen, sort: FromQuery[Sort | None] = None, limit: Limit = 50, before: Before = None
) -> Response[list[NodeSummary]]:
    """The newest nodes that pass every filter, oldest first. With `sort`, the slowest or dearest, that one first."""
    return as_json(await view(request).search(**filters, sort=sort, limit=limit, before=before))


@get("/v1/search/count", opt=_READ, dependencies=_FILTERED)
async def count(request: AnyRequest, filters: Chosen) -> Response[Count]:
    """How many nodes pass every filter."""
    return as_json(Count(await view(request).count(**filters)))


@get("/v1/stats", opt=_READ, dependencies=_FILTERED)
async def stats(
    request: AnyRequest,
    filters: Chosen,
    by: Annotated[
        list[str] | None, QueryParameter(max_items=16, description="Such as model, day or baggage.K.")
    ] = None,
) -> Response[list[dict[str, Any]]]:
    """Calls, failures, tokens, cost, durations and scores of the nodes that pass every filter, by group."""
    return as_json(await view(request).stats(by or (), **filters))


@post("/v1/nodes/{node:str}/scores", opt=needs("writer"))
async def add_score(request: AnyRequest, node: NodePath, data: JSONBody[NewScore]) -> Response[ScoreReceipt]:
    """Give a node a score. The author's earlier score of that name no longer counts."""
    identifier, by = await writer(request).score(node, data.name, data.value, data.by, data.comment)
    return as_json(ScoreReceipt(identifier, by), 201)


ROUTES = [search, count, stats, add_score]
