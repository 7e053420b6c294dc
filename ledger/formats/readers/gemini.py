"""Gemini CLI's recorded chats: one JSON document, or JSON Lines in which a message is written again as it grows."""

from pathlib import Path
from typing import Any

from ledger.formats.drafts import Json, Key, NodeDraft, Outbox, Reference, TaskDraft
from ledger.formats.fields import as_text, key_of, mapping, microseconds, present, rest, text, without_copies
from ledger.formats.readers.base import FormatReader, MalformedRecordError, objects
from ledger.formats.readers.branch import Branch, RecentDict, RecordKeys
from ledger.usage.reading import reply_context, usage_metrics

_TOKENS = {
    "input": "promptTokenCount",
    "output": "candidatesTokenCount",
    "cached": "cachedContentTokenCount",
    "thoughts": "thoughtsTokenCount",
    "tool": "toolUsePromptTokenCount",
    "total": "totalTokenCount",
}
_MESSAGE_FIELDS = ("id", "timestamp", "type", "content", "thoughts", "tokens", "model", "toolCalls")
_CALL_FIELDS = ("id", "name", "args", "result", "status", "timestamp", "description", "renderOutputAsMarkdown")
_OPEN_NODES = 200


class GeminiReader(FormatReader):
    format = "gemini-cli"
    whole_runs = False

    def __init__(self, path: Path, outbox: Outbox) -> None:
        super().__init__(path, outbox)
        self._keys = RecordKeys()
        self._chat: _Chat | None = None

    @staticmethod
    def recognises(record: Any) -> bool:
        return _is_header(mapping(record)) or (mapping(record).get("type") == "gemini" and "content" in record)

    def add(self, record: Any) -> None:
        line = mapping(record)
        if self._chat is None or (_is_header(line) and line["sessionId"] != self._chat.branch.task.name):
            self._chat = self._open(line if _is_header(line) else {}, record)
        chat, changes = self._chat, mapping(line.get("$set"))
        if _is_header(line) or "$set" in line:
            # `$set` follows every message with the time, and now and then repeats the whole history.
            for message in objects((changes or line).get("messages"), "messages"):
                chat.add(message)
        elif "id" in line:
            chat.add(line)
        else:
            chat.branch.begin(self._keys.next(record)[0], None)
            if "$rewindTo" in line:
                chat.rewind(str(line["$rewindTo"]))
            chat.branch.add_step(next((name[1:] for name in line if name.startswith("$")), None), record)

    def _open(self, header: Json, record: Any) -> "_Chat":
        name = text(header.get("sessionId"))
        identity = f"{self.format}/{name or key_of(record)}"
        metadata = rest(header, ("messages", "sessionId", "lastUpdated"))
        task = TaskDraft(name=name or self.stem, identity=identity, agent=self.format, metadata=metadata)
        branch = Branch(task, self.outbox)
        if header.get("kind") == "subagent":  # Its file is in a folder that is named after the session that started it.
            branch.caller = Reference(self.path.parent.name, (task.name,))
        return _Chat(branch)


class _Chat:
    """Reads the messages of one session into a branch. Keys come from ids, so a rewritten message is the same node."""

    def __init__(self, branch: Branch) -> None:
        self.branch = branch
        self._before: RecentDict[str, tuple[Key | Reference | None]] = RecentDict()
        """The node before each message, which a rewind returns to."""
        self._open: RecentDict[str, tuple[NodeDraft, dict[str, NodeDraft]]] = RecentDict(_OPEN_NODES)
        """The latest replies, each with its calls."""

    def rewind(self, message_id: str) -> None:
        """Gemini CLI drops this message and all after it or, if it has no such message, all of them."""
        (self.branch.tip,) = self._before.get(message_id) or (None,)

    def add(self, message: Json) -> None:
        branch, message_id, role = self.branch, text(message.get("id")), message.get("type")
        if message_id is None:
            raise MalformedRecordError("a message has no `id`")
        branch.begin(key_of(message_id), message.get("timestamp"))
        content, context = _content(message.get("content")), rest(message, _MESSAGE_FIELDS)
        if self._before.get(message_id) is None:
            self._before.put(message_id, (branch.tip,))
            if role == "gemini":
                branch.model = text(message.get("model")) or branch.model
                # The provider's id is not kept, but a copy of the session keeps the message's own.
                reply = branch.reply(None, context=context | reply_context(response_id=message_id))
                self._open.put(message_id, (reply, {}))
            elif role != "user":
                step = branch.add_step(role, present(content=content) | context)
                if role == "error":
                    branch.fail(step, content)
            elif content:
                branch.message("user", content, context)
        if opened := self._open.get(message_id):
            self._revise(*opened, message, content)

    def _revise(self, reply: NodeDraft, calls: dict[str, NodeDraft], message: Json, content: Any) -> None:
        branch, tokens = self.branch, mapping(message.get("tokens"))
        thoughts = [
            ": ".join(filter(None, (text(thought.get("subject")), text(thought.get("description")))))
            for thought in objects(message.get("thoughts"), "thoughts")
        ]
        reply.result = reply.result | present(content=content, reasoning="\n\n".join(thoughts))
        reply.metrics = usage_metrics({name: tokens.get(short) for short, name in _TOKENS.items()}) or reply.metrics
        branch.outbox.revise(reply)
        for position, call in enumerate(objects(message.get("toolCalls"), "toolCalls")):
            if not text(call.get("name")):
                raise MalformedRecordError("a tool call has no name")
            slot = f"{message['id']}/{position}"
            if slot not in calls:
                branch.begin(key_of(slot), message.get("timestamp"))
                branch.last_reply = reply
                calls[slot] = branch.call(call["name"], call.get("args"), call.get("id"), answered_as=slot)
                calls[slot].start = microseconds(call.get("timestamp"))
            if calls[slot].status == "pending":
                self._answer(slot, call)

    def _answer(self, slot: str, call: Json) -> None:
        status = call.get("status")
        if status not in ("success", "error", "cancelled") and not call.get("result"):
            return
        result = _result(call.get("result"))
        details = without_copies(rest(call, _CALL_FIELDS), result)
        failed = status == "error" or (call["name"] == "run_shell_command" and _has_exit_code(result))
        node = self.branch.answer(slot, result, failed=failed, details=details)
        # A call has one time, that of its record, so how long it took is not known.
        node.end = node.start
        if status == "cancelled":
            node.status = "cancelled"
        self.branch.anchor(node)


def _is_header(line: Json) -> bool:
    return "projectHash" in line and isinstance(line.get("sessionId"), str)


def _content(value: Any) -> Any:
    """Parts as text where they are all text. Those that repeat the message's calls, results or thoughts are dropped."""
    if not isinstance(value, list | dict):
        return value
    parts = [
        {"text": part} if isinstance(part, str) else part for part in (value if isinstance(value, list) else [value])
    ]
    parts = [part for part in parts if not any(map(mapping(part).get, ("functionCall", "functionResponse", "thought")))]
    if all(isinstance(mapping(part).get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _result(value: Any) -> Any:
    """What the tool gave, without the `functionResponse` around it."""
    parts = value if isinstance(value, list) else [value]
    response = mapping(mapping(mapping(parts[0]).get("functionResponse")).get("response")) if len(parts) == 1 else {}
    if response.keys() in ({"output"}, {"error"}):
        return next(iter(response.values()))
    return response or value


def _has_exit_code(result: Any) -> bool:
    """The shell tool succeeds whatever its command does, and gives the exit code in a line after the output."""
    _, found, after = as_text(result).rpartition("\nExit Code: ")
    code = after.partition("\n")[0]
    return bool(found) and code.isdecimal() and code != "0"
