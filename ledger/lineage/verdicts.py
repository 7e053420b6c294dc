"""Which of two runs is the good one, if the record says."""

from ledger.lineage.graph import Vertex


async def label_runs(baseline: Vertex, compared: Vertex) -> tuple[str, str]:
    """Return what to call each run."""
    failed = [end.went_wrong or (end.is_last and bool(end.task.open_calls)) for end in (baseline, compared)]
    if failed[0] == failed[1]:
        return "other", "this"
    return ("bad", "good") if failed[0] else ("good", "bad")
