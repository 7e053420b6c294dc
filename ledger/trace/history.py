"""A history that fits a model's window."""

from ledger.trace.base import BlockingTraceBase, TraceBase


class HistoryMethods(TraceBase):
    pass


class BlockingHistoryMethods(BlockingTraceBase):
    pass
