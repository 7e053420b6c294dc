"""Storing drafts: what is new is added, what has grown is updated, and the rest is passed over."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio.to_thread
from msgspec import UNSET

from blobstore.blob import index_key
from blobstore.sql import Session
from ledger.formats.drafts import Captured, Json, NodeDraft, TaskDraft, capture
from ledger.formats.fields import key_of
from ledger.formats.targets import Target, short, still_absent
from ledger.log.events import NodeAdded
from ledger.log.ids import NodeId
from ledger.log.index import NodeRow
from ledger.store.storage import Storage
from ledger.tasks.change import Change, NodeSpec, commit


@dataclass
class Stored:
    tasks: list[str] = field(default_factory=list)
    """The id of each task that the input belongs to, masked, whether or not anything was added to it."""
    new_tasks: int = 0
    added: int = 0
    tool_calls: int = 0
    """How many of the added nodes are tool calls."""
    updated: int = 0
    """Nodes of an earlier import that have since got their result."""
    refused: int = 0
    """Nodes of tasks that `admit` turned away."""


Admit = Callable[[str, str | None], bool]
"""Says whether a task may be written to, given its id and agent as they are, or would be, stored."""


class _Plan(NamedTuple):
    target: Target
    nodes: dict[NodeId, NodeDraft]
    known: dict[NodeId, NodeRow]


class _Work:
    """The events of one commit."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.head_followers: list[NodeAdded] = []
        self.added: list[NodeDraft] = []
        self.updated = 0


class DraftStore:
    """Stores the batches of one file, in order. `origin` is kept on each new task."""

    def __init__(self, storage: Storage, origin: Json, stored: Stored, admit: Admit | None = None) -> None:
        self._storage, self._origin, self._stored, self._admit = storage, origin, stored, admit
        self._listed: set[str] = set()
        self._first_event = 0
        """Nodes from this index of the log on were added since the store began."""

    async def store(self, nodes: list[NodeDraft]) -> None:
        runs: dict[TaskDraft, list[NodeDraft]] = defaultdict(list)
        for node in nodes:
            runs[node.task].append(node)
        contested = False
        while runs:
            plans = await self._storage.log.read(lambda session: self._plan(session, runs))
            for plan in [plan for plan in plans if self._admit and not self._admit(*plan.target.stored_labels())]:
                plans.remove(plan)
                self._stored.refused += len(runs.pop(plan.target.draft))
            work = await anyio.to_thread.run_sync(self._encode, plans)
            if not await self._commit(plans, work, once=contested or bool(work.head_followers)):
                contested = True
                continue
            self._count(plans, work)
            for plan in plans:
                del runs[plan.target.draft]

    def _plan(self, session: Session, runs: dict[TaskDraft, list[NodeDraft]]) -> list[_Plan]:
        """Of runs that lead to the same task, only the first is planned: the others must be compared with it."""
        self._first_event = self._first_event or self._storage.log.state.size
        plans: dict[str, _Plan] = {}
        names: set[str] = set()
        for draft, nodes in runs.items():
            plan = self._look_up(session, draft, draft.identity, nodes)
            while draft.anonymous and (difference := self._first_difference(plan)):
                plan = self._look_up(session, draft, f"{plan.target.identity}/{difference:x}", nodes)
            if plans.setdefault(plan.target.identity, plan) is plan and plan.target.row is None:
                plan.target.choose_name(session, names)
        return list(plans.values())

    def _look_up(self, session: Session, draft: TaskDraft, identity: str, nodes: list[NodeDraft]) -> _Plan:
        target = Target(self._storage, session, draft, identity)
        by_id = {target.id_of(node.key): node for node in nodes}
        return _Plan(target, by_id, self._storage.log.state.index.nodes_among(session, by_id) if target.row else {})

    def _first_difference(self, plan: _Plan) -> int | None:
        """Where a run departs from the task that opens as it does. None if one is the start of the other."""
        shared = [(node, plan.known[each]) for each, node in plan.nodes.items() if each in plan.known]
        # A key covers all that came before its node, so only the last turn's results can differ unseen.
        for node, row in reversed(shared):
            if "pending" not in (node.status, row.status) and (result := self._result_key(node)) != row.output_key:
                return key_of([str(node.key), result])
            if node.kind in ("model", "message") and not node.aside:
                break
        if len(shared) == plan.target.nodes:
            return None
        return next((node.key for each, node in plan.nodes.items() if each not in plan.known), None)

    def _result_key(self, node: NodeDraft) -> int | None:
        result = capture(node, self._storage.masker).result
        return index_key(result.fingerprint) if result else None

    def _has_grown(self, node: NodeDraft, row: NodeRow, target: Target) -> bool:
        """Only ever forwards, so that importing an older copy of a file takes nothing away."""
        if row.status == "pending" or (node.revised and row.seq >= self._first_event):
            return node.status != "pending"
        if node.kind != "model" or node.span_id:
            return False
        ended = row.started + (row.duration or 0)
        if (node.end or 0) > ended or node.metrics.get("total_tokens", 0) > row.tokens:
            return True
        # The last reply on record may have gained a part within the same instant.
        return row.number == target.nodes and node.end in (None, ended) and self._result_key(node) != row.output_key

    def _encode(self, plans: list[_Plan]) -> _Work:
        work = _Work()
        for plan in plans:
            target, before = plan.target, len(work.added)
            started = min((node.start for node in plan.nodes.values() if node.start), default=None)
            change = target.begin(self._origin, started)
            self._encode_nodes(plan, change, work)
            if target.row and target.draft.anonymous and len(work.added) > before:
                change.update(target.root, context=target.context(self._origin))  # Its summary has grown with it.
            for blob in change.blobs:
                blob.group = target.task.id
            if change.events:
                work.changes.append(change)
        return work

    def _encode_nodes(self, plan: _Plan, change: Change, work: _Work) -> None:
        target, head = plan.target, plan.target.task.head
        ids = {node.key: identifier for identifier, node in plan.nodes.items()}
        clock = min((node.start for node in plan.nodes.values() if node.start), default=None)
        for identifier, node in plan.nodes.items():
            clock = node.start or clock
            row = plan.known.get(identifier)
            if row and not self._has_grown(node, row, target):
                continue
            values = capture(node, self._storage.masker)
            change.originals.update(values.originals)
            if row:
                _update(change, identifier, node, values)
                work.updated += row.seq < self._first_event
                continue
            spec = _spec(node, identifier, values)
            if spec.ended is None:  # The time of the import would stretch the run to today.
                spec.started = spec.ended = clock
            spec.parent = target.root if node.parent is None else ids.get(node.parent) or target.id_of(node.parent)
            if node.caller is not None:
                spec.caller = ids.get(node.caller) or target.id_of(node.caller)
            # A sub-agent's file may be all that there is of its task.
            spec.moves_head = not node.aside or (node.caller is None and spec.parent == head)
            head = identifier if spec.moves_head else head
            body = change.add_node(spec)
            work.added.append(node)
            if node.follows_head:
                work.head_followers.append(body)

    async def _commit(self, plans: list[_Plan], work: _Work, *, once: bool) -> bool:
        """False means that another writer got in first, and that nothing was written.

        `once` has the log check each node for a repeat. Without it, one check that no task has changed does.
        """
        outdated = False

        def decide(session: Session) -> bool:
            nonlocal outdated
            targets = [plan.target for plan in plans]
            outdated = not still_absent(session, targets) or not (once or all(t.is_unchanged(session) for t in targets))
            for body in work.head_followers:
                body.parent = None  # The task's current node, as it is under the lock.
            return not outdated

        if work.changes:
            await commit(*work.changes, once=once, decide=decide)
        return not outdated

    def _count(self, plans: list[_Plan], work: _Work) -> None:
        stored = self._stored
        for target, _, _ in plans:
            target.draft.identity, target.draft.anonymous = target.identity, False
            stored.new_tasks += target.row is None
            if target.task.name not in self._listed:
                self._listed.add(target.task.name)
                stored.tasks.append(target.task.name)
        stored.added += len(work.added)
        stored.tool_calls += sum(node.kind == "tool" for node in work.added)
        stored.updated += work.updated


def _end(node: NodeDraft) -> int | None:
    return max(node.end or 0, node.start or 0) or None


def _update(change: Change, identifier: NodeId, node: NodeDraft, values: Captured) -> None:
    parts: Json = {"error": node.error, "metrics": node.metrics or None, "context": values.context}
    change.update(identifier, status=node.status, result=values.result or UNSET, ended=_end(node), **parts)


def _spec(node: NodeDraft, identifier: NodeId, values: Captured) -> NodeSpec:
    return NodeSpec(
        name=short(node.name) or node.kind,
        action=values.action,
        result=values.result or UNSET,
        kind=node.kind,
        status=node.status,
        id=identifier,
        error=node.error,
        metrics=node.metrics or None,
        context=values.context,
        baggage=node.baggage or None,
        agent=short(node.agent),
        started=node.start,
        ended=_end(node),
        trace_id=bytes.fromhex(node.trace_id) if node.trace_id else None,
        span_id=bytes.fromhex(node.span_id) if node.span_id else None,
    )
