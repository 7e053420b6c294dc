"""Checking a ledger against its signatures, and the proofs and bundles with which others can."""
