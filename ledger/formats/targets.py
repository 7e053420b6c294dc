"""Finding the task that an imported run belongs in, or choosing a name for a new one."""

from collections.abc import Mapping, Sequence
from itertools import chain, count

from ledger.formats.drafts import KEY_BITS, Json, Key, TaskDraft
from ledger.formats.fields import present
from ledger.log.commits import NoSuchNode, Precondition, TaskAt
from ledger.log.ids import NodeId, TaskId, derived_node_id
from ledger.log.rows import TaskRow
from ledger.store.queries import FindEachTask, FindTask
from ledger.store.storage import Storage
from ledger.tasks.change import MAX_NAME, MAX_STORED_NAME, Change
from ledger.tasks.lookup import name_leads_to, named
from ledger.tasks.task import Task
from ledger.values import UNMASKED, Masker

_SUFFIX_BYTES = 4
_ALWAYS_FITS = 32


class Target:
    """The task for a draft, as it was when it was looked up. `row` is None if it is yet to be created."""

    def __init__(self, storage: Storage, draft: TaskDraft, identity: str, row: TaskRow | None) -> None:
        self.draft, self.identity, self.row, self.name = draft, identity, row, draft.name
        self.task = Task.of(storage, row) if row else Task.new(storage)
        self.root = self.task.head if draft.joins else _root_of(storage, identity)
        if row is None:
            self.task.head = self.root
        self.nodes = row.nodes if row else 0
        self._salt = TaskId(_keyed(storage, self.task.id))
        self._created = int.from_bytes(self.task.id[:6]) * 1000

    def id_of(self, key: Key) -> NodeId:
        return derived_node_id(self._salt, key.to_bytes(24), key >> KEY_BITS or self._created)

    async def is_current(self) -> bool:
        """Say whether the task has had no event since it was looked up."""
        (now,) = await find_targets(self.task.storage, {self.draft: self.identity})
        return (now.row and now.row.events) == (self.row and self.row.events)

    def preconditions(self, *, unchanged: bool) -> list[Precondition]:
        """A new task must still be absent, and its name free. With `unchanged`, an old one must have no new events."""
        if self.row is None:
            return [name_leads_to(self.task.storage, self.name, None), NoSuchNode(self.root)]
        return [TaskAt(self.task.id, self.row.events)] if unchanged else []

    def stored_labels(self) -> tuple[str, str | None]:
        """The task's id and agent, masked."""
        if self.row:
            return self.task.name, self.task.agent
        mask, agent = self.task.storage.masker.label, name_if_fits(self.draft.agent, self.task.storage.masker)
        return mask(self.name, {}), agent and mask(agent, {})

    def begin(self, origin: Json, started: int | None, task_input: object = None) -> Change:
        """A change to the task, which creates it if need be."""
        change = Change(self.task)
        if self.row is None:
            agent, context = name_if_fits(self.draft.agent, self.task.storage.masker), self.context(origin)
            change.start_task(self.name, task_input=task_input, agent=agent, context=context, started=started)
        return change

    def context(self, origin: Json) -> Json:
        return {"imported": origin} | present(title=self.draft.title, metadata=self.draft.metadata)


def _keyed(storage: Storage, identity: str | bytes) -> bytes:
    """Ids come from unmasked text. They are keyed so that they cannot confirm a guess of it."""
    data = identity.encode("utf-8", "surrogatepass") if isinstance(identity, str) else identity
    return storage.keyed_hash(b"import " + data)


def _root_of(storage: Storage, identity: str) -> NodeId:
    return derived_node_id(TaskId(_keyed(storage, identity)), b"root")


async def find_targets(storage: Storage, identities: Mapping[TaskDraft, str]) -> list[Target]:
    """Look up the task of each draft, all in one query."""
    keys = storage.keys
    asked = [
        named(storage, draft.name) if draft.joins else FindTask(node=_root_of(storage, identity))
        for draft, identity in identities.items()
    ]
    rows = await storage.query(FindEachTask(asked))
    if storage.keys is not keys:
        return await find_targets(storage, identities)
    return [Target(storage, *pair, row) for pair, row in zip(identities.items(), rows, strict=True)]


async def choose_names(storage: Storage, targets: Sequence[Target]) -> None:
    """Name each new task as its file does, with a suffix if another run has that name."""
    taken = {target.name for target in targets if target.row is None and target.draft.joins}
    unnamed = [target for target in targets if target.row is None and not target.draft.joins]
    for size in chain([0], count(_SUFFIX_BYTES)):
        if not unnamed:
            return
        for target in unnamed:
            stem = target.draft.name if len(target.draft.name) < MAX_NAME - 32 else "imported"
            target.name = f"{stem}-{_keyed(storage, target.identity)[:size].hex()}" if size else stem
        rows, clashing = await storage.query(FindEachTask([named(storage, each.name) for each in unnamed])), []
        for target, row in zip(unnamed, rows, strict=True):
            if row or target.name in taken:
                clashing.append(target)
            taken.add(target.name)
        unnamed = clashing


def name_if_fits(label: str | None, masker: Masker = UNMASKED) -> str | None:
    """The label, unless an event would refuse it. Masking can make it much longer."""
    if not label or len(label) > MAX_NAME:
        return None
    return label if len(label) <= _ALWAYS_FITS or len(masker.label(label, {}).encode()) <= MAX_STORED_NAME else None
