"""Codex rollouts: Responses items, wrapped with their times, among the events shown to the user."""

from typing import Any

from ledger.formats.drafts import Json, Outbox, TaskDraft
from ledger.formats.fields import key_of, mapping, microseconds, rest, text, token_use, without_copies
from ledger.formats.readers.base import FormatReader
from ledger.formats.readers.branch import Branch, RecordKeys
from ledger.formats.readers.messages import Conversation

_WRAPPERS = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_COMMAND_OUTPUTS = ("stdout", "stderr", "formatted_output")


class CodexReader(FormatReader):
    format = "codex"
    whole_runs = False

    def __init__(self, stem: str, outbox: Outbox, shared: dict[Any, Any]) -> None:
        super().__init__(stem, outbox, shared)
        self._keys = RecordKeys()
        self._conversation: Conversation | None = None
        self._total: Any = None
        self._spoken = False
        self._prompts: list[Any] = []
        """The node before each user turn, which a rollback returns to."""
        self._turn_start: list[Any] = []

    @staticmethod
    def recognises(record: Any) -> bool:
        line = mapping(record)
        if "payload" in line:
            return line.get("type") in _WRAPPERS
        return _is_bare_header(line) or line.get("record_type") == "state"

    def add(self, record: Any) -> None:
        line = mapping(record)
        line_type, payload = line.get("type"), mapping(line.get("payload"))
        header = payload if line_type == "session_meta" else line if _is_bare_header(line) else {}
        if self._conversation is None or self._starts_another(header):
            self._conversation = self._open(header, record)
        conversation, branch = self._conversation, self._conversation.branch
        branch.begin(self._keys.next(record)[0], line.get("timestamp"))
        item = payload if line_type == "response_item" else {} if "payload" in line else line
        if text(item.get("type")):
            self._spoken = True
            conversation.add(item)
        elif line_type == "event_msg":
            self._event(conversation, payload)
        else:
            if line_type == "turn_context":
                branch.model = text(payload.get("model")) or branch.model
            branch.add_step(line_type or (header and "session_meta"), payload or record)

    def _starts_another(self, header: Json) -> bool:
        """Whether this header begins a second rollout on one stream. A fork repeats its source's header at once."""
        known = self._conversation and self._conversation.branch.task.name
        return self._spoken and microseconds(header.get("timestamp")) is not None and header.get("id") != known

    def _open(self, header: Json, record: Any) -> Conversation:
        name = text(header.get("id"))
        metadata: Json = {field: header[field] for field in ("cwd", "cli_version", "source", "git") if field in header}
        identity = f"{self.format}/{name or key_of(record)}"
        task = TaskDraft(name=name or self.stem, identity=identity, agent=self.format, metadata=metadata)
        self._total, self._spoken, self._prompts, self._turn_start = None, False, [], []
        return Conversation(Branch(task, self.outbox))

    def _event(self, conversation: Conversation, event: Json) -> None:
        branch, event_type = conversation.branch, event.get("type")
        if event_type == "token_count" and self._count(conversation, mapping(event.get("info"))):
            return
        if event_type == "task_started":
            self._turn_start = [branch.tip]
        elif event_type == "user_message":
            self._prompts.append(self._turn_start.pop() if self._turn_start else branch.tip)
        elif event_type == "thread_rolled_back" and type(event.get("num_turns")) is int:
            kept = max(len(self._prompts) - event["num_turns"], 0)
            if kept < len(self._prompts):
                branch.tip = self._prompts[kept]
                del self._prompts[kept:]
        outputs = {name: event[name] for name in _COMMAND_OUTPUTS if name in event}
        fields = rest(event, ("type", *outputs)) | without_copies(outputs, event.get("aggregated_output"))
        branch.add_step(event_type, fields)

    def _count(self, conversation: Conversation, info: Json) -> bool:
        """Give a reply its token use. The event is sent again, with the same total, when rate limits change."""
        reply, total = conversation.reply, info.get("total_token_usage")
        metrics = token_use(info.get("last_token_usage"))
        if not metrics or (total and total == self._total):
            return False
        self._total = total
        conversation.end_reply()
        if reply is None or reply.metrics:
            reply = conversation.branch.add_step("token_count", info)
        reply.metrics = metrics
        self.outbox.revise(reply)
        return True


def _is_bare_header(line: Json) -> bool:
    """Early rollouts have no wrappers: a header, then bare items."""
    return "id" in line and "timestamp" in line and "instructions" in line and "type" not in line
