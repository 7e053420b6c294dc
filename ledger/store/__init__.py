"""The seam between a ledger and everything that records to it.

`Store` is all that a task needs of a ledger, and it speaks only in data. `LocalStore` is the one that has a database.
`Storage` adds what each process does for itself: masking, and gathering commits into batches.
"""
