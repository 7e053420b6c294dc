"""Witnesses: third parties that cosign a log's checkpoints, and never two that contradict each other."""
