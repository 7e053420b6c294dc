"""Checking a ledger, and acting on it as an auditor or a privacy officer."""
