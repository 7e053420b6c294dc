"""What each group of a ledger's methods stands on."""

from typing import Any

from ledger.log.log import Log
from ledger.log.rows import TaskRow
from ledger.store.local import log_of
from ledger.store.queries import EVERY_TASK
from ledger.store.storage import Storage
from ledger.tasks.task import Task


class LedgerBase:
    _scope = EVERY_TASK
    """The tasks that searches, investigations and bundles may reach. The server narrows it for each token."""

    def __init__(self, url: str, storage: Storage, *, reveal: bool = True) -> None:
        self.url = url
        self.storage = storage
        self.reveal = reveal
        """Whether reads give the originals of masked text. If not, they give tokens, as the command line does."""

    @property
    def _log(self) -> Log:
        return log_of(self.storage)

    def _open_task(self, row: TaskRow) -> Task:
        return Task.of(self.storage, row, reveal=self.reveal)

    def __repr__(self) -> str:
        return f"<Ledger {self.storage.store.location}>"


class BlockingLedgerBase:
    def __init__(self, asynchronous: Any) -> None:
        self.asynchronous = asynchronous
        """The `Ledger` behind this object."""
