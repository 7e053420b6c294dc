"""The trajectories of SWE-agent and mini-swe-agent.

A command that the model wrote as text, with no tool call, becomes a node of kind `step`.
"""

import re
from typing import Any

from ledger.formats.drafts import Json
from ledger.formats.fields import (
    as_text,
    duration_of,
    mapping,
    microseconds,
    number,
    parse_embedded,
    present,
    rest,
    text,
    without_copies,
)
from ledger.formats.readers.base import FormatReader, MalformedRecordError, objects
from ledger.formats.readers.branch import Branch, count_whole_run
from ledger.formats.readers.chat import is_message_list
from ledger.formats.readers.messages import Conversation
from ledger.usage.reading import reply_context, usage_metrics

_FENCED_COMMAND = re.compile(r"```(?:mswea_bash_command|bash)[ \t]*\n(.*?)\n```", re.DOTALL)
_RETURN_CODE = re.compile(r"<returncode>(-?\d+)</returncode>")
_MINI_COPIES = {"extra", "provider_specific_fields"}
_MINI_EXTRA = {"actions", "response", "cost", "timestamp"}
_HISTORY_COPIES = {"thought", "action", "agent", "message_type", "tool_call_ids"}


class MiniSweAgentReader(FormatReader):
    format = "mini-swe-agent"

    @staticmethod
    def recognises(record: Any) -> bool:
        if is_message_list(record):  # Early releases saved the messages alone.
            return any(as_text(mapping(message).get("content")).startswith("<returncode>") for message in record[:8])
        return str(mapping(record).get("trajectory_format")).startswith("mini-swe-agent")

    def add(self, record: Any) -> None:
        run = record if isinstance(record, dict) else {"messages": record}
        model = text(mapping(mapping(mapping(run.get("info")).get("config")).get("model")).get("model_name"))
        metadata = rest(run, ("messages",))
        with self.anonymous_run((self.format, model), metadata, agent=self.format, model=model) as branch:
            conversation, first = Conversation(branch), len(self.outbox.nodes)
            for message in objects(run.get("messages"), "messages"):
                _mini_message(conversation, message)
            count_whole_run(self.outbox.nodes[first:], {}, _model_stats(run).get("instance_cost"))


def _model_stats(run: Json) -> Json:
    return mapping(mapping(run.get("info")).get("model_stats"))


def _mini_message(conversation: Conversation, message: Json) -> None:
    branch, role, content = conversation.branch, message.get("role"), message.get("content")
    extra = mapping(message.get("extra"))
    branch.chain(message, extra.get("timestamp") or message.get("timestamp"))
    details = without_copies(rest(extra, _MINI_EXTRA), content)
    if role == "assistant" or message.get("object") == "response":
        _mini_reply(conversation, message, extra)
    elif role == "exit":
        submitted = extra.get("exit_status") == "Submitted"
        if submitted and branch.waiting:  # The command that submits ends the run instead of getting a result.
            branch.answer(None, content)
        node = branch.message("exit", content, details)
        if not submitted:
            node.status, node.error = "failed", text(extra.get("exit_status"))
    elif role == "tool" or "output" in message or (role == "user" and _awaits_text(branch)):
        conversation.end_reply()
        call_id = message.get("tool_call_id") or message.get("call_id")
        written = _RETURN_CODE.match(as_text(content))  # Early releases give it in the text alone.
        failed = bool(number(extra.get("returncode", written and written[1])))
        branch.answer(call_id, message.get("output", content), failed=failed, details=details)
    else:
        conversation.add(message)


def _mini_reply(conversation: Conversation, message: Json, extra: Json) -> None:
    branch = conversation.branch
    conversation.end_reply()
    branch.abandon_calls()
    whole_response = "role" not in message
    for item in objects(message.get("output"), "output") if whole_response else [rest(message, _MINI_COPIES)]:
        conversation.add(item)
    response = message if whole_response else mapping(extra.get("response"))
    if reply := conversation.reply:
        reply.metrics = usage_metrics(response.get("usage"), cost_usd=number(extra.get("cost")) or None)
        reply.context |= rest(extra, _MINI_EXTRA) | reply_context(
            model=response.get("model"), response_id=response.get("id")
        )
        reply.start = microseconds(response.get("created")) or reply.start
    if not branch.waiting:
        commands = [mapping(action).get("command") for action in extra.get("actions") or ()]
        commands = commands or _FENCED_COMMAND.findall(as_text(message.get("content")))
        if len(commands) == 1:  # The agent runs nothing when a reply holds several.
            branch.call("bash", {"command": commands[0]}, kind="step")


def _awaits_text(branch: Branch) -> bool:
    return any(call.kind == "step" for call in branch.waiting)


class SweAgentReader(FormatReader):
    format = "swe-agent"

    @staticmethod
    def recognises(record: Any) -> bool:
        run = mapping(record)
        return isinstance(run.get("trajectory"), list) and ("history" in run or "environment" in run)

    def add(self, record: Any) -> None:
        if not isinstance(record, dict):
            raise MalformedRecordError("expected a SWE-agent trajectory")
        config = mapping(parse_embedded(record.get("replay_config")))
        model = text(mapping(mapping(config.get("agent")).get("model")).get("name"))
        metadata = rest(record, ("history", "trajectory"))
        with self.anonymous_run((self.format, model), metadata, agent=self.format, model=model) as branch:
            steps, first = objects(record.get("trajectory"), "trajectory"), len(self.outbox.nodes)
            _Episode(branch, steps).read(objects(record.get("history"), "history"))
        stats, ending = _model_stats(record), str(mapping(record.get("info")).get("exit_status"))
        usage = {"input_tokens": stats.get("tokens_sent"), "output_tokens": stats.get("tokens_received")}
        count_whole_run(self.outbox.nodes[first:], usage, stats.get("instance_cost"))
        # As in `exit_cost` and `exit_error`. With `exit_command` the model chose to stop.
        if ending.startswith("exit_") and ending != "exit_command":
            branch.fail(self.outbox.nodes[-1], ending)


class _Episode:
    """Joins `history`, which is what the model saw, with `trajectory`, which has each action's own output."""

    def __init__(self, branch: Branch, steps: list[Json]) -> None:
        self._branch = branch
        self._conversation = Conversation(branch)
        self._steps = steps
        self._position = 0
        self._step: Json = {}

    def read(self, history: list[Json]) -> None:
        for message in history:
            self._branch.chain(message)
            self._message(message)
        self._close_step()
        for step in self._steps[self._position :]:
            self._branch.chain(step)
            self._reply({"role": "assistant", "content": step.get("response"), "action": step.get("action")})
            self._close_step()

    def _message(self, message: Json) -> None:
        role, content = message.get("role"), message.get("content")
        if message.get("is_demo"):
            self._branch.message("demonstration", content, rest(message, ("content", "is_demo")))
        elif role == "assistant":
            self._close_step()
            self._reply(message)
        elif self._branch.waiting and role in ("tool", "user"):
            self._answer(next(iter(message.get("tool_call_ids") or ()), None), content)
        else:
            self._conversation.add(rest(message, _HISTORY_COPIES))

    def _reply(self, message: Json) -> None:
        self._branch.abandon_calls()
        self._conversation.add(rest(message, _HISTORY_COPIES))
        action = as_text(message.get("action")).strip()
        if action and not self._branch.waiting:
            self._branch.call(action.split()[0], {"command": action}, kind="step")
        for position in range(self._position, len(self._steps)):
            if as_text(self._steps[position].get("action")).strip() == action:
                self._step, self._position = self._steps[position], position + 1
                break

    def _close_step(self) -> None:
        """The last action's output is never shown to the model, so only `trajectory` has it."""
        if self._step and self._branch.waiting:
            self._answer(None, self._step.get("observation"))
        self._step = {}

    def _answer(self, call_id: Any, content: Any) -> None:
        step, self._step = self._step, {}
        details = present(state=parse_embedded(step.get("state")), observation=step.get("observation"))
        node = self._branch.answer(call_id, content, details=without_copies(details, content))
        if duration := duration_of(step.get("execution_time")):
            node.duration, node.metrics = duration, {"duration_ms": duration / 1000}
