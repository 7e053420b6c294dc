"""A path of a task as an ATIF trajectory, with its sub-agents embedded."""

from collections import defaultdict
from typing import Any

from ledger.formats.drafts import Json
from ledger.formats.fields import as_arguments, as_text, iso_time, mapping, present, rest, text
from ledger.formats.writers.rows import ExportRow, whole_metric

SCHEMA_VERSION = "ATIF-v1.7"
_TOKENS = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens", "cached_tokens": "cached_tokens"}
_STANDARD_METRICS = {*_TOKENS.values(), "total_tokens", "cost_usd"}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def trajectory(rows: list[ExportRow], head: str, agent: str | None, metadata: Json) -> Json:
    """The steps from the root to `head`. ATIF has no forks, so `notes` counts the nodes left out."""
    export = _Export(rows, head)
    described = mapping(metadata.get("agent"))
    document = export.document(export.main_path, agent, text(described.get("version")))
    if isinstance(tools := described.get("tool_definitions"), list) and all(isinstance(each, dict) for each in tools):
        document["agent"]["tool_definitions"] = tools
    left_out = len(rows) - export.written
    notes = f"{left_out} nodes on other branches of this task are not included." if left_out else None
    return document | present(notes=notes, extra=present(metadata=rest(metadata, ("agent", "schema_version"))))


class _Export:
    """Finds the main path and the sub-agents' branches among a task's nodes, and makes a trajectory of each."""

    def __init__(self, rows: list[ExportRow], head: str) -> None:
        self._by_id = {row.id: row for row in rows}
        self.main_path = self._path(head, None)
        self.written = 0
        on_path = {row.id for row in self.main_path}
        self._inside: dict[str, list[ExportRow]] = defaultdict(list)
        for row in rows:
            if row.caller and row.id not in on_path:
                self._inside[row.caller].append(row)

    def _path(self, last: str, caller: str | None) -> list[ExportRow]:
        path, row = [], self._by_id.get(last)
        while row and (caller is None or row.caller == caller):
            path.append(row)
            row = self._by_id.get(row.parent or "")
        return path[::-1]

    def document(self, path: list[ExportRow], agent: str | None, version: str | None = None) -> Json:
        self.written += len(path)
        steps = _Steps()
        subagents = []
        for row in path:
            inner = self._subagent(row)
            steps.add(row, inner)
            subagents += [inner] if inner else []
        model = next((step["model_name"] for step in steps.steps if "model_name" in step), None)
        return {
            "schema_version": SCHEMA_VERSION,
            "session_id": path[0].task_id,
            "trajectory_id": path[-1].id,
            "agent": {"name": agent or "unknown", "version": version or "unknown"} | present(model_name=model),
            "steps": steps.steps or [{"step_id": 1, "source": "system", "message": "The task has no steps yet."}],
            "final_metrics": _totals(steps.steps),
        } | present(subagent_trajectories=subagents)

    def _subagent(self, caller: ExportRow) -> Json | None:
        """The branch that ran inside a call and starts from it."""
        while inside := self._inside.pop(caller.id, None):
            path = self._path(inside[-1].id, caller.id)
            if path[0].parent != caller.id:
                break
            if len(path) > 1 or path[0].kind != "agent" or path[0].id not in self._inside:
                return self.document(path, path[0].agent)
            caller = path[0]  # This node only stands for the sub-agent, whose steps are inside it.
            self.written += 1
        return None


class _Steps:
    """The steps of one trajectory. Tool calls join the step of the reply that made them."""

    def __init__(self) -> None:
        self.steps: list[Json] = []
        self._reply: Json | None = None
        self._call_ids: set[str] = set()

    def add(self, row: ExportRow, subagent: Json | None) -> None:
        if row.parent is None:
            if request := mapping(row.arguments).get("content"):
                self._step(row, "user", request)
        elif row.kind == "message":
            self._reply = None
            source = {"user": "user", "assistant": "agent"}.get(row.name, "system")
            self._step(row, source, mapping(row.arguments).get("content", row.arguments))
        elif row.kind == "model":
            self._reply = self._model(row)
        elif row.kind == "tool" or (row.kind == "step" and not row.imported):
            self._call(row, subagent)
            return
        else:
            step = self._step(row, "system", row.name)
            step["extra"] |= present(arguments=row.arguments)
            if row.result is not None:
                _observe(step, {"content": _content(row.result)})
        if subagent:
            _observe(self.steps[-1], _reference(subagent))

    def _step(self, row: ExportRow, source: str, message: Any) -> Json:
        step = {"step_id": len(self.steps) + 1, "source": source, "message": _content(message), "extra": _extra(row)}
        if row.start and not row.time_unknown:
            step["timestamp"] = iso_time(row.start)
        self.steps.append(step)
        return step

    def _model(self, row: ExportRow) -> Json:
        # An import gives each of a reply's `tool_calls` a node of its own.
        parts = {"content", "reasoning", "tool_calls"} if row.imported else {"content", "reasoning"}
        is_reply = isinstance(row.result, dict) and row.result.keys() <= parts
        said = row.result if is_reply else {"content": row.result}
        step = self._step(row, "agent", said.get("content"))
        step["extra"] |= present(input=row.arguments)
        model = text(row.context.get("response_model") or row.context.get("model"))
        step |= present(model_name=model, reasoning_content=as_text(said.get("reasoning")))
        if metrics := _metrics(row):
            step["metrics"] = metrics
            del step["extra"]["metrics"]
        return step

    def _call(self, row: ExportRow, subagent: Json | None) -> None:
        metrics = _metrics(row)
        step = self._reply if metrics.keys() <= {"extra"} else None
        if step is None:
            step = self._step(row, "agent", "")
            step |= present(metrics=metrics)
        calls = step.setdefault("tool_calls", [])
        call_id = text(row.context.get("call_id")) or row.node_id
        if call_id in self._call_ids:
            call_id = row.node_id
        self._call_ids.add(call_id)
        arguments = as_arguments(row.arguments)
        calls.append({"tool_call_id": call_id, "function_name": row.name, "arguments": arguments, "extra": _extra(row)})
        if row.status not in ("pending", "running") or row.result is not None or subagent:
            result: Json = {"source_call_id": call_id}
            if row.result is not None or row.error:
                result["content"] = _content(row.error if row.result is None else row.result)
            if row.status != "completed":
                result["extra"] = {"status": row.status}
            _observe(step, result | (_reference(subagent) if subagent else {}))


def _observe(step: Json, result: Json) -> None:
    step.setdefault("observation", {"results": []})["results"].append(result)


def _reference(subagent: Json) -> Json:
    return {"subagent_trajectory_ref": [{"trajectory_id": subagent["trajectory_id"]}]}


def _extra(row: ExportRow) -> Json:
    return {"node_id": row.node_id, "id": row.id} | present(
        status=None if row.status == "completed" else row.status,
        error=row.error,
        metrics=row.metrics,
        context=rest(row.context, ("model", "call_id")),
    )


def _content(value: Any) -> Any:
    """Text, or ATIF's own parts where every part is one."""
    parts = value if isinstance(value, list) else []
    return value if any(map(_is_image, parts)) and all(_is_image(p) or _is_text(p) for p in parts) else as_text(value)


def _is_text(part: Any) -> bool:
    return mapping(part).keys() == {"type", "text"} and part["type"] == "text" and isinstance(part["text"], str)


def _is_image(part: Any) -> bool:
    if mapping(part).keys() != {"type", "source"} or part["type"] != "image":
        return False
    source = mapping(part["source"])
    return source.keys() == {"media_type", "path"} and source["media_type"] in _IMAGE_TYPES


def _metrics(row: ExportRow) -> Json:
    cost = row.metrics.get("cost_usd")
    return present(
        **{theirs: whole_metric(row.metrics, ours) for theirs, ours in _TOKENS.items()},
        cost_usd=cost if isinstance(cost, int | float) else None,
        extra=rest(row.metrics, _STANDARD_METRICS),
    )


def _totals(steps: list[Json]) -> Json:
    totals: Json = {"total_steps": max(len(steps), 1)}
    for name in (*_TOKENS, "cost_usd"):
        if values := [step["metrics"][name] for step in steps if name in step.get("metrics", ())]:
            totals[f"total_{name}"] = sum(values)
    return totals
