"""Moving a ledger between backends."""

from ledger.api.base import BlockingLedgerBase, LedgerBase


class TransferMethods(LedgerBase):
    pass


class BlockingTransferMethods(BlockingLedgerBase):
    pass
