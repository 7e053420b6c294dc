"""A node, and the parts of its values that its page leaves out."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio.to_thread
from litestar import MediaType, Response, get, post
from litestar.params import FromPath
from litestar.response import Redirect, Stream
from markupsafe import Markup

from blobstore import Digest
from ledger.errors import InvalidInputError, NotFoundError
from ledger.inputs import parse_digest
from ledger.log.events import NON_VALUE_ROLES, Attached, CallStarted, NodeUpdated
from ledger.log.ids import format_id
from ledger.server.access.calls import ModelCall, NodeInTask, models_behind, values_up_to
from ledger.server.access.evidence import ProofCheck
from ledger.server.service import AnyRequest
from ledger.server.site import links
from ledger.server.site.drawing import units
from ledger.server.site.drawing.values import ValuePath, ValueRenderer, part_at
from ledger.server.site.visit import SIGNED_IN, Page, Visit, saved_as, visit_of
from ledger.tasks.interrupts import is_interrupt
from ledger.tasks.task import Task, Values
from ledger.tasks.tree import Node
from ledger.tasks.unsettled import is_question
from ledger.values.display import jsonable

_LARGEST_AT_ONCE = 256_000
_LARGEST_DRAWN = 32_000_000
_MOST_LISTED = 30
_TITLES = {"error": "Error", "input": "Input", "output": "Output", "context": "Context", "baggage": "Baggage"}
_TITLES |= {"metrics": "Metrics", "state": "State"}


class NodeEvent(NamedTuple):
    event: int
    time: int
    what: str
    blobs: dict[str, Digest]


@dataclass(frozen=True)
class NodeDetails:
    """What `detail.html` shows about one node."""

    subject: NodeInTask
    sections: list[tuple[str, Digest, Markup]]
    models: list[tuple[ModelCall, Markup | None]]
    """Each with its prompt."""
    changes: list[NodeEvent]
    proof: ProofCheck
    resume: str | None
    can_fork: bool
    result_changed_by: str | None
    duration: int | None
    """In microseconds."""


def _renderer(node: Node, digest: Digest, scale: int = 1, *, is_result: bool = False) -> ValueRenderer:
    def link_to(path: ValuePath, start: int) -> str:
        at, result = ".".join(map(str, path)), 1 if is_result else None
        return links.node(node.id, f"values/{digest.hex()}", at=at, start=start or None, result=result)

    return ValueRenderer(link_to, scale=scale)


def _draw(node: Node, role: str, digest: Digest, values: Values, large: Mapping[Digest, int]) -> Markup | None:
    """Draw one of a node's values. Return None if it is empty, as is the input of a call with no arguments."""
    is_result = role == "output" and node.is_of_graph
    if digest in large:
        link = Markup('<a class="more" data-expand href="{}">Load this value ({})</a>')
        return link.format(
            links.node(node.id, f"values/{digest.hex()}", result=1 if is_result else None), units.size(large[digest])
        )
    value = values.result(digest) if is_result else values.get(digest)
    path, renderer = ValuePath(), _renderer(node, digest, is_result=is_result)
    if value is None and node.is_of_graph:
        return None
    if role == "input" and type(value) is dict and list(value) == ["type", "arguments"]:
        value, path = value["arguments"], (1,)
    if type(value) is dict:
        if not value and (role != "output" or node.call.kind == "model"):
            return None
        speaker = {("message", "input"): node.call.name, ("model", "output"): "assistant"}.get((node.call.kind, role))
        if speaker and "content" in value and "role" not in value and all(type(key) is str for key in value):
            return renderer.message(speaker, value, path)
    return renderer.value(value, path)


async def draw_turns(task: Task, nodes: Sequence[Node]) -> list[tuple[Node, dict[str, Markup]]]:
    """Draw what went into and came out of each node."""
    parts = [{role: node.blobs[role] for role in ("input", "output", "error") if role in node.blobs} for node in nodes]
    values, large = await values_up_to(task, (each for own in parts for each in own.values()), _LARGEST_AT_ONCE // 8)
    return [
        (node, {role: drawn for role, digest in own.items() if (drawn := _draw(node, role, digest, values, large))})
        for node, own in zip(nodes, parts, strict=True)
    ]


def _changes(node: Node) -> list[NodeEvent]:
    found = []
    for index, event in node.changes[-_MOST_LISTED:]:
        body = event.body
        if isinstance(body, Attached):
            what = f"{'attached' if event.blobs else 'removed'} {body.name}"
        elif isinstance(body, NodeUpdated):
            what = f"updated to {body.status}" if body.status else "updated"
        else:
            what = "started" if isinstance(body, CallStarted) else f"added as {getattr(body, 'status', 'the root')}"
        what += ", with files" * ("snapshot" in event.blobs)
        values = {role: digest for role, digest in event.blobs.items() if role not in NON_VALUE_ROLES}
        found.append(NodeEvent(index, event.time, what, values))
    return found


def _resume_command(subject: NodeInTask) -> str:
    name = subject.task.name
    # The UUID stands in for a name that could be taken for an option, or that is not shown as it is.
    task = name if name.isprintable() and name[:1] != "-" and "[masked:" not in name else format_id(subject.task.id)
    return shlex.join(["nodeledger", "resume", task, "--at", subject.node.label])


def _prompt(model: ModelCall) -> Markup | None:
    if not model.context.get("prompt"):
        return None
    place = list(model.context).index("prompt")
    return _renderer(model.node, model.node.blobs["context"]).value(model.context["prompt"], (place,))


async def details(visit: Visit, subject: NodeInTask) -> NodeDetails:
    task, node, is_admin = subject.task, subject.node, visit.view.token.role == "admin"
    parts = [(_TITLES[role], role, node.blobs[role]) for role in _TITLES if role in node.blobs]
    parts += [(name, "", digest) for name, digest in list(node.attachments.items())[-_MOST_LISTED:]]
    parts += [("Appended action", "", digest) for digest in node.actions[-_MOST_LISTED:]]
    values, large = await values_up_to(task, (digest for *_, digest in parts), _LARGEST_AT_ONCE)
    drawn = [(title, digest, _draw(node, role, digest, values, large)) for title, role, digest in parts]
    return NodeDetails(
        subject,
        [(title, digest, markup) for title, digest, markup in drawn if markup],
        [(model, _prompt(model)) for model in (await models_behind(subject))[:_MOST_LISTED]],
        _changes(node),
        await visit.view.check_proofs(format_id(node.id)),
        _resume_command(subject) if is_admin and subject.finished else None,
        is_admin and subject.finished and is_question(node) and not is_interrupt(node),
        (await task.value(changed.blobs.get("answer"), {})).get("by") if (changed := node.result_change) else None,
        max(node.ended - node.started, 0) or (values.graph.durations.get(node) if values.graph else None),
    )


@get("/nodes/{node:str}", opt=SIGNED_IN)
async def node_page(request: AnyRequest, node: FromPath[str]) -> Page:
    visit = visit_of(request)
    subject = await visit.view.find_call(node)
    return visit.page("node", subject=subject, detail=await details(visit, subject))


@get("/nodes/{node:str}/task", opt=SIGNED_IN)
async def in_task(request: AnyRequest, node: FromPath[str]) -> Redirect:
    subject = await visit_of(request).view.find_call(node)
    return Redirect(links.task(subject.task.id, node=format_id(subject.node.id)), status_code=303)


def _path(text: str) -> ValuePath:
    positions = text.split(".") if text else []
    if not all(each.isascii() and each.isdigit() and len(each) < 12 for each in positions):
        raise InvalidInputError(f"a part of a value is named by positions, such as 1.0.3, not {text[:40]!r}")
    return tuple(map(int, positions))


@get("/nodes/{node:str}/values/{digest:str}", opt=SIGNED_IN)
async def value_page(request: AnyRequest, node: FromPath[str], digest: FromPath[str]) -> Response[Any]:
    visit, wanted = visit_of(request), Digest(parse_digest(digest))
    subject = await visit.view.find_call(node)
    held = (pair for _, event in reversed(subject.node.changes) for pair in event.blobs.items())
    role = next((role for role, each in held if each == wanted and role not in NON_VALUE_ROLES), None)
    if role is None:
        raise NotFoundError(f"{subject.label} has no such value")
    if visit.text("download"):
        size, parts = await visit.view.blob(digest, format_id(subject.task.id))
        headers = {"content-length": str(size)} | saved_as(f"{digest[:16]}.json")
        return Stream(parts, media_type=MediaType.JSON, headers=headers)
    path, start = _path(visit.text("at")), visit.number("start") or 0
    values, large = await values_up_to(subject.task, [wanted], _LARGEST_DRAWN)

    def draw() -> Markup:
        is_result = bool(visit.text("result"))
        value = jsonable(values.result(wanted) if is_result else values.get(wanted))
        return _renderer(subject.node, wanted, 20, is_result=is_result).value(part_at(value, path), path, start)

    drawn = None if large else await anyio.to_thread.run_sync(draw)
    return visit.page("value", subject=subject, role=role, digest=wanted, drawn=drawn, size=large.get(wanted))


@get("/nodes/{node:str}/proof", opt=SIGNED_IN)
async def proof(request: AnyRequest, node: FromPath[str]) -> Response[str]:
    text = await visit_of(request).view.prove(node)
    return Response(text, media_type=MediaType.TEXT, headers=saved_as("node.tlog-proof"))


@post("/nodes/{node:str}/fork", opt=SIGNED_IN)
async def fork(request: AnyRequest, node: FromPath[str]) -> Redirect:
    view = visit_of(request).view
    label = await view.fork_question(node, str((await request.form()).get("answer", "")).strip() or None)
    return Redirect(links.task((await view.find_node(node))[0].id, node=label), status_code=303)


ROUTES = [node_page, in_task, value_page, proof, fork]
