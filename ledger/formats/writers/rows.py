"""What every writer is given."""

import json
from typing import Any

from msgspec import Struct

from ledger.formats.drafts import Json


class ExportRow(Struct, kw_only=True):
    """A node with its values loaded: masked, and made only of JSON's types. References are UUIDs."""

    id: str
    task_id: str
    node_id: str
    name: str
    kind: str
    status: str
    parent: str | None = None
    merged: str | None = None
    caller: str | None = None
    uses: list[str] = []
    agent: str | None = None
    start: int | None = None
    end: int | None = None
    time_unknown: bool = False
    """`start` only keeps the order."""
    arguments: Any = None
    result: Any = None
    error: str | None = None
    metrics: Json = {}
    context: Json = {}
    baggage: Json = {}
    trace_id: str | None = None
    span_id: str | None = None
    imported: bool = False
    is_result_changed: bool = False


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def whole_metric(metrics: Json, name: str) -> int | None:
    value = metrics.get(name)
    return value if type(value) is int else None
