"""Any command as one call: its output, its exit status and what it did to a directory."""

import fcntl
import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from ledger.api.blocking import BlockingLedger
from ledger.api.ledger import Ledger
from ledger.bridge import run_blocking
from ledger.errors import InvalidInputError
from ledger.integrations.programs.locking import LockedTask, lock_path, lock_task
from ledger.integrations.programs.process import run_process
from ledger.log.ids import NodeId, format_id, new_node_id, now
from ledger.tasks.spec import NodeSpec

_NOT_FOUND, _NOT_RUNNABLE, _SIGNALLED = 127, 126, 128
_CANCELLING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Execution:
    """How a recorded command ended, and the node that records it."""

    task_id: str
    node_id: str
    id: str
    exit_code: int
    """As a shell gives it: 127 if the command was not found, and 128 plus the number of a signal that ended it."""
    error: str | None
    started: bool


def _still_running(locked: LockedTask, own: NodeId | None) -> list[NodeId]:
    """Return the other pending calls that still hold their lock. A killed recorder's call stays pending without it."""
    running = []
    for call in locked.tree.pending.keys() - {own}:
        path = lock_path(locked.task.storage, call.hex())
        with path.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink(missing_ok=True)
            except BlockingIOError:
                running.append(call)
    return running


def execute(
    led: Ledger | BlockingLedger,
    task_id: str,
    command: Sequence[str],
    *,
    workspace: str | os.PathLike[str] | None = None,
    name: str | None = None,
    agent: str | None = None,
    echo: bool = True,
) -> Execution:
    """Run `command`, in `workspace` if one is given, and block until its node is durable."""
    if isinstance(command, str) or not command or not command[0]:
        raise InvalidInputError(f"a command is a list of words, such as ['make', 'test'], not {command!r}")
    directory = None if workspace is None else os.path.realpath(workspace)
    if directory is not None and not os.path.isdir(directory):
        raise InvalidInputError(f"the workspace {directory} is not a directory")
    storage = (led if isinstance(led, Ledger) else led.asynchronous).storage
    name, call = name or os.path.basename(command[0]) or command[0], new_node_id()
    arguments = {"command": list(command), "directory": directory or os.getcwd()}
    spec = NodeSpec(name=name, arguments=arguments, kind="tool", id=call, agent=agent)

    async def begin() -> None:
        async with lock_task(storage, task_id, directory, agent=agent) as locked:
            await locked.note_edits(_still_running(locked, call))
            spec.started = now()
            await locked.start(spec)

    async def finish() -> tuple[str, str]:
        async with lock_task(storage, task_id, directory, agent=agent) as locked:
            if directory and not os.path.isdir(directory):
                locked.directory = None  # The command removed it.
            return locked.task.name, await locked.add(spec, _still_running(locked, call), writes=True)

    path = lock_path(storage, call.hex())
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            run_blocking(begin())
            exit_code, started = _run(command, directory, spec, echo=echo)
            return Execution(*run_blocking(finish()), format_id(call), exit_code, spec.error, started)
        finally:
            path.unlink(missing_ok=True)


def _run(command: Sequence[str], directory: str | None, spec: NodeSpec, *, echo: bool) -> tuple[int, bool]:
    """Put the outcome in `spec`, and return the exit code and whether the command started."""
    try:
        status, output, errors = run_process(command, directory, echo=echo)
    except OSError as error:
        exit_code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        spec.status, spec.error, spec.ended = "failed", f"cannot run {command[0]}: {error.strerror}", now()
        spec.result = {"exit_code": exit_code, "stdout": "", "stderr": ""}
        return exit_code, False
    exit_code = status if status >= 0 else _SIGNALLED - status
    spec.result, spec.ended = {"exit_code": exit_code, "stdout": output, "stderr": errors}, now()
    if status:
        spec.status = "cancelled" if -status in _CANCELLING else "failed"
        spec.error = f"exit status {status}" if status > 0 else f"ended by signal {-status}"
    return exit_code, True
