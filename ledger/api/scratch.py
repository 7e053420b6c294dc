"""A ledger that lasts only as long as one test needs it."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ledger.api.ledger import Ledger
from ledger.bridge import run_blocking
from ledger.log.log import Log
from ledger.store.local import LocalStore
from ledger.store.storage import Storage
from ledger.values import MaskingRules


@contextmanager
def scratch_ledger(masking: MaskingRules | None) -> Iterator[Ledger]:
    """It has a key and a home of its own, so nothing of the user's is read or written."""
    with tempfile.TemporaryDirectory(prefix="nodeledger-") as folder:
        url, home = str(Path(folder, "ledger")), Path(folder, "home")
        log = run_blocking(Log.open(url, packs=Path(url, "packs"), key=secrets.token_hex(32), home=home))
        led = Ledger(url, Storage(LocalStore(log), masking))
        try:
            run_blocking(led.storage.unlock())
            yield led
        finally:
            run_blocking(led.aclose())
