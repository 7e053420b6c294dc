"""What each group of a trace's methods stands on."""

import os
from typing import Any

from ledger.log.ids import format_id
from ledger.tasks.task import Task

PathName = str | os.PathLike[str]


class TraceBase:
    def __init__(self, task: Task, task_id: str | None = None) -> None:
        self.task = task
        self.task_id = task_id or task.name

    @property
    def id(self) -> str:
        """The task's UUID."""
        return format_id(self.task.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.task.name}>"


class BlockingTraceBase:
    @property
    def asynchronous(self) -> Any:
        """The `Trace` behind this object."""
        raise NotImplementedError
