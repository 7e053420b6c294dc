"""Lineage, root cause and comparison."""

from ledger.api.base import BlockingLedgerBase, LedgerBase


class InvestigationMethods(LedgerBase):
    pass


class BlockingInvestigationMethods(BlockingLedgerBase):
    pass
