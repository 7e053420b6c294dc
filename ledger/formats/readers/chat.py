"""Whole conversations: API requests and responses, bare message lists, and tau-bench results."""

from typing import Any

from ledger.formats.drafts import Json, TaskDraft
from ledger.formats.fields import mapping, microseconds, present, rest, text
from ledger.formats.readers.base import FormatReader, MalformedRecordError, objects
from ledger.formats.readers.branch import Branch
from ledger.formats.readers.messages import Conversation, is_message
from ledger.usage.reading import reply_context, usage_metrics

_CONVERSATION_FIELDS = {"messages", "input", "system", "instructions", "choices", "output", "usage"}


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:5]))


def _read(messages: list[Json], branch: Branch) -> Conversation:
    conversation = Conversation(branch)
    for position, message in enumerate(messages, 1):
        branch.chain(message, message.get("timestamp"))
        try:
            conversation.add(message)
        except MalformedRecordError as error:
            raise MalformedRecordError(f"message {position}: {error}") from error
    return conversation


class ChatReader(FormatReader):
    """One conversation a record."""

    format = "chat"

    @staticmethod
    def recognises(record: Any) -> bool:
        body = mapping(record)
        if any(map(is_message_list, (record, body.get("messages"), body.get("input"), body.get("output")))):
            return True
        return _is_response(body) or ("model" in body and isinstance(body.get("input"), str))

    def add(self, record: Any) -> None:
        if not isinstance(record, dict | list):
            raise MalformedRecordError("expected a conversation")
        body = record if isinstance(record, dict) else {"messages": record}
        model = text(body.get("model"))
        with self.anonymous_run((self.format, model), rest(body, _CONVERSATION_FIELDS), model=model) as branch:
            conversation = _read(_messages(body), branch)
            _describe_response(conversation, body)


def _is_response(body: Json) -> bool:
    return body.get("object") in ("chat.completion", "response")


def _describe_response(conversation: Conversation, body: Json) -> None:
    """Give the last reply what the body around it says. A response that failed may have no output at all."""
    branch, reply = conversation.branch, conversation.reply
    failed = _is_response(body) and body.get("status") == "failed"
    if failed and (reply is None or not body.get("output")):
        branch.chain(body.get("id"))
        reply = branch.reply(None)
    if reply is None:
        return
    reply.metrics = usage_metrics(body.get("usage")) or reply.metrics
    if _is_response(body) or "choices" in body:
        reply.context |= reply_context(response_id=body.get("id"))
        reply.start = reply.start or microseconds(body.get("created") or body.get("created_at"))
        reply.end = reply.end or microseconds(body.get("completed_at"))
    if failed:
        branch.fail(reply, mapping(body.get("error")).get("message") or "failed")


def _messages(body: Json) -> list[Json]:
    system = body.get("system") or body.get("instructions")
    messages = [{"role": "system", "content": system}] if system else []
    if "messages" in body:
        messages += objects(body["messages"], "messages")
    elif isinstance(body.get("input"), str):
        messages.append({"role": "user", "content": body["input"]})
    else:
        messages += objects(body.get("input"), "input")
    if isinstance(body.get("output"), list):
        messages += objects(body["output"], "output")
    return messages + [mapping(choice.get("message")) for choice in objects(body.get("choices"), "choices")]


class MessageLinesReader(FormatReader):
    """One conversation, with a message on each line."""

    format = "chat-lines"
    whole_runs = False
    _conversation: Conversation | None = None

    @staticmethod
    def recognises(record: Any) -> bool:
        return is_message(record)

    def add(self, record: Any) -> None:
        if self._conversation is None:
            task = TaskDraft(name=self.stem, identity=repr(self.format), anonymous=True)
            self._conversation = Conversation(Branch(task, self.outbox))
        branch = self._conversation.branch
        opening = not branch.key
        branch.chain(record, mapping(record).get("timestamp"))
        if opening:
            branch.task.identity += f"/{branch.key:x}"
        if isinstance(record, dict) and ("role" in record or "type" in record):
            self._conversation.add(record)
        else:
            branch.add_step(None, record)


class TauBenchReader(FormatReader):
    """One trial of one benchmark task a record."""

    format = "tau-bench"

    @staticmethod
    def recognises(record: Any) -> bool:
        return isinstance(record, dict) and "traj" in record and "task_id" in record

    def add(self, record: Any) -> None:
        if not self.recognises(record):
            raise MalformedRecordError("expected a tau-bench result with `task_id` and `traj`")
        trial = (record["task_id"], record.get("trial", 0))
        name = f"{self.stem}-{trial[0]}-{trial[1]}"
        # A trial that crashed has no messages, only the error.
        messages = objects(record["traj"], "traj") or [{"type": "error", **mapping(record.get("info"))}]
        with self.anonymous_run((self.format, trial), rest(record, ("traj",)), name=name) as branch:
            _read(messages, branch)
        self.outbox.nodes[-1].metrics |= present(reward=record.get("reward"))
