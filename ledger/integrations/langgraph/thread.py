"""One LangGraph thread as a task: catching up with it, and adding checkpoints and writes."""

import re
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT
from msgspec import Struct, structs

from blobstore import Blob, Digest
from blobstore.sql import Session
from ledger.bridge import run_blocking
from ledger.errors import FileSystemStateError, TraceNotInitializedError
from ledger.integrations.langgraph.codec import Codec
from ledger.integrations.langgraph.packing import Packing
from ledger.integrations.langgraph.timeline import (
    AGENT,
    FIRST_READ,
    HIDDEN,
    KEY,
    MARK,
    MARK_EVERY,
    PAGE_ROLE,
    WRITES,
    Address,
    Saved,
    Timeline,
    events_between,
    is_ours,
    space_of,
)
from ledger.log import Logged
from ledger.log.events import Event, NodeAdded, Noted
from ledger.log.ids import NodeId, format_id, new_node_id
from ledger.trace.change import MAX_NAME, Change, NodeSpec, commit_blocking
from ledger.trace.lookup import open_task, task_named
from ledger.trace.storage import Storage
from ledger.trace.task import Task
from ledger.values import Encoded, Originals, fingerprint_of_stored

_BATCH = 100
_PATIENCE = 0.02
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class _Queued(Struct, eq=False):
    change: Change
    after: Address | None
    woken: threading.Condition
    taken: bool = False
    done: bool = False
    error: BaseException | None = None


class Thread:
    """Hold `lock` around each use. Other processes may write to the same thread, or erase it."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.storage, self.name = storage, name
        self.lock = threading.Lock()
        self._write_ended = threading.Condition(self.lock)
        self._under_way: list[tuple[Address, bool]] = []
        self._queue: list[_Queued] = []
        self._use(None, 0)

    def _use(self, task: Task | None, start: int) -> None:
        self.task = task
        self.timeline = Timeline(task or Task.new(self.storage), start)
        self._unshown: dict[Address, list[Blob]] = {}

    def refresh(self) -> None:
        """Catch up with every acknowledged write."""
        storage, known, stop = self.storage, self.task, self.timeline.stop

        def news(session: Session) -> tuple[Task | None, int, list[Logged]]:
            if (row := task_named(storage, session, self.name)) is None:
                return None, 0, []
            is_known = known is not None and row.uuid == known.id
            task, start = (known, stop) if is_known else (Task.of(storage, row), max(0, row.events - FIRST_READ))
            return task, start, events_between(storage.log, session, row, start, row.events)

        task, start, events = run_blocking(storage.log.read(news))
        if task is not known:
            self._use(task, start)
        for _, event in events:
            self.timeline.add(event)
        self.timeline.records.begin()

    def _start(self) -> Task:
        while self.task is None:
            run_blocking(open_task(self.storage, self.name, agent=AGENT))
            self.refresh()
        return self.task

    def _commit(self, change: Change, packing: Packing | None = None, *, after: Address | None = None) -> None:
        """Return once the change is durable. The lock is let go meanwhile.

        Writes are of no use until the checkpoint that they come `after` is saved. So those that are ahead of it wait
        a moment to share its commit, or an earlier one's.
        """
        for number, (page, _) in enumerate(packing.pages if packing else ()):
            change.blobs.append(page)
            change.events[0].blobs[f"{PAGE_ROLE}{number}"] = page.digest
        self._queue.append(queued := _Queued(change, after, threading.Condition(self.lock)))
        queued.woken.wait_for(lambda: queued.done or self._is_due(queued), _PATIENCE)
        if not queued.taken:
            self._commit_queue(change.task)
        queued.woken.wait_for(lambda: queued.done)
        if queued.error:
            raise queued.error
        if packing and change.task is self.task:
            packing.committed()

    def _is_due(self, queued: _Queued) -> bool:
        return not queued.taken and (queued.after is None or self.timeline.has(queued.after))

    def _commit_queue(self, task: Task) -> None:
        batch = [queued for queued in self._queue if queued.change.task is task]
        for queued in batch:
            self._queue.remove(queued)
            queued.taken = True
        changes = [queued.change for queued in batch]
        # What the others are told if this thread is interrupted.
        error: BaseException | None = FileSystemStateError("the commit was interrupted, and may not have happened")
        self.lock.release()
        try:
            commit_blocking(*changes, decide=lambda session: self._free_ids(session, changes))
            error = None
        except Exception as failure:
            error = failure
        finally:
            self.lock.acquire()
            for queued in batch:
                queued.done, queued.error = True, error
                queued.woken.notify()
        for change in changes if error is None and task is self.task else ():
            self.timeline.originals.add(change.originals, change.events[-1].blobs.get("sealed"))
            for event in change.events:
                self.timeline.add(event)
        for queued in filter(self._is_due, self._queue):
            queued.woken.notify()

    def _free_ids(self, session: Session, changes: Iterable[Change]) -> bool:
        """A checkpoint that was saved before, here or in another thread, cannot give its id to a second node."""
        nodes = [event.body for change in changes for event in change.events if "state" in event.blobs]
        for node in nodes:
            if is_ours(node) and node.version is None and self.storage.log.state.index.node(session, node.id):
                node.id, node.version = new_node_id(), format_id(node.id)
        return True

    def _write(self, step: Address, *, is_checkpoint: bool, work: Callable[[Change], None]) -> None:
        """A step's writes and the checkpoint after it hold the same values, so one waits to refer to the other."""
        self._write_ended.wait_for(lambda: (step, not is_checkpoint) not in self._under_way)
        self._under_way.append((step, is_checkpoint))
        try:
            self.timeline.records.begin()
            try:
                work(Change(self._start()))
            except TraceNotInitializedError:  # It was erased, so nothing that is remembered can be referred to.
                self.refresh()
                work(Change(self._start()))
        finally:
            self._under_way.remove((step, is_checkpoint))
            self._write_ended.notify_all()

    def put(
        self, codec: Codec, namespace: str, parent: str | None, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        space, identifier = space_of(namespace), checkpoint["id"]
        step = space, parent or ""
        # A mark can vouch only for a run of events with none unread, such as a callback handler's.
        if (parent and not self.timeline.has(step)) or (self._needs_mark() and self.timeline.has_gaps):
            self.refresh()

        def work(change: Change) -> None:
            timeline = self.timeline
            packing = Packing(timeline.records, codec, change.originals, namespace, is_checkpoint=True)
            for channel, value in checkpoint["channel_values"].items():
                packing.add(channel, value)
            about = {"checkpoint": {**checkpoint, "id": None, "channel_values": None}, "metadata": metadata}
            record = packing.finish({"parent": parent}, about)
            before = timeline.get(step) if parent else None
            outer = [(space_of(ns), its_id) for ns, its_id in (metadata.get("parents") or {}).items()]
            follows = before or (timeline.get(outer[-1]) if outer else None)
            run, stored_id = metadata.get("run_id"), _stored_id(change, identifier)
            uuid = NodeId(stored_id) if isinstance(stored_id, bytes) else None
            change.add_node(
                NodeSpec(
                    name=_step_name(before, checkpoint, metadata),
                    id=uuid,
                    version=None if uuid else identifier,
                    result=_shown(self._unshown.pop(step, [record])),
                    parent=follows.node if follows else change.task.head,
                    agent=AGENT,
                    key=KEY + bytes.fromhex(space),
                    baggage={"run_id": str(run)} if run else None,
                    moves_head=not namespace,
                )
            )
            change.blobs.append(record)
            change.events[0].blobs["state"] = record.digest
            if self._needs_mark():
                position, greatest = timeline.next_mark()
                change.note(MARK, {"before": position, "greatest": greatest and _stored_id(change, greatest)})
            self._commit(change, packing)
            if saved := timeline.get((space, identifier)) if timeline is self.timeline else None:
                saved.seen = versions_seen(checkpoint)

        self._write(step, is_checkpoint=True, work=work)

    def _needs_mark(self) -> bool:
        return self.timeline.length - self.timeline.marked >= MARK_EVERY

    def put_writes(
        self,
        codec: Codec,
        namespace: str,
        identifier: str,
        task_id: str,
        task_path: str,
        writes: Sequence[tuple[int, str, Any]],
    ) -> None:
        address = space_of(namespace), identifier
        stops = [(channel, value) for _, channel, value in writes if channel in (ERROR, INTERRUPT)]

        def work(change: Change) -> None:
            timeline = self.timeline
            packing = Packing(timeline.records, codec, change.originals, namespace, is_checkpoint=False)
            for _, channel, value in writes:
                packing.add(channel, value)
            record = packing.finish({"task": task_id, "path": task_path, "indexes": [write[0] for write in writes]})
            change.blobs.append(record)
            change.add(Noted(WRITES, {"at": [address[0], _stored_id(change, identifier)]}), {"value": record.digest})
            for channel, value in stops[:1]:  # No checkpoint follows, so a node of its own shows why.
                saved, failed = timeline.get(address), channel == ERROR
                change.add_node(
                    NodeSpec(
                        name=task_path.rpartition("__pregel_pull, ")[2][:MAX_NAME] or "task",
                        status="failed" if failed else "waiting",
                        result=_shown([record]),
                        error=value if failed else None,
                        parent=saved.node if saved else change.task.head,
                        agent=AGENT,
                        key=KEY,
                        moves_head=False,
                    )
                )
            self._commit(change, packing, after=address)
            latest = timeline.latest.get(address[0])
            if not stops and timeline is self.timeline and (latest is None or identifier >= latest.address[1]):
                self._unshown.setdefault(address, []).append(record)

        self._write(address, is_checkpoint=False, work=work)

    def hide(self, checkpoints: Iterable[Saved]) -> None:
        """Take checkpoints out of every listing. Their values stay, because later checkpoints are built on them."""
        addresses = [saved.address for saved in checkpoints]
        if addresses:
            change = Change(self._start())
            stored = [[space, _stored_id(change, identifier)] for space, identifier in addresses]
            for start in range(0, len(stored), _BATCH):
                change.note(HIDDEN, {"at": stored[start : start + _BATCH]})
            self._commit(change)

    def events(self) -> list[Event]:
        """Return the events that a copy of the thread needs. Marks speak of positions, which a copy changes."""
        logged = run_blocking(self.storage.log.task_events(self.timeline.task.id)) or []
        return [
            event
            for _, event in logged
            if is_ours(event.body) or (type(event.body) is Noted and event.body.topic in (WRITES, HIDDEN))
        ]

    def take_in(self, events: Sequence[Event], originals: Originals) -> None:
        """Add another thread's events. Records name each other by digest, so they are shared as they are."""
        task, nodes = self._start(), dict[NodeId | None, NodeId]()
        root = task.head
        for start in range(0, len(events), _BATCH):
            change, batch = Change(task), events[start : start + _BATCH]
            change.originals.update(originals if start == 0 else {})
            digests: set[Digest] = set()
            for event in batch:
                body, blobs = event.body, {role: digest for role, digest in event.blobs.items() if role != "sealed"}
                if isinstance(body, NodeAdded):
                    nodes[body.id] = new_node_id()
                    version = body.version or (format_id(body.id) if "state" in blobs else None)
                    body = structs.replace(
                        body, id=nodes[body.id], parent=nodes.get(body.parent, root), version=version
                    )
                change.add(body, blobs)
                digests.update(blobs.values())
            found = run_blocking(self.storage.blobs.get_many(digests))
            change.blobs += [Blob(digest, data, task.id) for digest, data in found.items()]
            self._commit(change)


def _stored_id(change: Change, identifier: str) -> str | bytes:
    if isinstance(identifier, str) and _UUID.fullmatch(identifier):
        return bytes.fromhex(identifier.replace("-", ""))
    return change.label(identifier, "a checkpoint id")


def _shown(records: list[Blob]) -> Encoded:
    """A step's result is what its graph nodes wrote. With one node, as is usual, that blob is stored already."""
    blob = records[0]
    if len(records) > 1:
        blob = Blob.of(b"[%b]" % b",".join([record.data for record in records]), blob.group)
    return Encoded(blob, fingerprint_of_stored(blob.data), True)


def versions_seen(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: dict(versions) for name, versions in checkpoint["versions_seen"].items()}


def _step_name(before: Saved | None, checkpoint: Checkpoint, metadata: CheckpointMetadata) -> str:
    """Name a checkpoint after the graph nodes that ran since its parent."""
    source = str(metadata.get("source") or "loop")
    if source != "loop":
        return source[:MAX_NAME]
    seen = before.seen if before else None
    ran = [] if seen is None else [name for name, now in checkpoint["versions_seen"].items() if now != seen.get(name)]
    return ", ".join(name for name in ran if name not in ("__input__", INTERRUPT))[:MAX_NAME] or "step"
