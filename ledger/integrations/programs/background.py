"""Which of a Claude Code session's background commands may still be running.

No hook fires when one ends. That is learned from a call that stops or polls it, or from the list that `Stop` carries.
"""

from collections.abc import Mapping
from typing import Any

from ledger.integrations.programs.locking import LockedTask
from ledger.log.ids import NodeId
from ledger.log.notes import BackgroundCommands
from ledger.tasks.change import Change

_STOPPERS = ("TaskStop", "KillShell", "KillBash")
_POLLERS = ("TaskOutput", "BashOutput")
_ENDED = ("completed", "failed", "killed", "stopped")


def _field(value: Any, *names: str) -> Any:
    """Return the first of these fields that is set. A tool's input or response may be of any type."""
    return next((value[name] for name in names if value.get(name)), None) if isinstance(value, dict) else None


class Background:
    """The commands, by a hash of Claude Code's id for each, with the call that began it."""

    def __init__(self, locked: LockedTask, session: bytes) -> None:
        self._locked, self._session = locked, session.hex()
        notes = [note for note in locked.notes(BackgroundCommands) if note.session == self._session]
        self._running = notes[-1].running if notes else {}

    @property
    def calls(self) -> list[NodeId]:
        return [NodeId(bytes.fromhex(call)) for call in self._running.values()]

    async def follow(self, payload: Mapping[str, Any], call: NodeId | None) -> None:
        """Note what an event says of them. Call it once the event is recorded, since they ran up to then."""
        if (running := self._after(payload, call)) != self._running:
            change = Change(self._locked.task)
            change.note(BackgroundCommands(self._session, running))
            await change.commit()

    def _after(self, payload: Mapping[str, Any], call: NodeId | None) -> dict[str, str]:
        event, running = payload["hook_event_name"], self._running
        if event == "SessionEnd" or (event == "SessionStart" and payload.get("source") in ("startup", "resume")):
            return {}
        if isinstance(listed := payload.get("background_tasks"), list):
            alive = {self._key(_field(task, "id")) for task in listed if _field(task, "status") not in _ENDED}
            return {key: began for key, began in running.items() if key in alive}
        if event != "PostToolUse":
            return running
        tool, given, response = (payload.get(name) for name in ("tool_name", "tool_input", "tool_response"))
        status = _field(_field(response, "task") or response, "status")
        if tool in _STOPPERS or (tool in _POLLERS and status in _ENDED):
            ended = self._key(_field(given, "task_id", "shell_id", "bash_id"))
            return {key: began for key, began in running.items() if key != ended}
        # A command also goes to the background when it times out, or when the user sends it there.
        task = _field(response, "backgroundTaskId")
        if call and (task or (_field(given, "command") and _field(given, "run_in_background"))):
            return running | {self._key(task or call): call.hex()}
        return running

    def _key(self, task: object) -> str:
        return self._locked.task.storage.keyed_hash(ascii(task).encode())[:6].hex()
