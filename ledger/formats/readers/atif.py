"""The Agent Trajectory Interchange Format (ATIF), versions 1.x."""

from typing import Any

from ledger.formats.drafts import Json, NodeDraft
from ledger.formats.fields import mapping, number, present, rest, text, token_use
from ledger.formats.readers.base import MalformedRecordError, Reader, identify, objects
from ledger.formats.readers.thread import Thread

_STEP_FIELDS = {
    *("step_id", "timestamp", "source", "message", "model_name"),
    *("reasoning_content", "tool_calls", "observation", "metrics"),
}
_COUNTED = {"prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd"}
_BODY = ("steps", "subagent_trajectories")


class AtifReader(Reader):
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
        task = self.anonymous_task(ids[0] or ids[1], (self.format, ids), rest(record, _BODY), agent)
        first = len(self.outbox.nodes)
        _Trajectory(record, Thread(task, self.outbox)).read()
        identify(self.outbox.nodes[first:])


class _Trajectory:
    def __init__(self, document: Json, thread: Thread) -> None:
        self._document = document
        self._thread = thread
        self._unplaced = list(objects(document.get("subagent_trajectories"), "subagent_trajectories"))

    def read(self) -> None:
        default_model = text(mapping(self._document.get("agent")).get("model_name"))
        for position, step in enumerate(objects(self._document.get("steps"), "steps"), 1):
            if step.get("source") not in ("system", "user", "agent"):
                raise MalformedRecordError(f"the `source` of step {position} is not system, user or agent")
            self._thread.model = text(step.get("model_name")) or default_model
            # A step's observation may be added to the file later, so it counts towards the next key only.
            self._thread.chain(rest(step, ("observation",)), step.get("timestamp"))
            self._step(step)
            self._thread.chain(step.get("observation"))
        for embedded in self._unplaced:
            self._subagent(embedded, None)

    def _step(self, step: Json) -> None:
        thread, context = self._thread, rest(step, _STEP_FIELDS)
        metrics = mapping(step.get("metrics"))
        context |= present(metrics=rest(metrics, _COUNTED))
        if step["source"] == "agent":
            node = thread.reply(step.get("message"), step.get("reasoning_content"), context)
        else:
            node = thread.message(step["source"], step.get("message"), context)
        node.metrics = token_use(metrics) | present(cost_usd=number(metrics.get("cost_usd")))
        thread.abandon_calls()
        for call in objects(step.get("tool_calls"), "tool_calls"):
            if not text(call.get("function_name")):
                raise MalformedRecordError(f"a tool call of step {step.get('step_id')} has no `function_name`")
            made = thread.call(call["function_name"], call.get("arguments"), call.get("tool_call_id"))
            made.context |= present(extra=call.get("extra"))
        self._observe(objects(mapping(step.get("observation")).get("results"), "observation.results"))

    def _observe(self, results: list[Json]) -> None:
        thread = self._thread
        unnamed = [result for result in results if result.get("source_call_id") is None]
        for result in results:
            if result.get("source_call_id") is not None:
                self._answer(result)
        # One result for several calls is the terminal after all of them: it belongs to the last.
        for _ in range(len(thread.waiting) - len(unnamed) if unnamed else 0):
            thread.answer(None, None)
        for result in unnamed:
            if not thread.waiting:
                thread.call("observation", None, kind="step")
            self._answer(result)

    def _answer(self, result: Json) -> None:
        details = rest(result, ("source_call_id", "content"))
        failed = mapping(result.get("extra")).get("status") == "failed"
        node = self._thread.answer(result.get("source_call_id"), result.get("content"), failed=failed, details=details)
        references = result.get("subagent_trajectory_ref") or []
        wanted = [mapping(reference).get("trajectory_id") for reference in references]
        for embedded in [each for each in self._unplaced if each.get("trajectory_id") in wanted]:
            self._unplaced.remove(embedded)
            self._subagent(embedded, node)

    def _subagent(self, document: Json, caller: NodeDraft | None) -> None:
        agent = text(mapping(document.get("agent")).get("name"))
        thread = Thread(self._thread.task, self._thread.outbox, caller=caller.key if caller else None, agent=agent)
        thread.aside = True
        thread.chain([document.get("trajectory_id"), document.get("agent")])
        thread.caller = thread.add(agent or "subagent", "agent", context=rest(document, _BODY)).key
        _Trajectory(document, thread).read()
