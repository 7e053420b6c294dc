"""One LangGraph thread as a task: which checkpoints and writes it has, and adding more.

A checkpoint is a node whose `state` is its record, whose `version` is its id and whose `key` tells its namespace.
Writes are notes, because LangGraph may save them before their checkpoint. A note also hides checkpoints.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from blake3 import blake3
from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT
from msgspec import Struct, structs

from blobstore import Blob, Digest
from ledger.bridge import run_blocking
from ledger.errors import TraceNotInitializedError
from ledger.integrations.langgraph.codec import Codec
from ledger.integrations.langgraph.records import Packing, Records
from ledger.log.events import Event, NodeAdded, Noted
from ledger.log.ids import NodeId, new_node_id
from ledger.trace.change import MAX_NAME, Change, NodeSpec, commit_blocking
from ledger.trace.lookup import open_task, task_named
from ledger.trace.storage import Storage
from ledger.trace.task import Task
from ledger.values import Encoded, Originals, fingerprint_of_stored, unmask_text

AGENT = "langgraph"
_KEY = b"lg"
_WRITES, _HIDDEN = "langgraph.writes", "langgraph.hidden"
_LARGE_ROLE = "large"
_BATCH = 100

Address = tuple[str, str]
"""A short hash of the namespace, and the checkpoint's id."""


def space_of(namespace: str) -> str:
    return namespace and blake3(namespace.encode("utf-8", "surrogatepass")).hexdigest(8)


class Saved(Struct, gc=False):
    address: Address
    node: NodeId
    record: str
    hidden: bool = False
    seen: Mapping[str, Any] | None = None
    """Its `versions_seen`, once it was read or written here."""


class Thread:
    """Hold `lock` around each use. Other processes may write to the same thread, or erase it."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.storage, self.name = storage, name
        self.lock = threading.Condition(threading.Lock())
        self._under_way: list[tuple[Address, bool]] = []
        self._use(None)

    def _use(self, task: Task | None) -> None:
        self.task = task
        self.originals: Originals = {}
        self.records = Records(task or Task.new(self.storage), self.originals)
        self.checkpoints: dict[Address, Saved] = {}
        self.latest: dict[str, Saved] = {}
        self.writes: dict[Address, dict[int, str]] = {}
        """Names of records, by the position of their event."""
        self.events: dict[int, Event] = {}
        self._unshown: dict[Address, list[Encoded]] = {}
        self._folded = self._nodes_folded = self._notes_folded = 0

    def refresh(self) -> None:
        """Catch up with every acknowledged write."""
        run_blocking(self._refresh())
        self.records.begin()

    async def _refresh(self) -> None:
        def current(session: Any) -> tuple[Task, int] | None:
            row = task_named(self.storage, session, self.name)
            return (Task.of(self.storage, row), row.events) if row else None

        task, count = await self.storage.log.read(current) or (None, 0)
        if task is None or self.task is None or task.id != self.task.id:
            self._use(task)
        if self.task is None or count == self._folded:
            return
        try:
            tree = await self.task.tree()
        except TraceNotInitializedError:
            self._use(None)
            return
        self.originals.update(await self.task.originals())
        logged = [node.added for node in tree.nodes[self._nodes_folded :]] + tree.notes[self._notes_folded :]
        for _, event in sorted(logged, key=lambda each: each.seq):
            self._fold(event)
        self._folded = tree.last.event.position + 1
        self._nodes_folded, self._notes_folded = len(tree.nodes), len(tree.notes)

    def _fold(self, event: Event) -> None:
        """Folding this handle's own events again, in order among those of others, changes nothing."""
        body = event.body
        if type(body) is NodeAdded and body.key and body.key.startswith(_KEY) and body.agent == AGENT:
            if "state" in event.blobs:
                space, identifier = address = self._address(body.key[len(_KEY) :].hex(), body.version or "")
                saved = self.checkpoints[address] = Saved(address, body.id, self.records.announce(event.blobs["state"]))
                if space not in self.latest or identifier >= self.latest[space].address[1]:
                    self.latest[space] = saved
        elif type(body) is Noted and body.topic == _WRITES:
            record = self.records.announce(event.blobs["value"])
            self.writes.setdefault(self._address(*body.facts["at"]), {})[event.position] = record
        elif type(body) is Noted and body.topic == _HIDDEN:
            for stored in body.facts["at"]:
                self.checkpoints[self._address(*stored)].hidden = True
            self.latest = {saved.address[0]: saved for saved in sorted(self.visible(), key=lambda each: each.address)}
        else:
            return
        self.events[event.position] = event
        for role, digest in event.blobs.items():
            if role.startswith(_LARGE_ROLE):
                self.records.announce(digest, large=True)

    def _address(self, space: str, stored_id: str) -> Address:
        return space, unmask_text(stored_id, self.originals)

    def visible(self) -> list[Saved]:
        return [saved for saved in self.checkpoints.values() if not saved.hidden]

    def find(self, namespace: str, identifier: str | None) -> Saved | None:
        space = space_of(namespace)
        saved = self.checkpoints.get((space, identifier)) if identifier else self.latest.get(space)
        return None if saved is None or saved.hidden else saved

    def _start(self) -> Task:
        while self.task is None:
            run_blocking(open_task(self.storage, self.name, agent=AGENT))
            self.refresh()
        return self.task

    def _commit(self, change: Change, packing: Packing | None = None, *, continued: bool = False) -> None:
        """The lock is let go meanwhile, so that the thread's other writes can share the commit."""
        for number, blob in enumerate(packing.large.values() if packing else ()):
            change.blobs.append(blob)
            change.events[0].blobs[f"{_LARGE_ROLE}{number}"] = blob.digest
        self.lock.release()
        try:
            commit_blocking(change)
        finally:
            self.lock.acquire()
        if change.task is not self.task:
            return
        self.originals.update(change.originals)
        for event in change.events:
            if event.position not in self.events:
                self._fold(event)
        while self._folded in self.events:
            self._folded += 1
        if packing:
            packing.committed(continued=continued)

    def _write(self, step: Address, *, is_checkpoint: bool, work: Callable[[Change], None]) -> None:
        """A step's writes and the checkpoint after it hold the same values, so one waits to refer to the other."""
        self.lock.wait_for(lambda: (step, not is_checkpoint) not in self._under_way)
        self._under_way.append((step, is_checkpoint))
        try:
            self.records.begin()
            try:
                work(Change(self._start()))
            except TraceNotInitializedError:  # It was erased, so nothing that is remembered can be referred to.
                self.refresh()
                work(Change(self._start()))
        finally:
            self._under_way.remove((step, is_checkpoint))
            self.lock.notify_all()

    def put(
        self, codec: Codec, namespace: str, parent: str | None, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> None:
        space = space_of(namespace)
        if parent and (space, parent) not in self.checkpoints:
            self.refresh()

        def work(change: Change) -> None:
            packing = Packing(self.records, codec, change.originals, namespace)
            for channel, value in checkpoint["channel_values"].items():
                packing.add(channel, value)
            about = {"checkpoint": {**checkpoint, "channel_values": None}, "metadata": metadata}
            record = packing.finish({"parent": parent}, about)
            before = self.checkpoints.get((space, parent or ""))
            outer = [(space_of(ns), identifier) for ns, identifier in (metadata.get("parents") or {}).items()]
            follows = before or (self.checkpoints.get(outer[-1]) if outer else None)
            run = metadata.get("run_id")
            change.add_node(
                NodeSpec(
                    name=_step_name(before, checkpoint, metadata),
                    result=self._shown(self._unshown.pop((space, parent or ""), [])) or record,
                    state=record,
                    parent=follows.node if follows else change.task.head,
                    agent=AGENT,
                    version=checkpoint["id"],
                    key=_KEY + bytes.fromhex(space),
                    baggage={"run_id": str(run)} if run else None,
                    moves_head=not namespace,
                )
            )
            self._commit(change, packing, continued=True)
            if saved := self.checkpoints.get((space, checkpoint["id"])):
                saved.seen = versions_seen(checkpoint)

        self._write((space, parent or ""), is_checkpoint=True, work=work)

    def _shown(self, writes: list[Encoded]) -> Encoded | None:
        """A step's result is what its graph nodes wrote. With one node, as is usual, that blob is stored already."""
        if len(writes) < 2:
            return writes[0] if writes else None
        data = b"[%b]" % b",".join([each.blob.data for each in writes])
        return Encoded(Blob.of(data, self.records.task.id), fingerprint_of_stored(data), True)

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
            packing = Packing(self.records, codec, change.originals, namespace)
            for _, channel, value in writes:
                packing.add(channel, value)
            record = packing.finish({"task": task_id, "path": task_path, "indexes": [write[0] for write in writes]})
            change.note(_WRITES, {"at": [address[0], change.label(identifier, "a checkpoint id")]}, record)
            for channel, value in stops[:1]:  # No checkpoint follows, so a node of its own shows why.
                saved, failed = self.checkpoints.get(address), channel == ERROR
                change.add_node(
                    NodeSpec(
                        name=task_path.rpartition("__pregel_pull, ")[2][:MAX_NAME] or "task",
                        status="failed" if failed else "waiting",
                        result=record,
                        error=value if failed else None,
                        parent=saved.node if saved else change.task.head,
                        agent=AGENT,
                        key=_KEY,
                        moves_head=False,
                    )
                )
            self._commit(change, packing)
            latest = self.latest.get(address[0])
            if not stops and (latest is None or identifier >= latest.address[1]):
                self._unshown.setdefault(address, []).append(record)

        self._write(address, is_checkpoint=False, work=work)

    def hide(self, checkpoints: Iterable[Saved]) -> None:
        """Take checkpoints out of every listing. Their values stay, because later checkpoints are built on them."""
        addresses = [saved.address for saved in checkpoints]
        if addresses:
            change = Change(self._start())
            stored = [[space, change.label(identifier)] for space, identifier in addresses]
            for start in range(0, len(stored), _BATCH):
                change.note(_HIDDEN, {"at": stored[start : start + _BATCH]})
            self._commit(change)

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
                    body = structs.replace(body, id=nodes[body.id], parent=nodes.get(body.parent, root))
                change.add(body, blobs)
                digests.update(blobs.values())
            found = run_blocking(self.storage.blobs.get_many(digests))
            change.blobs += [Blob(digest, data, task.id) for digest, data in found.items()]
            self._commit(change)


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
