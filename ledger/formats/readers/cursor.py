"""Cursor's agent transcripts. They hold what was said and which tools were called, and no results, ids or usage."""

import re
from datetime import datetime
from typing import Any

from ledger.formats.drafts import Reference, TaskDraft
from ledger.formats.fields import as_text, mapping, rest, text
from ledger.formats.links import prompt_alias
from ledger.formats.readers.base import FormatReader, MalformedRecordError
from ledger.formats.readers.branch import Branch
from ledger.formats.readers.messages import Conversation
from ledger.formats.titles import request_in

_TIMESTAMP = re.compile(r"<timestamp>\w+, ([^<(]{1,40}) \(UTC(?:([+-])(\d\d?)(?::(\d\d))?)?\)</timestamp>")


class CursorReader(FormatReader):
    format = "cursor"
    whole_runs = False
    _conversation: Conversation | None = None

    @staticmethod
    def recognises(record: Any) -> bool:
        line = mapping(record)
        return line.get("role") in ("user", "assistant") and "content" in mapping(line.get("message"))

    def add(self, record: Any) -> None:
        line = mapping(record)
        if line.get("type") == "turn_ended" and line.get("status") == "success":
            return
        role, message = text(line.get("role")), mapping(line.get("message"))
        conversation = self._conversation or self._open(message.get("content"))
        branch, first = conversation.branch, len(self.outbox.nodes)
        branch.chain(record, _time(message.get("content")) if role == "user" else None)
        if self._conversation is None:
            self._conversation = conversation
            branch.task.identity += f"/{branch.key:x}"
        if role is None:
            step = branch.add_step(line.get("type"), rest(line, ("type",)) if line else record)
            if line.get("status") == "error":
                branch.fail(step, line.get("error") or "error")
            elif line.get("status") == "aborted":
                step.status = "cancelled"
        elif "content" in message:
            conversation.add(message | {"role": role})
        else:
            raise MalformedRecordError("a message has no `content`")
        for node in self.outbox.nodes[first:]:
            if node.kind == "tool":
                branch.anchor(node)

    def _open(self, content: Any) -> Conversation:
        task = TaskDraft(name=self.stem, identity=repr(self.format), agent=self.format, anonymous=True)
        branch = Branch(task, self.outbox)
        if self.path.parent.name == "subagents":  # It lies in the folder of the chat that started it.
            prompts = (as_text(content), request_in(content) or "")
            branch.caller = Reference(self.path.parent.parent.name, tuple(map(prompt_alias, prompts)))
        return Conversation(branch)


def _time(content: Any) -> str | None:
    """The minute that Cursor writes into a prompt, as in `Monday, Aug 24, 2026, 3:01 PM (UTC-5)`, in ISO 8601."""
    if not (found := _TIMESTAMP.search(as_text(content))):
        return None
    written, sign, hours, minutes = found.groups("")
    try:
        zone = f"{sign or '+'}{hours.zfill(2)}{minutes.zfill(2)}"
        return datetime.strptime(f"{written} {zone}", "%b %d, %Y, %I:%M %p %z").isoformat()
    except ValueError:
        return None
