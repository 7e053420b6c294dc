"""The Agent Trajectory Interchange Format (ATIF), versions 1.x."""

from typing import Any

from ledger.formats.drafts import Json, NodeDraft
from ledger.formats.fields import mapping, number, present, rest, text, token_use
from ledger.formats.readers.base import FormatReader, MalformedRecordError, objects
from ledger.formats.readers.branch import Branch

_STEP_FIELDS = {
    *("step_id", "timestamp", "source", "message", "model_name"),
    *("reasoning_content", "tool_calls", "observation", "metrics"),
}
_COUNTED = {"prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd"}
_BODY = ("steps", "subagent_trajectories")


class AtifReader(FormatReader):
    format = "atif"

    @staticmethod
    def recognises(record: Any) -> bool:
        return str(mapping(record).get("schema_version")).startswith("ATIF")

    def add(self, record: Any) -> None:
        version = str(mapping(record).get("schema_version"))
        if not version.startswith("ATIF-v1."):
            raise MalformedRecordError(f"`schema_version` is {version!r}; only ATIF-v1.x can be read")
        # Siblings and continuations may share a session id, so it names the task but does not identify it.
        ids = (record.get("session_id"), record.get("trajectory_id"))
        agent = text(mapping(record.get("agent")).get("name"))
        with self.anonymous_run((self.format, ids), rest(record, _BODY), name=ids[0] or ids[1], agent=agent) as branch:
            _Trajectory(record, branch).read()


class _Trajectory:
    """Reads the steps of one agent into a branch, and each embedded sub-agent into a branch of its own."""

    def __init__(self, document: Json, branch: Branch) -> None:
        self._document = document
        self._branch = branch
        self._unplaced = list(objects(document.get("subagent_trajectories"), "subagent_trajectories"))

    def read(self) -> None:
        default_model = text(mapping(self._document.get("agent")).get("model_name"))
        for position, step in enumerate(objects(self._document.get("steps"), "steps"), 1):
            if step.get("source") not in ("system", "user", "agent"):
                raise MalformedRecordError(f"the `source` of step {position} is not system, user or agent")
            self._branch.model = text(step.get("model_name")) or default_model
            # A step's observation may be added to the file later, so it counts towards the next key only.
            self._branch.chain(rest(step, ("observation",)), step.get("timestamp"))
            self._step(step)
            self._branch.chain(step.get("observation"))
        for embedded in self._unplaced:
            self._subagent(embedded, None)

    def _step(self, step: Json) -> None:
        branch, context = self._branch, rest(step, _STEP_FIELDS)
        metrics = mapping(step.get("metrics"))
        context |= present(metrics=rest(metrics, _COUNTED))
        if step["source"] == "agent":
            node = branch.reply(step.get("message"), step.get("reasoning_content"), context)
        else:
            node = branch.message(step["source"], step.get("message"), context)
        node.metrics = token_use(metrics) | present(cost_usd=number(metrics.get("cost_usd")))
        branch.abandon_calls()
        for call in objects(step.get("tool_calls"), "tool_calls"):
            if not text(call.get("function_name")):
                raise MalformedRecordError(f"a tool call of step {step.get('step_id')} has no `function_name`")
            made = branch.call(call["function_name"], call.get("arguments"), call.get("tool_call_id"))
            made.context |= present(extra=call.get("extra"))
        self._observe(objects(mapping(step.get("observation")).get("results"), "observation.results"))

    def _observe(self, results: list[Json]) -> None:
        branch = self._branch
        unnamed = [result for result in results if result.get("source_call_id") is None]
        for result in results:
            if result.get("source_call_id") is not None:
                self._answer(result)
        # If several calls have one result, it is the terminal's screen after all of them, so the last call gets it.
        for _ in range(len(branch.waiting) - len(unnamed) if unnamed else 0):
            branch.answer(None, None)
        for result in unnamed:
            if not branch.waiting:
                branch.call("observation", None, kind="step")
            self._answer(result)

    def _answer(self, result: Json) -> None:
        details = rest(result, ("source_call_id", "content"))
        failed = mapping(result.get("extra")).get("status") == "failed"
        node = self._branch.answer(result.get("source_call_id"), result.get("content"), failed=failed, details=details)
        references = result.get("subagent_trajectory_ref") or []
        wanted = [mapping(reference).get("trajectory_id") for reference in references]
        for embedded in [each for each in self._unplaced if each.get("trajectory_id") in wanted]:
            self._unplaced.remove(embedded)
            self._subagent(embedded, node)

    def _subagent(self, document: Json, caller: NodeDraft | None) -> None:
        agent = text(mapping(document.get("agent")).get("name"))
        branch = Branch(self._branch.task, self._branch.outbox)
        branch.agent, branch.in_subagent = agent or branch.agent, True
        if caller:
            branch.tip = branch.caller = branch.key = caller.key
        branch.chain([document.get("trajectory_id"), document.get("agent")])
        branch.caller = branch.add(agent or "subagent", "agent", context=rest(document, _BODY)).key
        _Trajectory(document, branch).read()
