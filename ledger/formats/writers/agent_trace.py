"""Line blame as an Agent Trace record (https://agent-trace.dev)."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from ledger.formats.drafts import Json
from ledger.formats.fields import iso_time, present, text
from ledger.formats.writers.rows import ExportRow

SPECIFICATION_VERSION = "0.1.0"
_MODEL_ID_CHARACTERS = 250


def trace_record(
    head: ExportRow, origins: Mapping[str, Sequence[ExportRow]], models: Mapping[str, str], version: str
) -> Json:
    """`origins` gives, for each file at `head`, the node that introduced each line. `models` is by node UUID."""
    return {
        "version": SPECIFICATION_VERSION,
        "id": head.id,
        "timestamp": iso_time(head.end or head.start or 0),
        "tool": {"name": "nodeledger", "version": version},
        "files": [{"path": path, "conversations": _conversations(lines, models)} for path, lines in origins.items()],
        "metadata": {"nodeledger": {"task_id": head.task_id, "node_id": head.node_id}},
    }


def _conversations(lines: Sequence[ExportRow], models: Mapping[str, str]) -> list[Json]:
    by_node: dict[str, Json] = {}
    start = 1
    for node, run in groupby(lines, key=lambda row: row.id):
        rows = list(run)
        if node not in by_node:
            contributor = _contributor(rows[0], text(models.get(node)))
            by_node[node] = {"url": f"urn:uuid:{node}", "contributor": contributor, "ranges": []}
        by_node[node]["ranges"].append({"start_line": start, "end_line": start + len(rows) - 1})
        start += len(rows)
    return list(by_node.values())


def _contributor(row: ExportRow, model: str | None) -> Json:
    """An edit made outside any call, or a folder as it was found, could be anyone's."""
    if row.kind == "external" or row.parent is None or (row.name == "snapshot" and not model):
        return {"type": "unknown"}
    return {"type": "ai"} | present(model_id=model and model[:_MODEL_ID_CHARACTERS])
