"""OpenHands: the event lists, evaluation output and resolver output of V0, and the events of the V1 SDK."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from ledger.formats.drafts import Json, NodeDraft, TaskDraft
from ledger.formats.fields import (
    as_text,
    duration_of,
    key_of,
    mapping,
    number,
    rest,
    text,
    without_copies,
)
from ledger.formats.readers.base import FormatReader, MalformedRecordError, objects
from ledger.formats.readers.branch import Branch, RecordKeys, count_whole_run
from ledger.usage.reading import Usage, read_usage, reply_context, usage_metrics

_ENVELOPE = {"id", "timestamp", "kind", "action", "observation", "cause", "tool_call_metadata", "llm_metrics"}
_V1_CALL_FIELDS = _ENVELOPE | {
    *("source", "thought", "reasoning_content", "thinking_blocks"),
    *("tool_name", "tool_call_id", "tool_call", "llm_response_id"),
}
_NO_RESULT = ("message", "system", "finish", "null", "change_agent_state")
_V1_ANSWERS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")


def is_event(value: Any) -> bool:
    event = mapping(value)
    if "source" not in event:
        return False
    return "llm_message" in event or str(event.get("kind")).endswith("Event") or _is_v0(event)


def is_event_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_event(value[0])


def _is_v0(event: Json) -> bool:
    return isinstance(event.get("action"), str) or isinstance(event.get("observation"), str)


def _is_resolver_output(record: Any) -> bool:
    return isinstance(record, dict) and record.keys() >= {"issue", "history", "git_patch"}


def _events_of(record: Any) -> list[Any] | None:
    """The events of a record that holds a whole run."""
    if isinstance(record, list):
        return record
    if is_event(record):
        return None
    events = next((record[name] for name in ("history", "events", "items") if name in mapping(record)), None)
    if not isinstance(events, list):
        return None
    # Early evaluation output pairs each action with its observation.
    return [event for item in events for event in (item if isinstance(item, list) else [item])]


class OpenHandsReader(FormatReader):
    format = "openhands"
    _run: "_EventStream | None" = None

    @staticmethod
    def recognises(record: Any) -> bool:
        return is_event(record) or is_event_list(_events_of(record)) or _is_resolver_output(record)

    def add(self, record: Any) -> None:
        events = _events_of(record)
        self.whole_runs = events is not None or "instance_id" in mapping(record)
        if not self.whole_runs:
            self._run = self._run or self._open(record, {})
            self._run.add(record)
            return
        details = rest(mapping(record), ("history", "events", "items"))
        # An evaluation that crashed has no events, only the error.
        events = objects(events, "history") or [{"kind": "error", **details}]
        run, first = self._open(events[0], details), len(self.outbox.nodes)
        for event in _unflattened(events) if _is_resolver_output(record) and not is_event(events[0]) else events:
            run.add(event)
        run.apply(mapping(details.get("metrics")), self.outbox.nodes[first:])

    def _open(self, first_event: Any, details: Json) -> "_EventStream":
        issue = mapping(details.get("issue"))
        name = text(details.get("instance_id")) or self.stem
        if issue.keys() >= {"owner", "repo", "number"}:
            name = f"{issue['owner']}__{issue['repo']}-{issue['number']}"
        # The resolver's runs all open with the same system message, which has no time to tell them apart.
        identity = (
            f"{self.format}/{key_of([name, first_event] if issue and not is_event(first_event) else first_event):x}"
        )
        task = TaskDraft(name=name, identity=identity, agent=self.format, metadata=details, anonymous=True)
        return _EventStream(Branch(task, self.outbox))


def _unflattened(events: list[Json]) -> Iterator[Json]:
    """The resolver saves an event's own fields alone: no id, source, time or cause, and no `args` or `extras`.

    An observation answers the action before it. Of the messages, only the agent's wait for a response.
    """
    cause = None
    for position, event in enumerate(events):
        if action := text(event.get("action")):
            from_user = action == "recall" or (action == "message" and not event.get("wait_for_response"))
            cause = None if action in _NO_RESULT else position
            source, args = "user" if from_user else "agent", rest(event, ("action",))
            is_call = not from_user and (cause is not None or action == "finish")
            call = {"tool_call_metadata": {"function_name": action}} if is_call else {}
            yield {"id": position, "source": source, "action": action, "args": args} | call
        elif (observation := text(event.get("observation"))) and observation not in ("null", "agent_state_changed"):
            extras = rest(event, ("observation", "content"))
            yield {"observation": observation, "content": event.get("content"), "extras": extras, "cause": cause}
            cause = None
        else:
            yield event


class _EventStream:
    """Reads the events of one run, V0 or V1, into a branch."""

    def __init__(self, branch: Branch) -> None:
        self._branch = branch
        self._keys = RecordKeys()
        self._response_id: Any = None
        self._spent: dict[str, tuple[Usage, float]] = {}

    def add(self, record: Any) -> None:
        event = mapping(record)
        self._branch.begin(self._keys.next(record)[0], event.get("timestamp"))
        if isinstance(event.get("action"), str):
            self._v0_action(event, event["action"], mapping(event.get("args")))
        elif _is_v0(event):
            self._v0_observation(event)
        elif event.get("kind") == "ActionEvent":
            self._v1_action(event)
        elif event.get("kind") in _V1_ANSWERS:
            self._v1_observation(event)
        else:
            self._v1_other(event, record)

    def apply(self, metrics: Json, nodes: list[NodeDraft]) -> None:
        """Add what a whole run's `metrics` say of each reply or, failing that, of the run."""
        latencies = {text(mapping(each).get("response_id")): each for each in metrics.get("response_latencies") or ()}
        for node in nodes:
            if (response_id := node.context.get("response_id")) and response_id in latencies:
                node.duration = duration_of(latencies[response_id].get("latency"))
                # An event is stamped when the response has arrived.
                node.start = node.start and node.start - (node.duration or 0)
        each_use = (read_usage(mapping(each))[0] for each in metrics.get("token_usages") or ())
        usage = mapping(metrics.get("accumulated_token_usage")) or reduce(Usage.plus, each_use, Usage()).metrics()
        count_whole_run(nodes, usage, metrics.get("accumulated_cost"))

    def _newly_spent(self, purpose: str, metrics: Json) -> tuple[Usage, float]:
        """OpenHands reports running totals, so a node carries what was used since the last report."""
        total = read_usage(mapping(metrics.get("accumulated_token_usage")))[0]
        cost = number(metrics.get("accumulated_cost")) or 0.0
        before, cost_before = self._spent.get(purpose, (Usage(), 0.0))
        self._spent[purpose] = total, cost
        return total.plus(before, -1), max(cost - cost_before, 0.0)

    def _count(self, reply: NodeDraft, event: Json, reported: Any = None) -> None:
        """Only a V0 reply that makes a call has its response, and none has its cost."""
        usage, cost = self._newly_spent("", event["llm_metrics"]) if mapping(event.get("llm_metrics")) else (Usage(), 0)
        reply.metrics = usage_metrics(reported or usage.metrics(), cost_usd=cost or None)

    def _reply(self, response_id: Any, content: Any, reasoning: Any = None) -> NodeDraft | None:
        """Add the reply that made a call, once however many calls it made."""
        if response_id is not None and response_id == self._response_id:
            return None
        self._response_id = response_id
        return self._branch.reply(content, reasoning, reply_context(response_id=response_id))

    def _v0_action(self, event: Json, action: str, args: Json) -> None:
        branch, call = self._branch, mapping(event.get("tool_call_metadata"))
        if call:
            self._v0_call(event, call, args)
        elif action in ("message", "system"):
            context = rest(args, ("content",))
            if action == "message" and event.get("source") == "agent":
                self._count(branch.reply(args.get("content"), context=context), event)
            else:
                branch.message("system" if action == "system" else "user", args.get("content"), context)
        elif action in _NO_RESULT:
            branch.add_step(action, args)
        else:
            branch.call(action, args, event.get("id"), kind="step")

    def _v0_call(self, event: Json, call: Json, args: Json) -> None:
        branch, response = self._branch, mapping(call.get("model_response"))
        said = mapping(next(iter(objects(response.get("choices"), "choices")), {}).get("message"))
        branch.model = text(response.get("model"))
        thought = said.get("content") or args.get("thought")
        if reply := self._reply(response.get("id"), thought, said.get("reasoning_content")):
            self._count(reply, event, response.get("usage"))
        call_id = call.get("tool_call_id")
        made = [each for each in objects(said.get("tool_calls"), "tool_calls") if each.get("id") == call_id]
        arguments = mapping(made[0].get("function")).get("arguments") if made else without_copies(args, thought)
        # Observations name the action's event id, which unlike the call id is never reused.
        branch.call(call.get("function_name"), arguments, call_id, answered_as=event.get("id"))
        if event["action"] == "finish":
            branch.answer(event.get("id"), event.get("message"))

    def _v0_observation(self, event: Json) -> None:
        branch, content = self._branch, event.get("content")
        if event.get("cause") is None or event["observation"] == "null":
            node = branch.add_step(event["observation"], rest(event, _ENVELOPE))
            if event["observation"] == "error":
                branch.fail(node, content)
            return
        extras = mapping(event.get("extras"))
        exit_code = number(extras.get("exit_code", mapping(extras.get("metadata")).get("exit_code")))
        failed = event["observation"] == "error" or event.get("success", not exit_code) is False
        details = without_copies(rest(extras, ()), content)
        branch.answer(event["cause"], content, failed=failed, details=details)

    def _v1_action(self, event: Json) -> None:
        if not text(event.get("tool_name")):
            raise MalformedRecordError("an ActionEvent has no `tool_name`")
        self._reply(event.get("llm_response_id"), event.get("thought"), event.get("reasoning_content"))
        call = mapping(event.get("tool_call"))
        arguments = mapping(call.get("function") or call).get("arguments") or event.get("action")
        node = self._branch.call(event["tool_name"], arguments, event.get("tool_call_id"))
        node.context |= rest(event, _V1_CALL_FIELDS)

    def _v1_observation(self, event: Json) -> None:
        seen = mapping(event.get("observation"))
        result = seen.get("content", seen) if seen else event.get("error") or event.get("rejection_reason")
        failed = not seen or bool(seen.get("is_error") or number(seen.get("exit_code")))
        details = without_copies(rest(seen, ("content",)), as_text(result)) if "content" in seen else None
        self._branch.answer(event.get("tool_call_id"), result, failed=failed, details=details)

    def _v1_other(self, event: Json, record: Any) -> None:
        branch, message = self._branch, mapping(event.get("llm_message"))
        context = rest(event, _ENVELOPE | {"source", "llm_message", "system_prompt"})
        if message.get("role") == "assistant":
            context |= reply_context(response_id=event.get("llm_response_id"))
            branch.reply(message.get("content"), message.get("reasoning_content"), context)
        elif message:
            branch.message(text(message.get("role")) or "user", message.get("content"), context)
        elif event.get("kind") == "SystemPromptEvent":
            branch.message("system", [event.get("system_prompt")], context)
        else:
            node = branch.add_step(event.get("kind"), context if "kind" in event else record)
            if event.get("key") == "stats":
                self._v1_stats(node, mapping(mapping(event.get("value")).get("usage_to_metrics")))
            elif event.get("kind") in ("error", "ConversationErrorEvent"):
                branch.fail(node, event.get("error") or event.get("detail"))

    def _v1_stats(self, node: NodeDraft, by_purpose: Json) -> None:
        """The first model is the agent's. Others, such as the condenser's, get their share."""
        spent = [
            (text(mapping(each).get("model_name")), *self._newly_spent(purpose, mapping(each)))
            for purpose, each in by_purpose.items()
        ]
        self._branch.model = next((model for model, _, _ in spent), None)
        whole = reduce(Usage.plus, (usage for _, usage, _ in spent), Usage()).metrics()
        others = [{"model": model, **usage.metrics()} for model, usage, _ in spent[1:] if usage.total_tokens]
        node.metrics = usage_metrics(
            {"input_tokens": 0, **whole, "other_models": others}, cost_usd=sum(each[2] for each in spent) or None
        )
        if node.metrics and self._branch.model:
            node.context["model"] = self._branch.model
