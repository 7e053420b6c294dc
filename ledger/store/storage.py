"""An open log with the masking that goes with its secret."""

import atexit
import weakref
from contextlib import suppress

from blobstore import BlobStore
from ledger.errors import LedgerError
from ledger.log import Log
from ledger.log.keys import Secret
from ledger.store.baggage import baggage_entries, baggage_term, entry_bytes
from ledger.values import UNMASKED, Masker, MaskingRules, encode

_OPEN: weakref.WeakSet[Log] = weakref.WeakSet()


class Storage:
    def __init__(self, log: Log, rules: MaskingRules | None = None) -> None:
        self.log = log
        self.blobs: BlobStore = log.blobs
        self.secret: Secret | None = None
        self.masker = Masker(None, rules)
        _OPEN.add(log)
        weakref.finalize(self, _close_soon, log).atexit = False

    async def unlock(self) -> None:
        """Read the log and look for its secret. Do this before masking anything."""
        self.use(await self.log.read(lambda _: self.log.guard.secret))

    def use(self, secret: Secret | None) -> None:
        if secret is not None and (self.secret is None or secret.root != self.secret.root):
            self.masker = Masker(secret.masking_key, self.masker.rules)
        self.secret = secret or self.secret

    def require_secret(self) -> Secret:
        if self.secret is None:
            raise self.log.guard.missing_key()
        return self.secret

    def alias(self, name: str) -> bytes:
        return self.require_secret().keyed_hash(b"task " + name.encode("utf-8", "surrogatepass"))

    def as_stored(self, label: str) -> str:
        """Mask a name for a query. One that is already masked, as when copied from a listing, stays as it is."""
        return label if "[masked:" in label else self.masker.label(label, {})

    def baggage_terms(self, baggage: object) -> tuple[int, ...]:
        """Keyed hashes of unmasked entries: they reveal nothing, and a change of masking rules cannot hide a match."""
        keyed = self.require_secret().keyed_hash
        entries = baggage_entries(encode(baggage, UNMASKED, {}).blob.data)
        return tuple({baggage_term(keyed(entry)): None for entry in entries})

    def baggage_term(self, path: str, value: str) -> int:
        escaped = UNMASKED.text(path, {}), UNMASKED.text(value, {})
        return baggage_term(self.require_secret().keyed_hash(entry_bytes(*escaped)))


def _close_soon(log: Log) -> None:
    """A collector can run inside a transaction, so the closing is left to the database's thread."""
    if not log.closed:
        with suppress(LedgerError):
            log.database.submit(lambda: _close_quietly(log))


def _close_quietly(log: Log) -> None:
    with suppress(LedgerError):
        log.close()


@atexit.register
def _close_all() -> None:
    for log in list(_OPEN):
        _close_quietly(log)
