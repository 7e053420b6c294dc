"""Finding the task that an imported run belongs in, or choosing a name for a new one."""

from collections.abc import Iterable

from blobstore.sql import Session
from ledger.formats.drafts import KEY_BITS, Json, Key, TaskDraft
from ledger.log.ids import NodeId, TaskId, derived_node_id
from ledger.log.index import TaskRow
from ledger.store.storage import Storage
from ledger.tasks.change import MAX_NAME, Change
from ledger.tasks.lookup import task_named
from ledger.tasks.task import Task

_SUFFIX_BYTES = 4


class Target:
    """The task for a draft, as it was when it was looked up. `row` is None if it is yet to be created."""

    def __init__(self, storage: Storage, session: Session, draft: TaskDraft, identity: str) -> None:
        self.draft, self.identity = draft, identity
        storage.use(storage.log.guard.secret)
        keyed, index = storage.require_secret().keyed_hash, storage.log.state.index
        # Ids come from unmasked text. They are keyed so that they cannot confirm a guess of it.
        self._digest = keyed(b"import " + identity.encode("utf-8", "surrogatepass"))
        self.root = derived_node_id(TaskId(self._digest), b"root")
        self.row: TaskRow | None = None
        if draft.joins:
            self.row = task_named(storage, session, draft.name)
        elif root := index.node(session, self.root):
            self.row = index.task_numbered(session, root.task)
        self.task = Task.of(storage, self.row) if self.row else Task.new(storage)
        self.nodes = self.row.nodes if self.row else 0
        self._events = self.row.events if self.row else 0
        self.name = draft.name
        if draft.joins:
            self.root = self.task.head
        elif not self.row:
            self.task.head = self.root
        self._salt = TaskId(keyed(b"import " + self.task.id))
        self._created = int.from_bytes(self.task.id[:6]) * 1000

    def id_of(self, key: Key) -> NodeId:
        return derived_node_id(self._salt, key.to_bytes(24), key >> KEY_BITS or self._created)

    def choose_name(self, session: Session, taken: set[str]) -> None:
        """Name a new task as the file does, with a suffix if another run has that name."""
        stem = self.name = self.draft.name if self.draft.joins or len(self.draft.name) < MAX_NAME - 32 else "imported"
        size = _SUFFIX_BYTES
        while not self.draft.joins and (self.name in taken or task_named(self.task.storage, session, self.name)):
            self.name, size = f"{stem}-{self._digest[:size].hex()}", size + 1
        taken.add(self.name)

    def is_unchanged(self, session: Session) -> bool:
        row = self.row and self.task.storage.log.state.index.task(session, self.task.id)
        return (row.events if row else 0) == self._events

    def stored_labels(self) -> tuple[str, str | None]:
        """The task's id and agent, masked."""
        if self.row:
            return self.task.name, self.task.agent
        mask, agent = self.task.storage.masker.label, short(self.draft.agent)
        return mask(self.name, {}), agent and mask(agent, {})

    def begin(self, origin: Json, started: int | None, task_input: object = None) -> Change:
        """A change to the task, which creates it if need be."""
        change = Change(self.task)
        if self.row is None:
            agent = short(self.draft.agent)
            change.start_task(
                self.name, task_input=task_input, agent=agent, context=self.context(origin), started=started
            )
        return change

    def context(self, origin: Json) -> Json:
        return {"imported": origin} | ({"metadata": self.draft.metadata} if self.draft.metadata else {})


def still_absent(session: Session, targets: Iterable[Target]) -> bool:
    """Under the write lock: whether no other writer has made one of the new tasks, or taken its name."""
    return not any(
        task_named(each.task.storage, session, each.name) or each.task.storage.log.state.index.node(session, each.root)
        for each in targets
        if each.row is None
    )


def short(label: str | None) -> str | None:
    return label if label and len(label) <= MAX_NAME else None
