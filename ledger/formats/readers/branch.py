"""Builds one line of a run: messages, replies, and tool calls joined to their results."""

from collections import deque
from typing import Any, Generic, TypeVar

from ledger.formats.drafts import KEY_BITS, Json, Key, NodeDraft, Outbox, Reference, TaskDraft
from ledger.formats.fields import as_arguments, as_text, content_of, key_of, microseconds, number, present
from ledger.formats.links import anchors_of
from ledger.formats.titles import request_in
from ledger.log.events import Kind
from ledger.usage.reading import usage_metrics

K = TypeVar("K")
V = TypeVar("V")

REMEMBERED_RECORDS = 50_000
_OPEN_CALLS = 2_000
_ERROR_CHARACTERS = 500


class RecentDict(Generic[K, V]):
    """A mapping that keeps at least its newest `size` entries, so that memory does not grow with the file."""

    def __init__(self, size: int = REMEMBERED_RECORDS) -> None:
        self._size = size
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        found = self._new.get(key)
        return self._old.get(key) if found is None else found

    def put(self, key: K, value: V) -> None:
        if len(self._new) >= self._size:
            self._old, self._new = self._new, {}
        self._new[key] = value


class RecordKeys:
    """Keys for the lines of a log. Each depends on its own line only, so a damaged line shifts no other."""

    def __init__(self) -> None:
        self._seen: RecentDict[Key, int] = RecentDict()

    def next(self, record: Any) -> tuple[Key, bool]:
        """The record's key, and whether it repeats an earlier one exactly."""
        key = key_of(record)
        repeats = self._seen.get(key) or 0
        self._seen.put(key, repeats + 1)
        return (key_of([str(key), repeats]), True) if repeats else (key, False)


class Branch:
    """Adds nodes one after another. Call `begin` or `chain` for each record, then what the record holds."""

    def __init__(self, task: TaskDraft, outbox: Outbox, *, model: str | None = None) -> None:
        self.task = task
        self.outbox = outbox
        self.model = model
        self.agent = task.agent
        self.tip: Key | Reference | None = None
        self.caller: Key | Reference | None = None
        self.in_subagent = False
        self.last_reply: NodeDraft | None = None
        self.time: int | None = None
        self.key = Key(0)
        self._made = 0
        self._unread_time: Any = None
        self._open: dict[str | None, deque[NodeDraft]] = {}
        self._open_count = 0

    def begin(self, key: Key, timestamp: Any) -> None:
        self.key, self._made, self.time = key, 0, microseconds(timestamp)
        self._unread_time = timestamp if self.time is None else None
        self.outbox.unread_time = self.outbox.unread_time or self._unread_time

    def chain(self, record: Any, timestamp: Any = None) -> None:
        """Begin a record that has no id of its own. Its key is a hash of it and of all the records before it."""
        self.begin(key_of([str(self.key), record]), timestamp)

    def add(
        self, name: str, kind: Kind, arguments: Any = None, result: Any = None, context: Json | None = None
    ) -> NodeDraft:
        node = NodeDraft(
            task=self.task,
            key=Key((self.time or 0) << KEY_BITS | self.key + self._made),
            name=name,
            kind=kind,
            parent=self.tip,
            in_subagent=self.in_subagent,
            caller=self.caller,
            agent=self.agent,
            start=self.time,
            end=self.time,
            arguments=arguments,
            result=result,
            context=context or {},
        )
        if self._unread_time:
            node.context["timestamp"] = self._unread_time
        self._made += 1
        self.tip = node.key
        self.outbox.nodes.append(node)
        return node

    def add_step(self, name: Any, record: Any) -> NodeDraft:
        """Add a record that is neither a message nor a call."""
        name = name if isinstance(name, str) and name else "record"
        return self.add(name, "step", record if isinstance(record, dict) else {"value": record})

    def message(self, role: str, content: Any, context: Json | None = None) -> NodeDraft:
        node = self.add(role, "message", {"content": content_of(content)}, context=context)
        if role == "user" and not node.context.get("isMeta"):
            self.note_request(node, content)
        return node

    def note_request(self, node: NodeDraft, content: Any) -> None:
        """The first thing that the user asks for gives the task its title."""
        # A sub-agent's prompt will do only if its file is all that there is of the task.
        if not self.task.has_request and (not self.in_subagent or isinstance(self.tip, Reference)):
            node.request = request_in(content)
            self.task.has_request = bool(node.request)

    def reply(self, content: Any, reasoning: Any = None, context: Json | None = None) -> NodeDraft:
        """Add a model's turn. The tool calls that it makes follow as nodes of their own."""
        result = present(content=content_of(content), reasoning=reasoning) if content or reasoning else {}
        context = context or {}
        if self.model:
            context.setdefault("model", self.model)
        self.last_reply = self.add("assistant", "model", result=result, context=context)
        return self.last_reply

    def extend(self, reply: NodeDraft, content: Any, reasoning: Any = None) -> None:
        """Add a later part to a reply that spans several records."""
        for field, more in (("content", content_of(content)), ("reasoning", reasoning)):
            if more:
                earlier = reply.result.get(field)
                reply.result = reply.result | {field: _joined(earlier, more) if earlier else more}
        reply.end, self.last_reply = self.time or reply.end, reply
        self.outbox.revise(reply)

    def call(
        self, name: Any, arguments: Any, call_id: Any = None, *, kind: Kind = "tool", answered_as: Any = None
    ) -> NodeDraft:
        """Add a call, which is pending until `answer` finds it by `answered_as`, or else by its id."""
        call_id = None if call_id is None else _id_text(call_id)
        context = {"call_id": call_id} if call_id else {}
        if self.model:
            context["model"] = self.model
        node = self.add(str(name or "tool"), kind, as_arguments(arguments), context=context)
        node.status, node.end = "pending", None
        if call_id and kind == "tool" and self.last_reply:
            self.last_reply.tool_calls += ({"id": call_id, "name": node.name},)
            self.outbox.revise(self.last_reply)
        self._open.setdefault(call_id if answered_as is None else _id_text(answered_as), deque()).append(node)
        self._open_count += 1
        if self._open_count > _OPEN_CALLS:
            self._claim(next(iter(self._open)))
        return node

    def abandon_calls(self) -> None:
        """Stop waiting for results, so that a call id used again is not matched to an older call."""
        self._open.clear()
        self._open_count = 0

    @property
    def waiting(self) -> list[NodeDraft]:
        return [node for calls in self._open.values() for node in calls]

    def answer(self, call_id: Any, result: Any, *, failed: bool = False, details: Json | None = None) -> NodeDraft:
        """Give a result to the oldest open call with this id, or of any id if there is none.

        A result that no call asked for is kept as a node of its own.
        """
        wanted = next(iter(self._open), None) if call_id is None else _id_text(call_id)
        node = self._claim(wanted) if wanted in self._open else None
        node = node or self.add("tool_result", "step", context=present(call_id=call_id))
        node.result, node.end = content_of(result), self.time
        node.status = "completed"
        if failed:
            self.fail(node, node.result)
        if details:
            node.context = node.context | {"details": details}
        self.outbox.revise(node)
        return node

    def fail(self, node: NodeDraft, cause: Any) -> None:
        # A long text is left out, not cut short: masking would not recognise half of a secret.
        said = as_text(cause)
        node.status = "failed"
        node.error = said if 0 < len(said) <= _ERROR_CHARACTERS else "the call failed; see its result"
        self.outbox.revise(node)

    def anchor(self, node: NodeDraft) -> None:
        """Let other files refer to a node. Call it again whenever its context gains an id."""
        node.anchors = anchors_of(self.task.name, node.name, node.arguments, node.context)
        self.outbox.revise(node)

    def _claim(self, call_id: str | None) -> NodeDraft:
        waiting = self._open[call_id]
        if len(waiting) == 1:
            del self._open[call_id]
        self._open_count -= 1
        return waiting.popleft()


def count_whole_run(nodes: list[NodeDraft], usage: Json, cost_usd: Any) -> None:
    """Keep the totals that a source states for a run, where its nodes have no such figures of their own.

    They go on the first reply, which stays the same node while the run and its totals grow.
    """
    first = next((node for node in nodes if node.kind == "model"), None)
    if first is None or any("cost_usd" in node.metrics for node in nodes):
        return
    counted = [node for node in nodes if "total_tokens" in node.metrics]
    # Programs write a cost of 0 when they know no price.
    if totals := usage_metrics({} if counted else usage, cost_usd=number(cost_usd) or None):
        for node in counted:  # Or each would be priced as well, on top of the run's cost.
            node.metrics = node.metrics | {"cost_usd": 0.0}
        first.metrics, first.has_run_totals = first.metrics | totals, True
        first.context["run_totals"] = list(totals)


def _id_text(call_id: Any) -> str:
    """Data frames turn the whole numbers of a column with gaps into floats."""
    return str(call_id).removesuffix(".0") if isinstance(call_id, float) else str(call_id)


def _joined(earlier: Any, more: Any) -> Any:
    if isinstance(earlier, str) and isinstance(more, str):
        return f"{earlier}\n\n{more}"
    return _parts(earlier) + _parts(more)


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
