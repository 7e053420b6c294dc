"""`add_node`, the hot path. Its values are captured once, and then committed by a wait or by an await."""

import functools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec
from uuid import UUID

from msgspec import UNSET, Struct

from ledger.bridge import Twin, run_blocking
from ledger.errors import InvalidInputError
from ledger.log.events import Kind, Status
from ledger.log.ids import NodeId, parse_id
from ledger.tasks.base import TraceBase
from ledger.tasks.change import Change, commit, commit_blocking
from ledger.tasks.models import MetricsLike, flat_metrics
from ledger.tasks.spec import NodeSpec
from ledger.tasks.tree import NodeRef
from ledger.tasks.views import name_of

P = ParamSpec("P")


def _node_id(text: str | UUID) -> NodeId:
    if (identifier := parse_id(text)) is None:
        raise InvalidInputError(f"{text!r} is not a UUID")
    return NodeId(identifier)


class _Addition(Struct, gc=False):
    """A node whose values have been captured, on its way into the log."""

    change: Change
    node: NodeId
    files: dict[str, str | bytes | None] | None
    parent: NodeRef | None
    once: bool

    async def commit(self) -> str:
        change = self.change
        if self.files:
            from ledger.files.contents import commit_with_files  # Most programs never load it.

            return (await commit_with_files(change, self.files, self.parent, once=self.once)).label(self.node)
        if self.parent is not None:
            parent, change = await change.task.node(self.parent), Change(change.task, change)
            change.add_node(NodeSpec.of(self.change.events[0], parent=parent.id))
        return (await commit(change, once=self.once)).label(self.node)

    def commit_blocking(self) -> str:
        if self.files or self.parent is not None:
            return run_blocking(self.commit())
        return commit_blocking(self.change, once=self.once).label(self.node)


def _add_node(
    self: TraceBase,
    /,
    action: Mapping[str, Any],
    result: Any = None,
    metrics: MetricsLike = None,
    state_snapshot: Any = None,
    files: Mapping[str, str | bytes | None] | None = None,
    parent: NodeRef | None = None,
    *,
    kind: Kind = "step",
    status: Status | None = None,
    error: Any = None,
    agent: str | None = None,
    version: str | None = None,
    context: Mapping[str, Any] | None = None,
    baggage: Mapping[str, Any] | None = None,
    uses: Sequence[str | UUID] = (),
    id: str | UUID | None = None,
) -> _Addition:
    """Add a node under `parent`, by default the current node, and move there. Return its label.

    It is durable on return. A cancelled call may still have committed: to retry safely, give an `id`
    of your own, and a second call with that id adds nothing and returns the same label.
    """
    if type(action) is not dict and not isinstance(action, Mapping):
        raise InvalidInputError(f'an action is a mapping such as {{"type": "search"}}, not {type(action).__name__}')
    task, name = self.task, name_of(action)
    task.has_written = True  # From here on it stays where it is, whatever other writers add.
    spec = NodeSpec(
        name=name,
        action=action,
        result=UNSET if result is None else result,
        kind=kind,
        status=status or ("failed" if error else "waiting" if result is None and name == "ask_user" else "completed"),
        id=None if id is None else _node_id(id),
        error=error,
        metrics=flat_metrics(metrics),
        context=context,
        baggage={**task.baggage, **(baggage or {})} if task.baggage else baggage,
        state=state_snapshot,
        agent=agent,
        version=version,
        uses=[_node_id(used) for used in uses] if uses else (),
    )
    change = Change(task)
    return _Addition(change, change.add_node(spec), dict(files) if files else None, parent, id is not None)


def _awaited(
    capture: Callable[Concatenate[Any, P], _Addition],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, str]]:
    @functools.wraps(capture, assigned=("__doc__",))
    async def add_node(self: Any, /, *arguments: P.args, **options: P.kwargs) -> str:
        return await capture(self, *arguments, **options).commit()

    return add_node


def _waited_for(capture: Callable[Concatenate[Any, P], _Addition]) -> Callable[Concatenate[Twin, P], str]:
    @functools.wraps(capture, assigned=("__doc__",))
    def add_node(self: Twin, /, *arguments: P.args, **options: P.kwargs) -> str:
        return capture(self.asynchronous, *arguments, **options).commit_blocking()

    return add_node


add_node = _awaited(_add_node)
add_node_blocking = _waited_for(_add_node)
