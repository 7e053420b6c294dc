"""Claude Code: session and sub-agent transcripts, and the output of `--output-format stream-json`.

Lines form a tree through `parentUuid`. The lines of one reply, the results of its parallel calls and
the notes about them branch too, without being forks, so links are followed between *turns* instead.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ledger.formats.drafts import Json, Key, NodeDraft, Outbox, Reference, TaskDraft
from ledger.formats.fields import as_text, key_of, mapping, rest, text, without_copies
from ledger.formats.links import DELEGATING_TOOLS, prompt_alias
from ledger.formats.readers.base import FormatReader, MalformedRecordError
from ledger.formats.readers.branch import Branch, RecentDict, RecordKeys
from ledger.formats.readers.messages import split_blocks
from ledger.usage.reading import reply_context, usage_metrics

_SETTINGS = ("cwd", "gitBranch", "version", "userType", "entrypoint", "slug")
_ENVELOPE = {*_SETTINGS, "type", "uuid", "parentUuid", "sessionId", "session_id", "isSidechain", "agentId", "timestamp"}
_MESSAGE_ENVELOPE = _ENVELOPE | {"message", "toolUseResult", "tool_use_result", "sourceToolAssistantUUID", "promptId"}
_NOTES = ("file-history-snapshot", "queue-operation")
_RECORDS_BEFORE_SESSION = 1_000
_OPEN_REPLIES = 100


@dataclass(slots=True)
class _Turn:
    """A prompt, or a reply with all that it caused. What continues from any of its lines continues from `tip`."""

    tip: Key | Reference | None
    caller: Key | Reference | None = None
    agent: str | None = None
    in_subagent: bool = False


class _Session:
    def __init__(self, task: TaskDraft, outbox: Outbox) -> None:
        self.branch = Branch(task, outbox)
        self.latest: dict[str | None, _Turn] = {None: _Turn(None, agent=task.agent)}
        """The latest turn of each sub-agent. The key None is the main conversation."""
        self.settings = tuple(task.metadata.get(name) for name in _SETTINGS)
        self.linked = False


class ClaudeCodeReader(FormatReader):
    format = "claude-code"
    whole_runs = False

    def __init__(self, path: Path, outbox: Outbox) -> None:
        super().__init__(path, outbox)
        self._keys = RecordKeys()
        self._turns: RecentDict[tuple[_Session, str], _Turn] = RecentDict()
        self._replies: RecentDict[tuple[_Session, str], tuple[NodeDraft, _Turn]] = RecentDict(_OPEN_REPLIES)
        self._sessions: RecentDict[str, _Session] = RecentDict(_OPEN_REPLIES)
        self._session: _Session | None = None
        self._early: list[Any] = []
        self._usage: tuple[Any, Json] = None, {}
        """The latest usage object, with its metrics."""
        self._delegations: RecentDict[tuple[str, str], tuple[Key, str]] = RecentDict()

    @staticmethod
    def recognises(record: Any) -> bool:
        line = mapping(record)
        if line.get("type") in ("user", "assistant"):
            return isinstance(line.get("message"), dict)
        return "type" in line and ("sessionId" in line or "leafUuid" in line or line["type"] in _NOTES)

    def add(self, record: Any) -> None:
        line = mapping(record)
        session_id = text(line.get("sessionId") or line.get("session_id"))
        if self._session is None:
            self._early.append(record)
            if (session_id and "uuid" in line) or len(self._early) >= _RECORDS_BEFORE_SESSION:
                self.release()
            return
        if session_id and session_id != self._session.branch.task.name:
            # A resumed session goes on from the old one's lines under a new id, and stays in its task.
            starts = line.get("type") in ("user", "system") and "uuid" in line and not _parent_of(line)
            self._session = self._sessions.get(session_id) or (self._open(line) if starts else self._session)
        self._read(self._session, record)

    def release(self) -> None:
        early, self._early = self._early, []
        if early:
            named = [line for line in map(mapping, early) if text(line.get("sessionId") or line.get("session_id"))]
            self._session = self._open(named[-1] if named else {"identity": key_of(early[0])})
            for record in early:
                self._read(self._session, record)

    def _open(self, line: Json) -> _Session:
        name = line.get("sessionId") or line.get("session_id")
        metadata = {setting: line[setting] for setting in _SETTINGS if setting in line}
        identity = f"{self.format}/{name or line['identity']}"
        task = TaskDraft(name=name or self.stem, identity=identity, agent=self.format, metadata=metadata)
        session = _Session(task, self.outbox)
        self._sessions.put(task.name, session)
        return session

    def _read(self, session: _Session, record: Any) -> None:
        line, branch = mapping(record), session.branch
        key, repeated = self._keys.next(record)
        uuid = text(line.get("uuid"))
        if repeated and uuid:  # Resuming and compacting write earlier lines again.
            return
        branch.begin(key, line.get("timestamp"))
        speaker = text(line.get("agentId") or line.get("parent_tool_use_id")) if uuid else None
        speaker = speaker or ("sidechain" if line.get("isSidechain") else None)
        turn = self._turn_before(session, line, speaker)
        message = line.get("message")
        if line.get("type") == "assistant" and isinstance(message, dict) and "content" in message:
            turn = self._assistant(session, turn, line, message)
        elif line.get("type") == "user" and isinstance(message, dict) and "content" in message:
            turn = self._user(session, turn, line, message)
        elif line.get("type") == "progress":  # It only says that a hook, a command or a sub-agent is still running.
            _enter(branch, turn)
        else:
            _enter(branch, turn)
            node = branch.add_step(line.get("type"), rest(line, _ENVELOPE) if line else record)
            if line.get("is_error") is True or line.get("level") == "error":
                branch.fail(node, text(line.get("result") or line.get("content")) or line.get("subtype"))
        turn.tip = branch.tip
        session.latest[speaker] = turn
        if uuid:
            self._turns.put((session, uuid), turn)

    def _turn_before(self, session: _Session, line: Json, speaker: str | None) -> _Turn:
        parent = _parent_of(line)
        if parent and (turn := self._turns.get((session, parent))):
            session.linked = True
            return turn
        opens = line.get("type") == "user" and line.get("parentUuid", "") is None
        if speaker and (opens or speaker not in session.latest):
            return self._delegated(session, line, speaker)
        if opens and session.linked:  # The first prompt was edited.
            return _Turn(None, agent=self.format)
        return session.latest[speaker]

    def _delegated(self, session: _Session, line: Json, speaker: str) -> _Turn:
        """Start a sub-agent under the call that asked for it, known by the agent's id or by its prompt."""
        task = session.branch.task.name
        prompt = prompt_alias(as_text(mapping(line.get("message")).get("content")))
        found = self._delegations.get((task, speaker)) or self._delegations.get((task, prompt))
        if found:
            return _Turn(found[0], found[0], found[1], in_subagent=True)
        call = Reference(task, (speaker, prompt))
        return _Turn(session.latest[None].tip or call, call, "subagent", in_subagent=True)

    def _assistant(self, session: _Session, before: _Turn, line: Json, message: Json) -> _Turn:
        branch = session.branch
        calls, content, thinking = split_blocks(message["content"], "tool_use")
        if not all(call.get("name") for call in calls):
            raise MalformedRecordError("a tool call has no name")
        branch.model = text(message.get("model"))
        reply_id = text(message.get("id"))
        if reply_id and (started := self._replies.get((session, reply_id))):
            reply, turn = started
            _enter(branch, turn)
            branch.extend(reply, content, thinking)
        else:
            turn = _enter(branch, _Turn(before.tip, before.caller, before.agent, before.in_subagent))
            reply = branch.reply(content, thinking, _context(session, line) | reply_context(response_id=reply_id))
            if reply_id:
                self._replies.put((session, reply_id), (reply, turn))
        # Every line of a reply repeats its usage, and only the output count grows.
        if (usage := message.get("usage")) != self._usage[0]:
            self._usage = usage, usage_metrics(usage)
        metrics = self._usage[1]
        if metrics.get("total_tokens", 0) > reply.metrics.get("total_tokens", 0):
            reply.metrics = metrics
        if line.get("isApiErrorMessage"):
            reply.status, reply.error = "failed", as_text(content)
        for call in calls:
            node = branch.call(call["name"], call.get("input"), call.get("id"))
            self._remember(branch, node)
        return turn

    def _user(self, session: _Session, before: _Turn, line: Json, message: Json) -> _Turn:
        branch = session.branch
        results, content, _ = split_blocks(message["content"], "tool_result")
        # Text that Claude Code adds between the results of parallel calls does not start a turn.
        joins = results or (line.get("isMeta") and branch.waiting)
        turn = _enter(branch, before if joins else _Turn(before.tip, before.caller, before.agent, before.in_subagent))
        for block in results:
            node = branch.answer(block.get("tool_use_id"), block.get("content"), failed=bool(block.get("is_error")))
            details = mapping(line.get("toolUseResult") or line.get("tool_use_result"))
            if details := _new_details(details, node) | rest(line, _MESSAGE_ENVELOPE):
                node.context = node.context | {"details": details}
            self._remember(branch, node)
        if content or not results:
            branch.message("user", content, _context(session, line))
        return turn

    def _remember(self, branch: Branch, call: NodeDraft) -> None:
        """Note a call that starts a sub-agent, whose lines may be in this file or in one of their own."""
        if call.name in DELEGATING_TOOLS or "agentId" in call.context.get("details", ()):
            branch.anchor(call)
            for anchor in call.anchors:
                self._delegations.put((anchor.scope, anchor.alias), (call.key, anchor.agent or "subagent"))


def _parent_of(line: Json) -> str | None:
    return text(line.get("parentUuid") or line.get("logicalParentUuid"))


def _enter(branch: Branch, turn: _Turn) -> _Turn:
    branch.tip, branch.caller, branch.agent, branch.in_subagent = turn.tip, turn.caller, turn.agent, turn.in_subagent
    return turn


def _context(session: _Session, line: Json) -> Json:
    """A message's other fields, with the folder, branch and version only where they change."""
    context = rest(line, _MESSAGE_ENVELOPE)
    settings = tuple(map(line.get, _SETTINGS))
    if settings != session.settings:
        session.settings = settings
        context |= {name: line[name] for name in _SETTINGS if name in line}
    return context


def _new_details(details: Json, call: NodeDraft) -> Json:
    """What `toolUseResult` adds to the call's arguments and result, most of which it repeats."""
    if not details:
        return details
    if isinstance(details.get("file"), dict):
        details = details | {"file": rest(details["file"], ("content", "base64"))}
    arguments = mapping(call.arguments).values()
    repeated = [name for name, value in details.items() if type(value) is list and value in arguments]
    if isinstance(details.get("content"), list):
        repeated.append("content")
    return without_copies(rest(details, repeated), call.result, *arguments)
