"""The JSON API. A handler's docstring is its description in OpenAPI."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from litestar import MediaType, Response, get, post
from litestar.openapi import ResponseSpec
from litestar.params import FromPath, FromQuery, HeaderParameter, JSONBody, PathParameter, QueryParameter
from litestar.response import Stream

from ledger.api.tokens import Token
from ledger.api.trace import Trace
from ledger.errors import NotFoundError
from ledger.files.authors import BlameLine
from ledger.lineage.results import Explanation, Lineage, NodeComparison
from ledger.search.nodes import NodeSummary, TaskSummary
from ledger.server.access.appending import NewNode, Receipt
from ledger.server.responses import as_json
from ledger.server.service import AnyRequest, needs, view, writer
from ledger.tasks.models import TraceNode
from ledger.usage.totals import Counts
from ledger.verify.report import VerifyReport

MAX_PAGE = 1000
_BYTES = "application/octet-stream"
_READ = needs("reader")
_A_NODE = "A node's UUID, or TASK:ID."

TaskPath = Annotated[str, PathParameter(description="A task's id or UUID.")]
NodePath = Annotated[str, PathParameter(description=_A_NODE)]
NodeQuery = Annotated[str, QueryParameter(description=_A_NODE)]
Limit = Annotated[int, QueryParameter(ge=1, le=MAX_PAGE, description="How many of the newest to give.")]
Before = Annotated[int | None, QueryParameter(ge=0, le=2**53, description="The first `cursor` of the later page.")]
When = Annotated[str | None, QueryParameter(description="Such as 2026-03-01T12:00Z or 2h.")]
Label = Annotated[str, QueryParameter(description="A node of the task: its label or UUID.")]


class Masked(msgspec.Struct, forbid_unknown_fields=True):
    task: str
    masked: str


class Answer(msgspec.Struct, forbid_unknown_fields=True):
    value: Any
    fork: bool = False


@dataclass(frozen=True)
class Original:
    original: str


@post(
    "/v1/nodes",
    opt=needs("writer"),
    response_description="It was added.",
    responses={200: ResponseSpec(Receipt, description="It was added before.", generate_examples=False)},
)
async def append(
    request: AnyRequest,
    data: JSONBody[NewNode],
    key: Annotated[str | None, HeaderParameter(name="Idempotency-Key", min_length=1, max_length=256)] = None,
) -> Response[Receipt]:
    """Add a node, and its task if that is new. The answer comes once it is durable.

    A repeat with the same `Idempotency-Key` adds nothing, and answers 200 with the same node.
    """
    receipt = await writer(request).append(data, key)
    return as_json(receipt, 201 if receipt.added else 200)


@get("/v1/token", opt=_READ)
async def own_token(request: AnyRequest) -> Response[Token]:
    """The role, scope and expiry of the token that was sent."""
    return as_json(view(request).token)


@get("/v1/counts", opt=_READ)
async def counts(request: AnyRequest) -> Response[Counts]:
    """Totals over the tasks in scope."""
    return as_json(await view(request).counts())


@get("/v1/tasks", opt=_READ)
async def list_tasks(
    request: AnyRequest,
    prefix: FromQuery[str] = "",
    agent: FromQuery[str | None] = None,
    limit: Limit = 50,
    before: Before = None,
) -> Response[list[TaskSummary]]:
    """The newest tasks, oldest first."""
    return as_json(await view(request).tasks(prefix, agent=agent, limit=limit, before=before))


@get("/v1/tasks/{task:str}", opt=_READ)
async def get_task(request: AnyRequest, task: TaskPath) -> Response[TaskSummary]:
    """One task. For its nodes, search with `task`."""
    return as_json(await view(request).task(task))


@get("/v1/tasks/{task:str}/diff", opt=_READ, media_type=MediaType.TEXT)
async def diff(request: AnyRequest, task: TaskPath, a: Label, b: Label) -> Response[bytes]:
    """The unified diff from the files of node `a` to those of `b`."""
    patch = await (await view(request).trace(task)).diff_nodes(a, b)
    return Response(patch.encode(errors="surrogateescape"), media_type=MediaType.TEXT)


@get("/v1/nodes/{node:str}", opt=_READ)
async def get_node(request: AnyRequest, node: NodePath) -> Response[TraceNode]:
    """A node with its values, masked."""
    return as_json(await view(request).get_node(node))


@get("/v1/waiting", opt=_READ)
async def waiting(request: AnyRequest) -> Response[list[NodeSummary]]:
    """The open questions and the calls of unknown outcome, oldest first."""
    return as_json(await view(request).waiting())


@post("/v1/nodes/{node:str}/answer", opt=needs("admin"), status_code=200)
async def answer(request: AnyRequest, node: NodePath, data: JSONBody[Answer]) -> Response[TraceNode]:
    """Answer a question, or give the result of a call of unknown outcome, in the token's name.

    A second answer is refused with 409, unless `fork` puts it on a new branch.
    """
    return as_json(await view(request).answer(node, data.value, fork=data.fork))


async def _trace_and_label(request: AnyRequest, node: str) -> tuple[Trace, str]:
    task, found = await view(request).find_node(node)
    return Trace(task), found.label


@get("/v1/nodes/{node:str}/files", opt=_READ)
async def list_files(request: AnyRequest, node: NodePath) -> Response[list[str]]:
    """The paths of a node's files."""
    trace, label = await _trace_and_label(request, node)
    return as_json(await trace.list_code_files(label))


@get("/v1/nodes/{node:str}/file", opt=_READ, media_type=_BYTES)
async def get_file(request: AnyRequest, node: NodePath, path: FromQuery[str]) -> Response[bytes]:
    """The bytes of one of a node's files, masked."""
    trace, label = await _trace_and_label(request, node)
    content = await trace.load_file_bytes(label, path)
    if content is None:
        raise NotFoundError(f"{label} has no file {path!r}")
    return Response(content, media_type=_BYTES)


@get("/v1/nodes/{node:str}/blame", opt=_READ)
async def blame(request: AnyRequest, node: NodePath, path: FromQuery[str]) -> Response[list[BlameLine]]:
    """Each line of a file, with the node that wrote it."""
    trace, label = await _trace_and_label(request, node)
    lines: Any = msgspec.to_builtins(await trace.blame_file(label, path))
    return as_json(lines)


@get("/v1/nodes/{node:str}/proof", opt=_READ, media_type=MediaType.TEXT)
async def prove(request: AnyRequest, node: NodePath) -> str:
    """A C2SP tlog-proof of the event that added the node."""
    return await view(request).prove(node)


@get("/v1/nodes/{node:str}/lineage", opt=_READ)
async def lineage(
    request: AnyRequest,
    node: NodePath,
    down: FromQuery[bool] = False,
    depth: Annotated[int | None, QueryParameter(ge=0)] = None,
    limit: Annotated[int, QueryParameter(ge=1, le=MAX_PAGE, description="How many of the nearest to give.")] = 200,
) -> Response[Lineage]:
    """The callers and sources of data behind a node or, with `down`, its callees and consumers."""
    return as_json(await view(request).lineage(node, down=down, depth=depth, limit=limit))


@get("/v1/nodes/{node:str}/why", opt=_READ)
async def why(
    request: AnyRequest,
    node: NodePath,
    against: Annotated[str | None, QueryParameter(description="Another run, or a node of it.")] = None,
) -> Response[Explanation]:
    """Where the node's failure began or, with `against`, where two runs first differ."""
    return as_json(await view(request).why(node, against=against))


@get("/v1/compare", opt=_READ)
async def compare(request: AnyRequest, left: NodeQuery, right: NodeQuery) -> Response[NodeComparison]:
    """Two nodes side by side, with their differences."""
    return as_json(await view(request).compare(left, right))


@get("/v1/blobs/{digest:str}", opt=_READ, media_type=_BYTES)
async def get_blob(
    request: AnyRequest,
    digest: FromPath[str],
    task: Annotated[str | None, QueryParameter(description="A task that refers to the blob.")] = None,
) -> Stream:
    """A blob as it is stored, and so masked. A token with a scope should name the task."""
    size, parts = await view(request).blob(digest, task)
    # With the length stated, a client can tell when a damaged blob breaks off.
    return Stream(parts, media_type=_BYTES, headers={"content-length": str(size)})


@get("/v1/checkpoint", opt=_READ, media_type=MediaType.TEXT)
async def checkpoint(request: AnyRequest) -> str:
    """The newest checkpoint, as a C2SP signed note."""
    return await view(request).checkpoint()


@post("/v1/verify", opt=_READ, status_code=200)
async def verify(request: AnyRequest) -> Response[VerifyReport]:
    """Verify the whole ledger. The answer is 200 whatever was found: look at `ok`."""
    return as_json(await view(request).verify())


@post("/v1/reveal", opt=needs("admin"), status_code=200)
async def reveal(request: AnyRequest, data: JSONBody[Masked]) -> Response[Original]:
    """The original of one `[masked:…]` text of a task. The ledger records who asked, for good."""
    return as_json(Original(await view(request).reveal(data.task, data.masked)))


ROUTES = [
    *(append, own_token, counts, list_tasks, get_task, diff, get_node, lineage, why, compare),
    *(list_files, get_file, blame, prove, get_blob, checkpoint, verify, reveal),
    *(waiting, answer),
]
