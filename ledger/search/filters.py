"""The filters of a search, as users give them."""

from collections.abc import Mapping
from typing import Any, TypedDict

from ledger.errors import InvalidInputError
from ledger.inputs import parse_digest
from ledger.log.events import KINDS, STATUSES
from ledger.search.nodes import NodeQuery
from ledger.store.baggage import spelling
from ledger.store.queries import ListTasks, TaskScope
from ledger.store.sql import Condition, within
from ledger.store.storage import Storage
from ledger.tasks.lookup import find_task_row
from ledger.times import When, parse_when

_FEW_TASKS, _FEW_EVENTS = 250, 20_000


class Filters(TypedDict, total=False):
    """The filters of a search. A node must pass each one that is given."""

    task: str | None
    name: str | None
    kind: str | None
    agent: str | None
    status: str | None
    version: str | None
    fingerprint: str | None
    since: When | None
    until: When | None
    baggage: Mapping[str, Any] | None


async def node_query(storage: Storage, filters: Filters, scope: TaskScope, *, by_text: bool) -> NodeQuery:
    """Check the filters, and mask them as their subjects were masked."""
    if unknown := filters.keys() - Filters.__optional_keys__:
        raise TypeError(f"there is no filter {min(unknown)!r}; they are {', '.join(Filters.__annotations__)}")
    kind, status = filters.get("kind"), filters.get("status")
    task, fingerprint = filters.get("task"), filters.get("fingerprint")
    for what, value, allowed in (("kind", kind, KINDS), ("status", status, STATUSES)):
        if value is not None and value not in allowed:
            raise InvalidInputError(f"a {what} is one of {', '.join(allowed)}, not {value!r}")
    labels = {"name": filters.get("name"), "agent": filters.get("agent"), "version": filters.get("version")}
    forms = {column: [label] if label is None else storage.stored_forms(label) for column, label in labels.items()}
    name, agent, version = (each[0] if len(each) == 1 else None for each in forms.values())
    either = [Condition(f"n.{at} IN ({', '.join('?' * len(each))})", each) for at, each in forms.items() if each[1:]]
    since, until = (None if when is None else parse_when(when) for when in (filters.get("since"), filters.get("until")))
    return NodeQuery(
        task=None if task is None else (await find_task_row(storage, task)).id,
        name=name,
        kind=kind,
        status=status,
        agent=agent,
        version=version,
        fingerprint=None if fingerprint is None else parse_digest(fingerprint),
        since=since,
        until=until,
        terms=[storage.baggage_term(path, spelling(value)) for path, value in (filters.get("baggage") or {}).items()],
        conditions=within(scope) + either + ([] if task or by_text else await _events_of_small(storage, scope)),
        roots=fingerprint is not None,
    )


async def _events_of_small(storage: Storage, scope: TaskScope) -> list[Condition]:
    """A small scope lists its events, or the search would read every node to find them."""
    if scope.is_everything:
        return []
    rows = await storage.query(ListTasks(scope=scope, limit=_FEW_TASKS + 1))
    if len(rows) > _FEW_TASKS or sum(row.events for row in rows) > _FEW_EVENTS:
        return []
    tasks = [row.id for row in rows] or [-1]
    listed = f"SELECT e.seq FROM task_events e WHERE e.task IN ({', '.join('?' * len(tasks))})"
    return [Condition(f"n.seq IN ({listed})", tasks)]
