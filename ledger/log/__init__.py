"""The append-only signed log: events, the Merkle tree, keys, the index and the writer."""

from ledger.log.log import Log, Logged
from ledger.log.sequencing import Draft

__all__ = ["Draft", "Log", "Logged"]
