"""Erasure, legal holds, retention, compaction and backup."""

from ledger.maintenance.backup import Backup
from ledger.maintenance.compaction import Compaction
from ledger.maintenance.erasure import Erasure, ErasureRecord
from ledger.maintenance.policies import Hold, LegalHoldError
from ledger.maintenance.receipts import open_receipt

__all__ = ["Backup", "Compaction", "Erasure", "ErasureRecord", "Hold", "LegalHoldError", "open_receipt"]
