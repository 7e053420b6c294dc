"""What `ledger.open` hands out. Each file adds one group of methods to `Ledger` and to its blocking twin."""
