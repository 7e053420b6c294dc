"""OpenHands: the event lists and evaluation output of V0, and the events of the V1 SDK."""

from typing import Any

from ledger.formats.drafts import Json, NodeDraft, TaskDraft
from ledger.formats.fields import (
    as_text,
    key_of,
    mapping,
    number,
    present,
    rest,
    text,
    token_metrics,
    token_use,
    without_copies,
)
from ledger.formats.readers.base import FormatReader, MalformedRecordError, objects
from ledger.formats.readers.branch import Branch, RecordKeys

_ENVELOPE = {"id", "timestamp", "kind", "action", "observation", "cause", "tool_call_metadata", "llm_metrics"}
_V1_CALL_FIELDS = _ENVELOPE | {
    *("source", "thought", "reasoning_content", "thinking_blocks"),
    *("tool_name", "tool_call_id", "tool_call", "llm_response_id"),
}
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
        return is_event(record) or is_event_list(_events_of(record))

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
        run = self._open(events[0], details)
        for event in events:
            run.add(event)

    def _open(self, first_event: Any, details: Json) -> "_EventStream":
        name = text(details.get("instance_id")) or self.stem
        identity = f"{self.format}/{key_of(first_event):x}"
        task = TaskDraft(name=name, identity=identity, agent=self.format, metadata=details, anonymous=True)
        return _EventStream(Branch(task, self.outbox))


class _EventStream:
    """Reads the events of one run, V0 or V1, into a branch."""

    def __init__(self, branch: Branch) -> None:
        self._branch = branch
        self._keys = RecordKeys()
        self._response_id: Any = None
        self._spent = (0, 0)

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

    def _reply(self, response_id: Any, content: Any, reasoning: Any = None) -> NodeDraft | None:
        """Add the reply that made a call, once however many calls it made."""
        if response_id is not None and response_id == self._response_id:
            return None
        self._response_id = response_id
        return self._branch.reply(content, reasoning, present(response_id=response_id))

    def _v0_action(self, event: Json, action: str, args: Json) -> None:
        branch, call = self._branch, mapping(event.get("tool_call_metadata"))
        if call:
            self._v0_call(event, call, args)
        elif action in ("message", "system"):
            context = rest(args, ("content",))
            if action == "message" and event.get("source") == "agent":
                branch.reply(args.get("content"), context=context)
            else:
                branch.message("system" if action == "system" else "user", args.get("content"), context)
        elif action in ("finish", "null", "change_agent_state"):
            branch.add_step(action, args)
        else:
            branch.call(action, args, event.get("id"), kind="step")

    def _v0_call(self, event: Json, call: Json, args: Json) -> None:
        branch, response = self._branch, mapping(call.get("model_response"))
        said = mapping(next(iter(objects(response.get("choices"), "choices")), {}).get("message"))
        branch.model = text(response.get("model"))
        thought = said.get("content") or args.get("thought")
        if reply := self._reply(response.get("id"), thought, said.get("reasoning_content")):
            reply.metrics = token_use(response.get("usage"))
        call_id = call.get("tool_call_id")
        made = [each for each in objects(said.get("tool_calls"), "tool_calls") if each.get("id") == call_id]
        arguments = mapping(made[0].get("function")).get("arguments") if made else without_copies(args, thought)
        # Observations name the action's event id, which unlike the call id is never reused.
        node = branch.call(call.get("function_name"), arguments, event.get("id"))
        node.context |= present(call_id=call_id)
        if event["action"] == "finish":
            branch.answer(event.get("id"), event.get("message"))

    def _v0_observation(self, event: Json) -> None:
        branch, content = self._branch, event.get("content")
        if event.get("cause") is None or event["observation"] == "null":
            branch.add_step(event["observation"], rest(event, _ENVELOPE))
            return
        failed = event["observation"] == "error" or event.get("success") is False
        details = without_copies(rest(mapping(event.get("extras")), ()), content)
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
            branch.reply(message.get("content"), message.get("reasoning_content"), context)
        elif message:
            branch.message(text(message.get("role")) or "user", message.get("content"), context)
        elif event.get("kind") == "SystemPromptEvent":
            branch.message("system", [event.get("system_prompt")], context)
        else:
            node = branch.add_step(event.get("kind"), context if "kind" in event else record)
            if event.get("key") == "stats":
                node.metrics = self._newly_spent(mapping(mapping(event.get("value")).get("usage_to_metrics")))

    def _newly_spent(self, by_purpose: Json) -> Json:
        """V1 reports running totals only, so a `stats` event carries what was used since the last one."""
        totals = [token_use(mapping(each).get("accumulated_token_usage")) for each in by_purpose.values()]
        given, made = (sum(total.get(name, 0) for total in totals) for name in ("input_tokens", "output_tokens"))
        (given_before, made_before), self._spent = self._spent, (given, made)
        self._branch.model = next((text(mapping(each).get("model_name")) for each in by_purpose.values()), None)
        return token_metrics(max(given - given_before, 0), max(made - made_before, 0))
