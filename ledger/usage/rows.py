"""Nodes of many tasks as flat rows: every cell is a text, a number, true, false or null, and no row lacks a column."""

import csv
import io
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from blobstore.sql import Row, Session
from ledger.log.log import Log
from ledger.log.rows import TaskRow
from ledger.search.nodes import NodeQuery, NodeSummary, find_nodes, select_nodes
from ledger.tasks.task import Task
from ledger.tasks.views import arguments_of
from ledger.usage.facts import shares_in
from ledger.usage.index import Current
from ledger.usage.stats import BAGGAGE_COLUMNS, COUNTS, Cell, baggage_in, pages, scores_of
from ledger.values.display import json_text

_PAGE = 512
_TOKENS = [name for name in COUNTS if name.endswith("_tokens") and name != "unpriced_tokens"]
_DESCRIBING = ("id", "task_id", "node_id", "parent_id", "caller", "name", "kind", "status", "agent", "version")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class FlatRows:
    """The nodes that some queries find, task by task, in the order of recording. Call `prepare`, then iterate."""

    def __init__(self, log: Log, current: Current, open_task: Callable[[TaskRow], Task], *, values: bool) -> None:
        self._log, self._show, self._open_task = log, current.show, open_task
        self._roles = ("context", "error", "input", "output") if values else ("context", "error")
        self._nodes: dict[int, list[int]] = {}
        self._baggage: dict[Any, dict[str, str]] = {}
        self.columns: list[str] = []

    async def prepare(self, queries: Sequence[NodeQuery]) -> None:
        """Find the nodes. The keys of their baggage and the names of their scores make columns."""
        digests, names = set(), set[str]()
        for query in queries:
            async for rows in pages(self._log, query, f"n.seq, n.task, {BAGGAGE_COLUMNS}"):
                for seq, task, *baggage in rows:
                    self._nodes.setdefault(task, []).append(seq)
                    digests.update(baggage)
                names.update(*(await self._log.query(partial(self._scores, [row[0] for row in rows]))).values())
        self._baggage = await baggage_in(self._log, digests)
        self.columns = [
            *(*_DESCRIBING, "started_at", "duration_ms", "model", "prompt_hash", "prompt"),
            *("repeated", *_TOKENS, "cost_usd", *self._roles[1:]),
            *sorted({f"baggage.{key}" for entries in self._baggage.values() for key in entries}),
            *sorted(f"scores.{name}" for name in names),
        ]

    async def __aiter__(self) -> AsyncIterator[dict[str, Any]]:
        log = self._log
        for number, nodes in sorted(self._nodes.items()):
            if (row := await log.read(partial(self._task_row, number))) is None:
                continue  # It has just been erased.
            task = self._open_task(row)
            tree, nodes = await task.tree(), sorted(nodes)
            for start in range(0, len(nodes), _PAGE):
                found = await log.query(partial(self._read, nodes[start : start + _PAGE]))
                blobs = {
                    node: tree.by_id[node].blobs if node in tree.by_id else tree.pending[node].event.blobs
                    for _, (_, node, *_), _ in found
                }
                values = await task.values(each.get(role) for each in blobs.values() for role in self._roles)
                for summary, facts, scores in found:
                    parts = {role: values.get(blobs[facts[1]].get(role)) for role in self._roles}
                    if "output" in parts and values.graph:
                        parts["output"] = values.result(blobs[facts[1]].get("output"))
                    cells = self._cells(summary, facts, parts) | {f"scores.{name}": scores[name] for name in scores}
                    yield {column: cells.get(column) for column in self.columns}

    def _task_row(self, number: int, session: Session) -> TaskRow | None:
        return self._log.state.index.task_numbered(session, number)

    def _scores(self, nodes: Sequence[int], session: Session) -> dict[int, dict[str, float]]:
        self._show(session)
        return scores_of(session, nodes)

    def _read(self, among: Sequence[int], session: Session) -> list[tuple[NodeSummary, Row, dict[str, float]]]:
        scores, query = self._scores(among, session), NodeQuery(among=among, roots=True, show_facts=lambda _: None)
        facts = select_nodes(session, query, f"n.seq, n.id, f.repeats, f.spending, f.prompt, {BAGGAGE_COLUMNS}")
        return [(node, row, scores[row[0]]) for node, row in zip(find_nodes(session, query), facts, strict=True)]

    def _cells(self, node: NodeSummary, facts: Row, parts: Mapping[str, Any]) -> dict[str, Any]:
        repeats, spending, prompt, own, inherited = facts[2:]
        spent, context = Cell(), parts["context"]
        for share in shares_in(spending) if repeats == 0 else ():
            spent.spend(share)
        return {
            **vars(node),
            **{name: getattr(spent, name) for name in _TOKENS},
            **{f"baggage.{key}": value for key, value in (self._baggage[inherited] | self._baggage[own]).items()},
            "started_at": node.started_at and node.started_at.isoformat(timespec="microseconds"),
            "prompt_hash": prompt and prompt.hex(),
            "prompt": _as_text(context.get("prompt")) if isinstance(context, Mapping) else None,
            "repeated": bool(repeats),
            "error": _as_text(_message(parts["error"])),
            "input": _as_text(arguments_of(parts.get("input"))),
            "output": _as_text(parts.get("output")),
        }


def _message(error: Any) -> Any:
    has_message = isinstance(error, Mapping) and "type" in error and "message" in error
    return f"{error['type']}: {error['message']}" if has_message else error


def _as_text(value: Any) -> str | None:
    """Half of a surrogate pair is spelled out, since DuckDB refuses a file that holds one."""
    if value is None:
        return None
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else json_text(value)


def _csv_line(cells: Iterable[Any]) -> str:
    """A text that a spreadsheet would run as a formula gets an apostrophe."""
    safe = (f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in cells)
    csv.writer(line := io.StringIO()).writerow(safe)
    return line.getvalue().replace("\0", "\\x00")


async def lines_of(rows: FlatRows, format: str) -> AsyncIterator[str]:
    """Yield `csv`, or else JSON Lines."""
    if format == "csv":
        yield _csv_line(rows.columns)
    async for row in rows:
        yield _csv_line(row.values()) if format == "csv" else json_text(row) + "\n"
