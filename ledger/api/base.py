"""What each group of a ledger's methods stands on."""

from typing import Any

from ledger.log import Log
from ledger.store.storage import Storage


class LedgerBase:
    def __init__(self, url: str, storage: Storage, *, reveal: bool = True) -> None:
        self.url = url
        self.storage = storage
        self.reveal = reveal
        """Whether reads give the originals of masked text. If not, they give tokens, as the command line does."""

    @property
    def log(self) -> Log:
        return self.storage.log

    def __repr__(self) -> str:
        return f"<Ledger {self.log.database.location}>"


class BlockingLedgerBase:
    def __init__(self, asynchronous: Any) -> None:
        self.asynchronous = asynchronous
        """The `Ledger` behind this object."""
