"""Measurements beside the real peers. Each module with a `run(quick)` that yields `Row`s is one group."""
