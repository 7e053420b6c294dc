"""The task API. `Task` and `Change` are the one way to read and write a task; `Trace` is its public face."""
