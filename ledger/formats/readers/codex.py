"""Codex rollouts: Responses items, wrapped with their times, among the events shown to the user."""

from pathlib import Path
from typing import Any

from ledger.formats.drafts import Json, Key, NodeDraft, Outbox, Reference, TaskDraft
from ledger.formats.fields import (
    as_text,
    key_of,
    mapping,
    microseconds,
    number,
    parse_embedded,
    present,
    rest,
    text,
    without_copies,
)
from ledger.formats.readers.base import FormatReader
from ledger.formats.readers.branch import Branch, RecentDict, RecordKeys
from ledger.formats.readers.messages import Conversation
from ledger.usage.reading import reply_context, usage_metrics

_WRAPPERS = ("session_meta", "response_item", "event_msg", "turn_context", "compacted", "token_usage_record")
_METADATA = ("cwd", "cli_version", "source", "git", "forked_from_id", "parent_thread_id", "history_base")
_COMMAND_OUTPUTS = ("stdout", "stderr", "formatted_output")
_REASONING_COPIES = ("agent_reasoning", "agent_reasoning_raw_content", "Reasoning")
_REMEMBERED_CALLS = 200


class CodexReader(FormatReader):
    format = "codex"
    whole_runs = False

    def __init__(self, path: Path, outbox: Outbox) -> None:
        super().__init__(path, outbox)
        self._keys = RecordKeys()
        self._thread: _Thread | None = None

    @staticmethod
    def recognises(record: Any) -> bool:
        line = mapping(record)
        if "payload" in line:
            return line.get("type") in _WRAPPERS
        return _is_bare_header(line) or line.get("record_type") == "state"

    def add(self, record: Any) -> None:
        line = mapping(record)
        header = mapping(line.get("payload")) if line.get("type") == "session_meta" else {}
        header = line if _is_bare_header(line) else header
        if self._thread is None or self._thread.ends_at(header):
            name = text(header.get("id"))
            metadata: Json = {field: header[field] for field in _METADATA if field in header}
            identity = f"{self.format}/{name or key_of(record)}"
            task = TaskDraft(name=name or self.stem, identity=identity, agent=self.format, metadata=metadata)
            # A revert starts a new rollout of the same thread, in a file whose name ends `THREAD_ROLLOUT`.
            rollout = self.stem.partition(f"{name}_")[2] or task.name
            self._thread = _Thread(Branch(task, self.outbox), header, rollout)
        self._thread.add(self._keys.next(record)[0], record, header)


class _Thread:
    """Reads the lines of one rollout into a branch."""

    def __init__(self, branch: Branch, header: Json, rollout: str) -> None:
        self._branch, self._conversation, self._rollout = branch, Conversation(branch), rollout
        self._provider = header.get("model_provider")
        self._own_from = number(header.get("subagent_history_start_ordinal")) or 0
        self._spoken = self._inherited = False
        self._calls: RecentDict[str, NodeDraft] = RecentDict(_REMEMBERED_CALLS)
        self._failures: RecentDict[str, str] = RecentDict(_REMEMBERED_CALLS)
        """Events say that a call failed before its output is written."""
        self._prompts: list[Any] = []
        """The node before each user turn, which a rollback returns to."""
        self._turn_start: list[Any] = []
        self._prompt_marker: str | None = None
        self._origin: Any = None
        """The oldest thread whose history this one has copied, or else itself."""
        self._turn: Any = None
        self._request: Any = None
        self._total: Any = None
        self._recorded: Json | None = None
        spawn = mapping(mapping(mapping(header.get("source")).get("subagent")).get("thread_spawn"))
        if parent := text(spawn.get("parent_thread_id") or header.get("parent_thread_id")):
            branch.caller = Reference(parent, (branch.task.name,))
        base = mapping(header.get("history_base"))
        if base:
            branch.tip = Reference(branch.task.name, (f"{base.get('thread_id')}:{base.get('end_ordinal_exclusive')}",))
            branch.task.has_request = rollout != branch.task.name

    def ends_at(self, header: Json) -> bool:
        """Whether this header begins a second rollout on one stream. A fork repeats its source's header at once."""
        is_other = header.get("id") != self._branch.task.name
        return self._spoken and is_other and microseconds(header.get("timestamp")) is not None

    def add(self, key: Key, record: Any, header: Json) -> None:
        line, branch = mapping(record), self._branch
        line_type, payload = line.get("type"), mapping(line.get("payload"))
        branch.begin(key, line.get("timestamp"))
        self._inherited = (number(line.get("ordinal")) or 0) < self._own_from
        item = payload if line_type == "response_item" else {} if "payload" in line else line
        if text(item.get("type")):
            self._item(item)
        elif line_type == "event_msg":
            self._event(payload, line.get("ordinal"))
        elif line_type == "token_usage_record":
            self._recorded = usage_metrics(payload.get("usage"))
            self._count(line_type, payload, self._recorded, payload.get("response_id"))
        else:
            if line_type == "turn_context":
                branch.model = text(payload.get("model")) or branch.model
            elif header and not self._spoken:
                self._origin = header.get("forked_from_id") or header.get("id")
            branch.add_step(line_type or (header and "session_meta"), payload or record)

    def _item(self, item: Json) -> None:
        branch, call_id = self._branch, text(item.get("call_id"))
        self._spoken, before = True, len(branch.outbox.nodes)
        self._conversation.add(item)
        if item.get("role") == "user":
            self._request = item.get("content")
        if call_id is None:
            return
        for node in branch.outbox.nodes[before:]:
            if node.kind == "tool":
                self._calls.put(call_id, node)
        if (call := self._calls.get(call_id)) and call.status != "pending":
            if call.status == "completed" and (cause := self._failures.get(call_id)):
                branch.fail(call, cause)
            if call.name.endswith("spawn_agent"):
                self._started(call, mapping(parse_embedded(call.result)).get("agent_id"))

    def _started(self, call: NodeDraft, thread: Any) -> None:
        if text(thread):
            call.context = call.context | {"subagent_id": thread}
            self._branch.anchor(call)

    def _event(self, event: Json, ordinal: Any) -> None:
        branch, event_type = self._branch, event.get("type")
        # Newer releases wrap in `item_completed` what older ones gave as events of many types.
        item = mapping(event.get("item")) if event_type == "item_completed" else event
        if event_type == "token_count":
            self._token_count(mapping(event.get("info")))
        elif item.get("type") not in _REASONING_COPIES:
            self._follow_turns(item)
            outputs = {name: event[name] for name in _COMMAND_OUTPUTS if name in event}
            fields = rest(event, ("type", *outputs)) | without_copies(outputs, event.get("aggregated_output"))
            node = branch.add_step(event_type, fields)
            if event_type == "task_started" and ordinal is not None:
                node.context["position"] = f"{self._rollout}:{ordinal}"
                branch.anchor(node)
            elif item.get("type") in ("user_message", "UserMessage"):
                branch.note_request(node, item.get("message") or item.get("content"))
            self._outcome(node, item)

    def _follow_turns(self, event: Json) -> None:
        branch, event_type = self._branch, event.get("type")
        if event_type == "task_started":
            self._turn_start, self._turn = [branch.tip], event.get("turn_id")
        elif event_type in ("user_message", "UserMessage"):
            # A release may mark one prompt in both ways.
            is_copy = not self._turn_start and self._prompt_marker not in (None, event_type)
            self._prompt_marker = None if is_copy else event_type
            if not is_copy:
                self._prompts.append(self._turn_start.pop() if self._turn_start else branch.tip)
        elif event_type == "thread_rolled_back" and type(event.get("num_turns")) is int:
            kept = max(len(self._prompts) - event["num_turns"], 0)
            if kept < len(self._prompts):
                branch.tip = self._prompts[kept]
                del self._prompts[kept:]

    def _outcome(self, step: NodeDraft, event: Json) -> None:
        """Give what an event says to the call that it is about or, if there is none, to its own step."""
        call_id = text(event.get("call_id") or event.get("event_id") or event.get("id")) or ""
        call = self._calls.get(call_id)
        if call and call.name.endswith("spawn_agent"):
            self._started(call, event.get("new_thread_id") or event.get("agent_thread_id"))
        if event.get("type") == "turn_aborted":
            step.status = "cancelled"
        elif cause := _failure(event):
            if call and call.status == "pending":
                self._failures.put(call_id, cause)
            elif call is None or call.status != "failed":
                self._branch.fail(call or step, cause)

    def _token_count(self, info: Json) -> None:
        """The event is sent again, with the same total, when rate limits change, and after a `token_usage_record`."""
        total, metrics = info.get("total_token_usage"), usage_metrics(info.get("last_token_usage"))
        # After a compaction it gives only a total, which is the size of the context and was not paid for.
        if "input_tokens" not in metrics or (total and total == self._total):
            return
        recorded, self._total, self._recorded = self._recorded, total, None
        if not recorded or recorded.get("total_tokens") != metrics["total_tokens"]:
            # The event names no response. A fork copies it with a new time, and with all of these unchanged.
            copied = [self._origin, self._turn, self._request, total, info.get("last_token_usage")]
            self._count("token_count", info, metrics, self._origin and total and f"codex-{key_of(copied):030x}")

    def _count(self, name: str, record: Json, metrics: Json, response_id: Any) -> None:
        """Give usage to the latest reply or, if that has its own already, to a step."""
        if not metrics:
            return
        node = self._conversation.reply
        self._conversation.end_reply()
        if node is None or node.metrics:
            node = self._branch.add_step(name, record)
            node.context |= present(model=self._branch.model)
        node.metrics = usage_metrics(metrics, repeated=self._inherited)
        node.context = node.context | reply_context(response_id=response_id, provider=self._provider)
        self._branch.outbox.revise(node)


def _failure(event: Json) -> str | None:
    """Why the command, patch, MCP call or turn that an event reports went wrong, if it did."""
    result, error = mapping(event.get("result")), event.get("error")
    if event.get("type") == "error":
        return text(event.get("message")) or "error"
    if cause := mapping(error).get("message") or error or result.get("Err"):
        return as_text(cause)
    if number(event.get("exit_code")):
        return f"exit code {event['exit_code']}"
    if event.get("status") in ("failed", "declined"):
        return str(event["status"])
    return "failed" if event.get("success") is False or mapping(result.get("Ok", result)).get("isError") else None


def _is_bare_header(line: Json) -> bool:
    """Early rollouts have no wrappers: a header, then bare items."""
    return "id" in line and "timestamp" in line and "instructions" in line and "type" not in line
