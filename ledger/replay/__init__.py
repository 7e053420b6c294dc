"""Runs: recording each call durably, and answering calls from the record when a run is resumed."""
