"""A LangGraph checkpointer. A thread is a task, and each checkpoint is a node."""

from ledger.integrations import needing

with needing("langgraph", "LedgerSaver"):
    from ledger.integrations.langgraph.migration import Migrated, migrate
    from ledger.integrations.langgraph.saver import LedgerSaver

__all__ = ["LedgerSaver", "Migrated", "migrate"]
