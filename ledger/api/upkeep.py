"""Erasure, holds, compaction and backup."""

from ledger.api.base import BlockingLedgerBase, LedgerBase


class UpkeepMethods(LedgerBase):
    pass


class BlockingUpkeepMethods(BlockingLedgerBase):
    pass
