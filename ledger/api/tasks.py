"""Opening tasks, and finding tasks and nodes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from blobstore.blob import DIGEST_SIZE
from ledger.api.base import BlockingLedgerBase, LedgerBase
from ledger.api.trace import Trace
from ledger.bridge import blocking
from ledger.errors import InvalidInputError
from ledger.log.events import KINDS, STATUSES
from ledger.search.nodes import Condition, NodeQuery, NodeSummary, TaskSummary, find_nodes, find_tasks, name_starts_with
from ledger.store.baggage import spelling
from ledger.tasks.lookup import find_node, find_task, find_task_row, open_task
from ledger.tasks.models import TraceNode
from ledger.tasks.views import trace_nodes
from ledger.times import When, parse_when

if TYPE_CHECKING:
    from ledger.search.locate import Location


def parse_digest(text: str) -> bytes:
    if not re.fullmatch(rf"[0-9a-fA-F]{{{2 * DIGEST_SIZE}}}", text):
        raise InvalidInputError(f"a digest or fingerprint is {2 * DIGEST_SIZE} hex digits, not {text[:80]!r}")
    return bytes.fromhex(text)


def parse_pairs(items: Iterable[str], option: str) -> dict[str, str]:
    """Read the values of a repeated `KEY=VALUE` option. A key that came twice would lose one, so it is refused."""
    found = {}
    for item in items:
        key, separator, value = item.partition("=")
        if not key or not separator:
            raise InvalidInputError(f"{option} takes KEY=VALUE, not {item[:80]!r}")
        if key in found:
            raise InvalidInputError(f"{option} names {key[:80]!r} twice, and each name takes one value")
        found[key] = value
    return found


def check_limit(limit: int) -> int:
    if not 0 <= limit < 2**62:
        raise InvalidInputError(f"a limit is a count, or 0 for all, not {limit}")
    return limit


class TaskMethods(LedgerBase):
    async def trace(
        self,
        task_id: str,
        task_input: Any = None,
        *,
        agent: str | None = None,
        domain: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        baggage: Mapping[str, Any] | None = None,
        exist_ok: bool = True,
        force: bool = False,
    ) -> Trace:
        """Create a task, or resume it at its current node. `force` starts a new tree, and the log keeps the old."""
        context = {name: value for name, value in (("domain", domain), ("metadata", metadata)) if value}
        task = await open_task(
            self.storage,
            task_id,
            exist_ok=exist_ok,
            force=force,
            reveal=self.reveal,
            task_input=None if isinstance(task_input, str) and not task_input else task_input,
            agent=agent,
            context=context,
            baggage=baggage,
        )
        return Trace(task, task_id if self.reveal else None)

    async def find_trace(self, reference: str) -> Trace:
        """Open a task that exists, by its id, its UUID, or a prefix that only one id has."""
        task = await find_task(self.storage, reference, reveal=self.reveal)
        return Trace(task, (await task.values((), labels=[task.name])).text(task.name))

    async def get_node(self, reference: str) -> TraceNode:
        """Return a node of any task, by its UUID or as `TASK:ID`."""
        task, node = await find_node(self.storage, reference, reveal=self.reveal)
        return (await trace_nodes(task, await task.tree(), [node]))[0]

    async def tasks(self, prefix: str = "", *, limit: int = 0, before: int | None = None) -> list[TaskSummary]:
        """List the last `limit` tasks, oldest first, with their names masked. `before` takes a `cursor`."""
        conditions = [name_starts_with(self.storage.as_stored(prefix))] if prefix else []
        check_limit(limit)
        rows = await self.log.query(lambda session: find_tasks(session, conditions, limit=limit, before=before))
        return [TaskSummary.of(row) for row in rows]

    async def node_query(
        self,
        *,
        task: str | None = None,
        name: str | None = None,
        kind: str | None = None,
        agent: str | None = None,
        status: str | None = None,
        version: str | None = None,
        fingerprint: str | None = None,
        since: When | None = None,
        until: When | None = None,
        baggage: Mapping[str, str] | None = None,
        scope: Sequence[Condition] = (),
    ) -> NodeQuery:
        """Check the filters of a search, and mask them as their subjects were masked. `scope` is SQL over `t`."""
        for what, value, allowed in (("kind", kind, KINDS), ("status", status, STATUSES)):
            if value is not None and value not in allowed:
                raise InvalidInputError(f"a {what} is one of {', '.join(allowed)}, not {value!r}")
        stored = self.storage.as_stored
        return NodeQuery(
            task=None if task is None else (await find_task_row(self.storage, task)).id,
            name=name and stored(name),
            kind=kind,
            status=status,
            agent=agent and stored(agent),
            version=version and stored(version),
            fingerprint=None if fingerprint is None else parse_digest(fingerprint),
            since=None if since is None else parse_when(since),
            until=None if until is None else parse_when(until),
            terms=[self.storage.baggage_term(path, spelling(value)) for path, value in (baggage or {}).items()],
            conditions=scope,
            roots=fingerprint is not None,
        )

    async def search(
        self,
        /,
        text: str | None = None,
        *,
        limit: int = 50,
        before: int | None = None,
        scan: bool = False,
        **filters: Any,
    ) -> list[NodeSummary]:
        """Return the last `limit` nodes that have `text` and pass the filters of `node_query`, oldest first.

        A limit of 0 means all, and `before` takes the first node's `cursor`. Each word or "quoted phrase" of `text`
        must start a word of the input or output, in any case. `scan` uses no index, and also looks inside words.
        """
        query = await self.node_query(**filters)
        check_limit(limit)
        if before is not None and not 0 <= before < 2**62:
            raise InvalidInputError(f"{before} is not a cursor")
        if text is None or text == "":
            return await self.log.query(lambda session: find_nodes(session, query, limit=limit, before=before))
        from ledger.search.text import search_text

        return await search_text(self.storage, text, query, limit=limit, before=before, scan=scan)

    async def locate(self, value: Any, /, *, loose: bool = False, limit: int = 50, **filters: Any) -> "list[Location]":
        """Return the last `limit` places where a node produced or consumed a value, or wrote it to a file.

        A `Path` stands for its file's content. The order and spacing of JSON never matter; with `loose`, nor do
        case and white space.
        """
        from ledger.search.locate import locate

        query = await self.node_query(**filters)
        return await locate(self.storage, value, query, loose=loose, limit=check_limit(limit))


class BlockingTaskMethods(BlockingLedgerBase):
    get_node = blocking(TaskMethods.get_node)
    tasks = blocking(TaskMethods.tasks)
    search = blocking(TaskMethods.search)
    locate = blocking(TaskMethods.locate)
