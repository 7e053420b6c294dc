"""A task: its tree as a fold over its events, and changes to it. `Task` reads one, and `Change` writes to it."""
