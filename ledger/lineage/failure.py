"""Where a failure surfaced, what fed it, and its cause if the record shows one."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ledger.errors import InvalidInputError, TraceSystemError
from ledger.lineage.flow import Flow, Link
from ledger.lineage.graph import Graph, Vertex
from ledger.lineage.results import Explanation, Source, Step
from ledger.lineage.trails import MAX_LISTED, Trail, Walk, path_and_edges
from ledger.log.events import FAULTY
from ledger.log.ids import format_id
from ledger.tasks.unsettled import last_unfinished
from ledger.values.display import one_line

_CHANCE = 8
"""A message of up to this many characters may be inside another by chance."""


def type_and_message(error: Any) -> str:
    """The traceback is left out, since it differs in each caller."""
    if isinstance(error, Mapping) and ("message" in error or "type" in error):
        return ": ".join(str(error[key]) for key in ("type", "message") if error.get(key))
    return "" if error is None else error if isinstance(error, str) else one_line(error, 200)


def describe_error(step: Step) -> str:
    return one_line(type_and_message(step.error), 200)


def _passed_on(inner: Step, outer: Step) -> bool:
    """Whether a caller's error is its callee's, or was raised from it or with its words."""
    said, raised = type_and_message(inner.error), type_and_message(outer.error)
    traceback = str(outer.error.get("traceback")) if isinstance(outer.error, Mapping) else ""
    message = str(inner.error.get("message", "")) if isinstance(inner.error, Mapping) else said
    return bool(said) and (
        said == raised or f"\n{said}\n" in traceback or (len(message) > _CHANCE and message in raised)
    )


async def _failed_inside(graph: Graph, vertex: Vertex) -> Link | None:
    """Return the callee that a node's failure came out of. One whose failure was handled is not that."""
    callees = sorted(await graph.callees(vertex), key=lambda each: (each.node.ended, each.node.added.seq), reverse=True)
    failed = [each for each in callees if each.went_wrong]
    if not failed or not vertex.went_wrong:
        return None
    if vertex.unfinished:
        return next((Link(each, "returned") for each in failed if each.unfinished), None)
    steps = await graph.steps([vertex, *failed])
    same_error = [each for each in failed if _passed_on(steps[each], steps[vertex])]
    if same_error:  # The calls that were cancelled along with it come last.
        return Link(min(same_error, key=lambda each: each.node.status == "cancelled"), "returned")
    # Without a traceback, an error that was passed on in other words cannot be told from one that was handled.
    has_traceback = isinstance(error := steps[vertex].error, Mapping) and "traceback" in error
    return Link(callees[0], "guess") if callees[0].went_wrong and not has_traceback else None


async def _failed_before(flow: Flow, vertex: Vertex) -> tuple[Trail, bool]:
    """Return the way to a failed node that this one says it rests on, and whether the search was cut short."""
    walk = Walk(flow, vertex, flow.declared)
    async for other in walk:
        if other.went_wrong:
            return walk.trail_to(other), False
    before = [Link(each, "guess") for each, _ in flow.parents(vertex) if each.went_wrong and vertex.went_wrong]
    return before[:1], walk.truncated


async def _feeders(flow: Flow, vertex: Vertex) -> list[Link]:
    """Return what fed a call or, if nothing is known to, what fed the nearest call around it."""
    for each in (vertex, *await flow.graph.callers(vertex)):
        if sources := await flow.sources(each):
            return sources
    return []


def _outcome(step: Step) -> str:
    if step.node_id is None:
        return f"{step.name} started and never finished."
    error = describe_error(step)
    return f"{step.name} ended as {step.status}" + (f" with {error.removesuffix('.')}." if error else ".")


async def _where_it_stopped(graph: Graph, reference: str) -> str:
    """A task alone stands for the call that its run never finished, if any. Other references are kept."""
    with suppress(TraceSystemError, InvalidInputError):
        task = await graph.load(await graph.task_row(str(reference)))
        if call := last_unfinished(await task.handle.tree()):
            return format_id(call)
    return reference


async def explain_failure(graph: Graph, reference: str) -> Explanation:
    flow, start = Flow(graph), await graph.find(await _where_it_stopped(graph, reference))
    trail: Trail = []
    passed, origin, surfaced, truncated = {start}, start, start, False
    while True:
        if inner := await _failed_inside(graph, origin):
            further, surfaced = [inner], inner.vertex if surfaced == origin else surfaced
        else:
            further, truncated = await _failed_before(flow, origin)
        if not further or further[-1].vertex in passed:
            break
        trail += further
        passed.update(link.vertex for link in further)
        origin = further[-1].vertex

    fed_by = await _feeders(flow, origin) if origin.went_wrong else []
    listed = fed_by[:MAX_LISTED]
    near = {each for link in listed for each in (link.vertex, *await graph.callees(link.vertex))}
    earlier = [each for node in start.node.path() if (each := Vertex(start.task, node)).node.status in FAULTY]
    failures = [each for each in earlier if each not in passed]
    suspects = [each for each in failures if each in near][-MAX_LISTED:]
    others = [each for each in failures if each not in near][-MAX_LISTED:]
    path, edges = path_and_edges(start, trail)
    steps = await graph.steps([*path, *suspects, *others, *(link.vertex for link in listed)])
    common: dict[str, Any] = {
        "other_failures": [steps[vertex] for vertex in others],
        "omitted": len(failures) - len(suspects) - len(others) + len(fed_by) - len(listed),
        "truncated": truncated,
    }
    if not origin.went_wrong:
        summary = f"{steps[start].reference} did not fail, and rests on no failure. Compare it with another run."
        return Explanation(steps[start], summary, **common)

    is_guess = any(link.relation == "guess" for link in trail)
    sentences = []
    if surfaced.went_wrong:
        sentences.append(f"It surfaced at {steps[surfaced].reference}: {_outcome(steps[surfaced])}")
    if origin != surfaced:
        began = "It may have begun" if is_guess else "It began"
        sentences.append(f"{began} at {steps[origin].reference}: {_outcome(steps[origin])}")
    if fed_by:
        sentences.append("The record does not show whether that call is at fault, or what it was given.")
    return Explanation(
        steps[start],
        "\n".join(sentences),
        steps[origin],
        [steps[vertex] for vertex in path],
        edges,
        certain=not (is_guess or fed_by or truncated or origin.unfinished),
        surfaced=steps[surfaced] if surfaced.went_wrong else None,
        fed_by=[Source(steps[vertex], relation) for vertex, relation in listed],
        suspects=[steps[vertex] for vertex in suspects],
        **common,
    )
