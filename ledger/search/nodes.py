"""Finding tasks and nodes in the index. Texts in a query must already be masked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from blobstore.blob import index_key
from blobstore.sql import Session
from ledger.log.events import Kind, Status
from ledger.log.ids import format_id, label_of
from ledger.log.index import UNINDEXED
from ledger.log.rows import NodeRow, TaskRow
from ledger.store.sql import Condition, select_last
from ledger.store.storage import Storage
from ledger.tasks.questions import count_unfinished
from ledger.times import moment


@dataclass(frozen=True)
class TaskSummary:
    """A task as a listing shows it. Texts are masked."""

    task_id: str
    id: str
    agent: str | None
    nodes: int
    """Without the root."""
    current_node: str
    tokens: int
    faults: int
    """Nodes whose status is failed, timeout or conflict."""
    created_at: datetime
    updated_at: datetime
    cursor: int
    unfinished: int = 0
    """Calls that started and have not finished: they are still running, or their process was killed."""

    @classmethod
    def of(cls, row: TaskRow) -> "TaskSummary":
        times = moment(row.created), moment(row.updated)
        counts = row.nodes, label_of(row.current_number), row.tokens, row.faults
        return cls(row.name or "", format_id(row.uuid), row.agent, *counts, *times, row.id)


async def summarise_tasks(storage: Storage, rows: list[TaskRow]) -> list[TaskSummary]:
    unfinished = await count_unfinished(storage, rows)
    return [replace(TaskSummary.of(row), unfinished=unfinished.get(row.id, 0)) for row in rows]


@dataclass(frozen=True)
class NodeSummary:
    """A node as a search lists it, without its values. Texts are masked."""

    id: str
    task_id: str
    node_id: str | None
    """None for a call that has not finished."""
    parent_id: str | None
    name: str
    kind: Kind
    status: Status
    agent: str | None
    version: str | None
    caller: str | None
    started_at: datetime
    duration_ms: float | None
    tokens: int
    cursor: int
    excerpt: str | None = None
    """In a search for text, the match and what surrounds it."""

    @property
    def reference(self) -> str:
        """What `get_node` and the commands take for this node."""
        return f"{self.task_id}:{self.node_id}" if self.node_id else self.id

    @classmethod
    def of(cls, row: NodeRow, task_name: str) -> "NodeSummary":
        return cls(
            format_id(row.id),
            task_name,
            None if row.number is None else label_of(row.number),
            None if row.parent is None else label_of(row.parent),
            row.name,
            row.kind,  # type: ignore[arg-type]
            row.status,  # type: ignore[arg-type]
            row.agent,
            row.version,
            format_id(row.caller) if row.caller else None,
            moment(row.started),
            None if row.duration is None else row.duration / 1000,
            row.tokens,
            row.seq,
        )


@dataclass(frozen=True, kw_only=True)
class NodeQuery:
    """The filters of a search for nodes, checked and masked."""

    task: int | None = None
    name: str | None = None
    kind: str | None = None
    status: str | None = None
    agent: str | None = None
    version: str | None = None
    fingerprint: bytes | None = None
    since: int | None = None
    until: int | None = None
    terms: Sequence[int] = ()
    conditions: Sequence[Condition] = ()
    roots: bool = False
    among: Sequence[int] = ()
    """A few hundred keys of nodes, to which the search is confined."""


def find_nodes(session: Session, query: NodeQuery, *, limit: int = 0, before: int | None = None) -> list[NodeSummary]:
    """Return the last `limit` matches, oldest first. Pass the first one's `cursor` as `before` for the page before."""
    conditions = [Condition("t.id = n.task"), *query.conditions]
    if not query.roots:
        conditions.append(Condition("n.number IS NULL OR n.number != 0"))
    for column in ("name", "kind", "status", "agent", "version"):
        if (value := getattr(query, column)) is not None:
            # A partial index is used only by a query that repeats its condition.
            common = UNINDEXED.get(column, value)
            rare = "" if value == common else f" AND n.{column} != '{common}'"
            # A call that has not finished is stored as running, and is pending too.
            test = "IN (?, 'running')" if (column, value) == ("status", "pending") else "= ?"
            conditions.append(Condition(f"n.{column} {test}{rare}", [value]))
    conditions += [Condition("n.status = 'pending' OR n.number IS NULL")] * (query.status == "pending")
    if query.fingerprint is not None:
        conditions.append(Condition("n.input_key = ? OR n.output_key = ?", [index_key(query.fingerprint)] * 2))
    conditions += [Condition("n.started >= ?", [query.since])] * (query.since is not None)
    conditions += [Condition("n.started < ?", [query.until])] * (query.until is not None)

    # The first list leads the join, so that a page costs its own length and not the number of matches.
    lists = [] if query.task is None else [("task_events", "task", query.task)]
    lists += [("terms", "term", term) for term in query.terms]
    source, order = "nodes n", ["n.seq"]
    if query.among:
        conditions.append(Condition(f"n.seq IN ({', '.join('?' * len(query.among))})", query.among))
    elif lists:
        table, column, key = lists.pop(0)
        source, order = f"{table} lead CROSS JOIN nodes n", ["lead.seq"]
        conditions.append(Condition(f"lead.{column} = ? AND n.seq = lead.seq", [key]))
    elif query.since is not None or query.until is not None:
        order = ["n.started", "n.seq"]
    for table, column, key in lists:
        conditions.append(Condition(f"EXISTS (SELECT 1 FROM {table} x WHERE x.{column} = ? AND x.seq = n.seq)", [key]))
    if before is not None and len(order) == 1:
        conditions.append(Condition(f"{order[0]} < ?", [before]))
    elif before is not None:
        conditions.append(Condition("(n.started, n.seq) < (SELECT started, seq FROM nodes WHERE seq = ?)", [before]))
    head = f"SELECT t.name, n.* FROM {source} CROSS JOIN tasks t"
    rows = select_last(session, head, conditions, ", ".join(f"{column} DESC" for column in order), limit)
    return [NodeSummary.of(NodeRow.stored(row[1:]), row[0]) for row in rows]
