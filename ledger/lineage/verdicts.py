"""Which of two runs is the good one, if the record says."""

from collections.abc import Mapping

from ledger.lineage.graph import Vertex
from ledger.tasks.metrics import is_number

_SCORE_METRICS = ("performance", "reward")


async def _scores(end: Vertex) -> dict[str, float]:
    metrics = await end.task.handle.value(end.node.blobs.get("metrics"))
    return {
        name: metrics[name] for name in _SCORE_METRICS if isinstance(metrics, Mapping) and is_number(metrics.get(name))
    }


async def label_runs(baseline: Vertex, compared: Vertex) -> tuple[str, str]:
    """Return what to call each run. Its status and its scores must not disagree, and a higher score is better."""
    marks: list[dict[str | None, float]] = []
    for end in (baseline, compared):
        has_failed = end.went_wrong or (end.is_last and bool(end.task.open_calls))
        marks.append(dict([(None, float(not has_failed)), *(await _scores(end)).items()]))
    leads = {
        marks[0][name] > marks[1][name] for name in marks[0] if marks[0][name] != marks[1].get(name, marks[0][name])
    }
    if len(leads) != 1:
        return "other", "this"
    return ("good", "bad") if leads.pop() else ("bad", "good")
