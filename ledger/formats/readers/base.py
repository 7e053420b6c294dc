"""The base class of the readers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from ledger.errors import InvalidInputError
from ledger.formats.drafts import Json, Outbox, TaskDraft
from ledger.formats.readers.branch import Branch


class MalformedRecordError(InvalidInputError):
    """A record is JSON, but not what its format requires."""


class FormatReader(ABC):
    """Reads the records of one file, in order, into an outbox."""

    format: ClassVar[str]
    whole_runs = True
    """Each record is a run, so a malformed one is dropped whole. If False, its nodes stay: later ones follow them."""

    def __init__(self, path: Path, outbox: Outbox) -> None:
        """`path` is the file's, without its suffixes. Its last part names runs that have no name."""
        self.path = path
        self.stem = path.name
        self.outbox = outbox

    @staticmethod
    @abstractmethod
    def recognises(record: Any) -> bool:
        """Whether this record shows that the file is in this format."""

    @abstractmethod
    def add(self, record: Any) -> None:
        """Read one record, or raise `MalformedRecordError`."""

    def release(self) -> None:  # noqa: B027 - most readers hold nothing back
        """Put out whatever was held back. This is called before each batch is stored."""

    @contextmanager
    def anonymous_run(
        self, identity: Any, metadata: Json, *, name: Any = None, agent: str | None = None, model: str | None = None
    ) -> Iterator[Branch]:
        """Give a branch for a whole run that has no id that can be trusted to be unique.

        The run is then identified by how it opens: everything up to its first user message.
        """
        name, first = str(name or self.stem), len(self.outbox.nodes)
        task = TaskDraft(name=name, identity=repr(identity), agent=agent, metadata=metadata, anonymous=True)
        yield Branch(task, self.outbox, model=model)
        if not (nodes := self.outbox.nodes[first:]):
            raise MalformedRecordError("the run has no messages")
        opening = next((node for node in nodes if node.name == "user"), nodes[0])
        task.identity += f"/{opening.key:x}"


def objects(value: Any, what: str) -> list[Json]:
    """A field that must be a list of objects, or be absent."""
    if value is None:
        return []
    if not isinstance(value, list):
        raise MalformedRecordError(f"`{what}` is not a list")
    for position, item in enumerate(value):
        if not isinstance(item, dict):
            raise MalformedRecordError(f"`{what}[{position}]` is not an object")
    return value
