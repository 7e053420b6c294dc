"""Which of two runs is the good one, if the record says."""

from collections import defaultdict
from statistics import fmean

from ledger.lineage.graph import Vertex
from ledger.log.notes import Scored, note_in
from ledger.tasks.metrics import is_number

_SCORE_METRICS = ("performance", "reward")


async def _scores(end: Vertex) -> dict[str, float]:
    """Return the scores of a node and of its task's root. Each is the mean of its authors' latest."""
    task, node = end
    scored = [
        event.blobs.get("value")
        for _, event in task.notes
        if isinstance(note := note_in(event.body), Scored) and note.node in (node.id, task.nodes[0].id)
    ]
    values = await task.handle.values([node.blobs.get("metrics"), *scored])
    metrics, by_author = values.get(node.blobs.get("metrics"), {}), defaultdict[str, dict[str, float]](dict)
    for score in map(values.get, scored):
        by_author[score["name"]][score["by"]] = score["value"]
    measured = {name: metrics[name] for name in _SCORE_METRICS if is_number(metrics.get(name))}
    return measured | {name: fmean(given.values()) for name, given in by_author.items()}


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
