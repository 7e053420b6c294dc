"""Which calls of a task a resumed run can expect, as a pure function of the task's checked tree."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from blobstore import Digest, digest_of
from ledger.log.events import CallEvent, Logged, Status
from ledger.log.notes import PassedOver, RunEnded, note_in
from ledger.recording.steps import Steps, Wait
from ledger.tasks.tree import Node, TaskTree

SESSION_SIZE, DIGEST_SIZE = 8, 15
TIMEOUT = 2.0
"""Seconds for which a replay waits on another task or thread that makes no progress."""


def new_session() -> bytes:
    """A session is a run from its first line, with all the attempts that resume it."""
    return os.urandom(SESSION_SIZE)


class MatchKey(NamedTuple):
    """The parts of a call's `key`. It names the caller by its slot, since ids differ from attempt to attempt."""

    session: bytes
    caller: bytes
    observed: bool
    digest: bytes

    def pack(self) -> bytes:
        return self.session + self.caller + bytes([self.observed]) + self.digest

    @classmethod
    def of(cls, call: CallEvent) -> "MatchKey | None":
        key = call.key
        return cls(key[:8], key[8:16], bool(key[16]), key[17:]) if key and len(key) == 32 else None


def slot_of(key: bytes, occurrence: int) -> bytes:
    return digest_of(b"%b %d" % (key, occurrence))[:8]


@dataclass(eq=False)
class RecordedCall:
    call: CallEvent
    key: MatchKey
    blobs: dict[str, Digest]
    began: int
    """The log index of its start."""
    node: Node | None = None
    """None if it had not finished at the point of resuming."""
    is_pending: bool = False
    required: bool = True
    """The program is expected to make this call again."""
    retried: bool = False
    """It did not end well and the program did not get past it, so it is no result to give back."""
    claimed: bool = False
    done: bool = False
    position: int = -1

    @cached_property
    def slot(self) -> bytes:
        return slot_of(self.key.pack(), self.call.occurrence)

    @cached_property
    def returned(self) -> "Future[None]":
        return Future()

    @property
    def status(self) -> Status:
        if self.node is None:
            return "running"
        return "completed" if "completed" in (self.node.status, self.node.call.status) else self.node.call.status

    @property
    def label(self) -> str:
        return self.node.label if self.node else "an unfinished call"

    def await_cancellation(self) -> Steps:
        """Give whatever cancelled the call the time to do so again."""
        assert self.node is not None
        yield Wait(Future(), (self.node.ended - self.node.started) / 1e6 + TIMEOUT)


def _keyed_call(node: Node) -> CallEvent:
    """A question that was asked again by hand stands for the call that first asked it."""
    if node.call.key is None and node.call.status == "waiting" and node.parent:
        for sibling in node.parent.children:
            if sibling.call.key and sibling.blobs.get("input") == node.blobs.get("input"):
                return sibling.call
    return node.call


def _finished(node: Node) -> Iterator[RecordedCall]:
    if key := MatchKey.of(call := _keyed_call(node)):
        yield RecordedCall(call, key, node.blobs, node.changes[0].seq, node)


class RecordedCalls:
    """The calls of one session, by default the last, on the path to `target`."""

    def __init__(self, tree: TaskTree, target: Node, session: bytes | None = None) -> None:
        self.tree, self.target, self.path = tree, target, target.path()
        found = sorted(self._gather(tree), key=lambda record: record.began)
        own = [record.key.session for record in found if not record.key.observed] or [r.key.session for r in found]
        self.session = session or (own[-1] if own else new_session())
        self.sessions = list(dict.fromkeys(own))
        """Every session on the path, in order."""
        self.by_slot: dict[bytes, RecordedCall] = {}
        self._last_new = -1
        self._by_id: dict[bytes, RecordedCall] = {}
        for record in found:
            if record.key.session == self.session:
                if record.slot not in self.by_slot:
                    self._last_new = record.began
                self._by_id[record.node.id if record.node else record.call.id] = record
                self.by_slot[record.slot] = record  # A later attempt replaces an earlier one.
        self._add_callers(tree)
        self.inside: dict[bytes, list[RecordedCall]] = {}
        for record in self.by_slot.values():
            self.inside.setdefault(record.key.caller, []).append(record)
        self._judge(tree.notes)

    def has_begun_others(self, record: RecordedCall) -> bool:
        return any(not inner.key.observed for inner in self.inside.get(record.slot, ()))

    def session_with(self, digest: bytes) -> bytes | None:
        """Find the first session that made this call outside any other."""
        keys = (MatchKey.of(node.call) for node in self.path)
        return next(
            (key.session for key in keys if key and key == MatchKey(key.session, bytes(8), False, digest)), None
        )

    def _gather(self, tree: TaskTree) -> Iterator[RecordedCall]:
        path = self.path
        # Calls of worker processes hang beside the path, from the node at which their work was handed over.
        anchors = path if self.target is tree.current else path[:-1]
        beside = [child for node in anchors for child in node.children if not child.call.moves_head]
        reached = {node.id for node in anchors}
        for node in path:
            yield from _finished(node)
        while beside:
            if (node := beside.pop()).call.key:
                reached.add(node.id)
                beside += (child for child in node.children if not child.call.moves_head)
                yield from _finished(node)
        for seq, event in tree.pending.values():
            call = event.body
            if isinstance(call, CallEvent) and (key := MatchKey.of(call)) and call.parent in tree.by_id:
                parent = tree.by_id[call.parent]
                later = path[parent.depth : parent.depth + 2]
                # If the path had already gone on when the call began, the call belongs to another branch.
                on_path = later[:1] == [parent] and (len(later) == 1 or later[1].added.seq > seq)
                if on_path if call.moves_head else parent.id in reached:
                    yield RecordedCall(call, key, event.blobs, seq, is_pending=True)

    def _add_callers(self, tree: TaskTree) -> None:
        """Calls that were running at the target, and finished only after it."""
        missing = {record.key.caller for record in self.by_slot.values()}.difference(self.by_slot, [bytes(8)])
        for node in tree.nodes if missing else ():
            for record in _finished(node):
                if record.slot in missing and record.slot not in self.by_slot:
                    record.node = None
                    self.by_slot[record.slot] = record
                    missing.add(record.key.caller)

    def _judge(self, notes: list[Logged]) -> None:
        by_id = self._by_id
        typed = ((seq, note_in(event.body)) for seq, event in notes)
        own = [(seq, n) for seq, n in typed if isinstance(n, RunEnded | PassedOver) and n.session == self.session.hex()]
        endings = [(seq, note) for seq, note in own if isinstance(note, RunEnded) and not note.worker]
        got_past = max([self._last_new, *(seq for seq, ending in endings if not ending.error)])
        for record in self.by_slot.values():
            if record.node and record.status in ("cancelled", "waiting"):
                record.retried = record.node.added.seq > got_past
            elif record.node and record.status == "failed" and "error" not in record.blobs:
                record.retried = record.node.added.seq > got_past  # A stream that reported its own failure.
            if record.key.observed or not record.call.moves_head or (record.retried and record.status != "cancelled"):
                record.required = False
        for seq, note in own:
            listed = [by_id[call] for call in map(bytes.fromhex, note.calls) if call in by_id]
            if isinstance(note, PassedOver):
                for record in listed if bytes.fromhex(note.replacement) in by_id else ():
                    record.required = False
            elif any(at >= seq and ending.error == note.error for at, ending in endings):
                self._note_fatal(listed, seq)
        for record in self.by_slot.values():
            caller = self.by_slot.get(record.key.caller) if record.required else None
            while caller and not caller.required and caller.retried:
                caller.required, caller = True, self.by_slot.get(caller.key.caller)

    def _note_fatal(self, failed: list[RecordedCall], run_ended: int) -> None:
        """Their failure ended a run. Calls that only cleaned up after it need not be made again."""
        ends = [record.node.added.seq for record in failed if record.node]
        for record in failed:
            record.retried = record.status != "completed"
            record.required &= record.status == "cancelled"
        for record in self.by_slot.values() if ends else ():
            if min(ends) < record.began < run_ended:
                record.required = False
