"""The append-only signed log: events, the Merkle tree, keys, the index and the writer."""
