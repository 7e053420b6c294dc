"""Importing and exporting other tools' formats."""

from ledger.api.base import BlockingLedgerBase, LedgerBase


class FormatMethods(LedgerBase):
    pass


class BlockingFormatMethods(BlockingLedgerBase):
    pass
