"""Line blame as an Agent Trace record (https://agent-trace.dev)."""

from collections.abc import Container, Mapping, Sequence
from itertools import groupby

from ledger.formats.drafts import Json
from ledger.formats.fields import iso_time, present, text
from ledger.formats.writers.rows import ExportRow

SPECIFICATION_VERSION = "0.1.0"
_MODEL_ID_CHARACTERS = 250


def trace_record(
    head: ExportRow, origins: Mapping[str, Sequence[tuple[ExportRow, str | None]]], by_git: Container[str], version: str
) -> Json:
    """`origins` gives, for each file at `head`, the node that wrote each line and the model that produced it.

    `by_git` has the ids of the calls during which git brought in other commits' files.
    """
    return {
        "version": SPECIFICATION_VERSION,
        "id": head.id,
        "timestamp": iso_time(head.end or head.start or 0),
        "tool": {"name": "nodeledger", "version": version},
        "files": [{"path": path, "conversations": _conversations(lines, by_git)} for path, lines in origins.items()],
        "metadata": {"nodeledger": {"task_id": head.task_id, "node_id": head.node_id}},
    }


def _conversations(lines: Sequence[tuple[ExportRow, str | None]], by_git: Container[str]) -> list[Json]:
    found: dict[tuple[str, str | None], Json] = {}
    start = 1
    for (node, model), same in groupby(lines, key=lambda line: (line[0].id, line[1])):
        run = list(same)
        new = {"url": f"urn:uuid:{node}", "contributor": _contributor(run[0][0], text(model), by_git), "ranges": []}
        found.setdefault((node, model), new)["ranges"].append({"start_line": start, "end_line": start + len(run) - 1})
        start += len(run)
    return list(found.values())


def _contributor(row: ExportRow, model: str | None, by_git: Container[str]) -> Json:
    """An edit made outside any call, a folder as it was found, or what git brought in, could be anyone's."""
    if row.kind == "external" or row.parent is None or ((row.name == "snapshot" or row.id in by_git) and not model):
        return {"type": "unknown"}
    return {"type": "ai"} | present(model_id=model and model[:_MODEL_ID_CHARACTERS])
