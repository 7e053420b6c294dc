"""Finding tasks and nodes in the index. Texts in a query must already be masked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, Self

from blobstore.blob import index_key
from blobstore.sql import Row, Session
from blobstore.sql.cells import checked
from ledger.log.events import Kind, Status
from ledger.log.ids import format_id, label_of, parse_id
from ledger.log.index import UNINDEXED
from ledger.log.rows import NodeRow, TaskRow
from ledger.search.fact_tables import COST, DURATION, TIME_IS_KNOWN, TOKENS, WITH_FACTS, ShowFacts, dollars
from ledger.store.sql import Condition, all_of, select_last
from ledger.times import moment

LABELS = ("name", "kind", "status", "agent", "version")
Sort = Literal["duration", "cost"]
SORTS: dict[Sort, str] = {"duration": DURATION, "cost": COST}
_FACTS = tuple[int | None, int, int | None, str | None]
_AT_ONCE = 512
# A task's row has the number of its root, which carries the terms of the task's baggage.
_OF_A_TASK = "SELECT 1 FROM terms x CROSS JOIN tasks r WHERE x.term = ? AND r.id = x.seq LIMIT 1"
_OWN_OR_INHERITED = (
    "SELECT x.seq FROM terms x WHERE x.term = ? UNION ALL "
    "SELECT e.seq FROM terms x CROSS JOIN task_events e WHERE x.term = ? AND e.task = x.seq"
)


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
    """A request that several nodes or tasks report is in the total of one."""
    faults: int
    """Nodes whose status is failed, timeout or conflict."""
    created_at: datetime
    updated_at: datetime
    cursor: int
    cost_usd: float | None = None
    """Of the calls that have a known price. None if none has."""
    title: str | None = None
    unfinished: int = 0
    """Calls that started and have not finished: they are still running, or their process was killed."""

    @classmethod
    def of(cls, row: TaskRow, tokens: int, cost_usd: float | None, title: str | None, unfinished: int) -> "TaskSummary":
        times = moment(row.created), moment(row.updated)
        counts = row.nodes, label_of(row.current_number), tokens, row.faults
        return cls(row.name or "", format_id(row.uuid), row.agent, *counts, *times, row.id, cost_usd, title, unfinished)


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
    started_at: datetime | None
    """None if its source gave no time."""
    duration_ms: float | None
    tokens: int
    """Zero if its request counts in another node."""
    cursor: int
    excerpt: str | None = None
    """In a search for text, the match and what surrounds it."""
    model: str | None = None
    cost_usd: float | None = None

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
            row.duration / 1000 if row.duration else None,
            row.tokens,
            row.seq,
        )

    def with_facts(
        self, is_timed: bool, duration: int | None, tokens: int, cost: int | None, model: str | None
    ) -> Self:
        started, took = self.started_at if is_timed else None, duration / 1000 if duration else None
        return replace(self, started_at=started, duration_ms=took, tokens=tokens, cost_usd=dollars(cost), model=model)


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
    show_facts: ShowFacts | None = None
    """With it, conditions may also name `f`, a node's facts, and the table of scores."""


def among_nodes(query: NodeQuery, nodes: Sequence[NodeSummary]) -> list[NodeQuery]:
    """Return queries that between them find just these nodes."""
    batches = ([parse_id(node.id) for node in nodes[at : at + _AT_ONCE]] for at in range(0, len(nodes), _AT_ONCE))
    return [replace(query, conditions=[Condition(f"n.id IN ({_marks(ids)})", ids)]) for ids in batches]


def _marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


def _plan(session: Session, query: NodeQuery) -> tuple[str, list[Condition], list[str]]:
    """Return the tables, the conditions, and the columns that put the nodes in order."""
    conditions = [Condition("t.id = n.task"), *query.conditions]
    if not query.roots:
        conditions.append(Condition("n.number IS NULL OR n.number != 0"))
    for column in LABELS:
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
    is_timed = query.since is not None or query.until is not None
    if query.show_facts:
        query.show_facts(session)
        conditions += [Condition(TIME_IS_KNOWN)] * is_timed

    # The first list leads the join, so that a page costs its own length and not the number of matches.
    source, order, terms = "nodes n", ["n.seq"], list(query.terms)
    if query.among:
        conditions.append(Condition(f"n.seq IN ({_marks(query.among)})", query.among))
    elif query.task is not None:
        source, order = "task_events lead CROSS JOIN nodes n", ["lead.seq"]
        conditions.append(Condition("lead.task = ? AND n.seq = lead.seq", [query.task]))
    elif terms and session.execute(_OF_A_TASK, terms[:1]):
        conditions.append(Condition(f"n.seq IN ({_OWN_OR_INHERITED})", [terms.pop(0)] * 2))
    elif terms:
        source, order = "terms lead CROSS JOIN nodes n", ["lead.seq"]
        conditions.append(Condition("lead.term = ? AND n.seq = lead.seq", [terms.pop(0)]))
    elif is_timed:
        order = ["n.started", "n.seq"]
    conditions += [Condition("n.task = ?", [query.task])] * bool(query.among and query.task is not None)
    for term in terms:
        conditions.append(
            Condition("EXISTS (SELECT 1 FROM terms x WHERE x.term = ? AND x.seq IN (n.seq, n.task))", [term])
        )
    return f"{source} CROSS JOIN tasks t {WITH_FACTS if query.show_facts else ''}", conditions, order


def select_nodes(
    session: Session,
    query: NodeQuery,
    columns: str,
    *,
    limit: int = 0,
    before: int | None = None,
    sort: Sort | None = None,
) -> list[Row]:
    """Return columns of the last `limit` matches, oldest first. `before` is the `seq` of a later page's first node."""
    source, conditions, order = _plan(session, query)
    if before is not None and len(order) == 1:
        conditions.append(Condition(f"{order[0]} < ?", [before]))
    elif before is not None:
        conditions.append(Condition("(n.started, n.seq) < (SELECT started, seq FROM nodes WHERE seq = ?)", [before]))
    order = [f"COALESCE({SORTS[sort]}, -1)", "n.seq"] if sort else order
    descending = ", ".join(f"{column} DESC" for column in order)
    return select_last(session, f"SELECT {columns} FROM {source}", conditions, descending, limit)


def count_nodes(session: Session, query: NodeQuery) -> int:
    source, conditions, _ = _plan(session, query)
    where = all_of(conditions)
    return int(session.execute(f"SELECT COUNT(*) FROM {source} WHERE {where.sql}", where.parameters)[0][0])


def find_nodes(
    session: Session, query: NodeQuery, *, limit: int = 0, before: int | None = None, sort: Sort | None = None
) -> list[NodeSummary]:
    """Return the last `limit` matches, oldest first. Pass the first one's `cursor` as `before` for the page before."""
    facts = [TIME_IS_KNOWN, DURATION, TOKENS, COST, "f.model"] if query.show_facts else []
    rows = select_nodes(session, query, ", ".join([*facts, "t.name, n.*"]), limit=limit, before=before, sort=sort)
    found = [NodeSummary.of(NodeRow.stored(row[len(facts) + 1 :]), row[len(facts)]) for row in rows]
    if not facts:
        return found
    return [
        node.with_facts(bool(row[0]), *checked(row[1:5], _FACTS, "the index"))
        for node, row in zip(found, rows, strict=True)
    ]
