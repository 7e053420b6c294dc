"""When a LangGraph step began, and how a LangChain message is shown. Writers and readers of a thread share these."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_MESSAGE_FIELDS = ("name", "tool_calls", "invalid_tool_calls", "tool_call_id", "additional_kwargs")


class Moment(NamedTuple):
    """Where a checkpoint is in its graph's run."""

    time: int | None
    step: Any
    source: Any
    seen: dict[str, Any]
    """For each graph node, the versions of the channels that it has read."""
    sent: list[str]
    """The graph nodes that a `Send` is to start next."""


def moment_of(checkpoint: Mapping[str, Any], metadata: Mapping[str, Any]) -> Moment:
    try:
        time = max(round(datetime.fromisoformat(checkpoint["ts"]).timestamp() * 1e6), 0)
    except (KeyError, TypeError, ValueError):
        time = None
    seen = {name: dict(versions) for name, versions in checkpoint["versions_seen"].items()}
    sends = (checkpoint.get("channel_values") or {}).get("__pregel_tasks")
    sent = [send.node for send in sends if hasattr(send, "node")] if type(sends) is list else []
    return Moment(time, metadata.get("step"), metadata.get("source") or "loop", seen, sent)


def start_of(before: Moment | None, now: Moment) -> int | None:
    """A step began when the checkpoint before it was made, unless the graph stood still in between.

    LangGraph shows a resume by moving the versions that `__interrupt__` has seen.
    """
    if before is None or now.source != "loop" or type(before.step) is not int or now.step != before.step + 1:
        return None
    was_resumed = now.seen.get("__interrupt__") != before.seen.get("__interrupt__")
    return before.time if not was_resumed and before.time and now.time and before.time < now.time else None


def plain_message(fields: Mapping[str, Any], *more: str) -> dict[str, Any]:
    """Return a LangChain message's role and content, and those of its other fields that say something."""
    role = fields.get("role") or _ROLES.get(str(fields.get("type")), fields.get("type"))
    others = {name: value for name in (*_MESSAGE_FIELDS, *more) if (value := fields.get(name))}
    return {"role": role, "content": fields["content"], **others}
