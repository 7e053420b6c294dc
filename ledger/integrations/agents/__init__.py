"""Adapters that make the model and tool calls of a framework replayable. What they share is in `core`."""
