"""Erasure, legal holds, retention, compaction and backup."""

from ledger.audit.upkeep.backup import Backup
from ledger.audit.upkeep.compaction import Compaction
from ledger.audit.upkeep.erasure import Erasure, ErasureRecord
from ledger.audit.upkeep.policies import Hold, LegalHoldError
from ledger.audit.upkeep.receipts import open_receipt

__all__ = ["Backup", "Compaction", "Erasure", "ErasureRecord", "Hold", "LegalHoldError", "open_receipt"]
