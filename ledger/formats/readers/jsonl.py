"""What `export --format jsonl` writes: a task's nodes, one a line, the root first."""

from typing import Any

from msgspec import json

from ledger.formats.drafts import Json, Key, NodeDraft, TaskDraft
from ledger.formats.fields import as_text, key_of, mapping, microseconds, text
from ledger.formats.readers.base import FormatReader, MalformedRecordError
from ledger.log.events import KINDS, STATUSES
from ledger.tasks.views import arguments_of
from ledger.values import decode

FIELDS = {"input": "action", "output": "result", "error": "error", "context": "context"}
"""The field that shows each role. Where it does not show the value exactly, `replay.stored` has that as well."""


def stored_form(line: Json, role: str) -> bytes:
    """Return a line's value as the ledger had it."""
    exact = mapping(mapping(line.get("replay")).get("stored"))
    return json.encode(exact[role] if role in exact else line.get(FIELDS[role]))


class JsonlReader(FormatReader):
    format = "jsonl"
    whole_runs = False
    _task: TaskDraft | None = None

    @staticmethod
    def recognises(record: Any) -> bool:
        return mapping(record).keys() >= {"node_id", "parent_id", "task_id", "input_fingerprint", "action"}

    def add(self, record: Any) -> None:
        line = mapping(record)
        if not self.recognises(line) or line.get("kind") not in KINDS or line.get("status") not in STATUSES:
            raise MalformedRecordError("it is not a node with a known `kind` and `status`")
        if line["parent_id"] is None:
            name = text(line["task_id"]) or self.stem
            self._task = TaskDraft(name=name, identity=f"jsonl/{line.get('id')}", agent=text(line.get("agent")))
            self._keys: dict[str, Key | None] = {as_text(line["node_id"]): None}
            self._root, self._head = line.get("id"), mapping(line.get("replay")).get("head")
            return
        if self._task is None or as_text(line["parent_id"]) not in self._keys:
            raise MalformedRecordError("its parent is not on an earlier line")
        action, result, error, context = (decode(stored_form(line, role), None) for role in FIELDS)
        key = self._keys[as_text(line["node_id"])] = key_of(line.get("id"))
        node = NodeDraft(self._task, key, text(line.get("name")) or "step", line["kind"], status=line["status"])
        node.parent, node.agent = self._keys[as_text(line["parent_id"])], text(line.get("agent"))
        node.caller = None if line.get("caller") in (None, self._root) else key_of(line["caller"])
        node.start, node.end = microseconds(line.get("started_at")), microseconds(line.get("ended_at"))
        node.arguments, node.result, node.context = arguments_of(action), result, mapping(context)
        node.error = None if error is None else as_text(mapping(error).get("message", line.get("error")))
        node.metrics, node.baggage = mapping(line.get("metrics")), mapping(line.get("baggage"))
        # The head follows the nodes, and stays at the one that was current.
        node.in_subagent = self._head in self._keys and self._head != line["node_id"]
        self.outbox.nodes.append(node)
