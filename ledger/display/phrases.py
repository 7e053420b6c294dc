"""Short, safe texts for recorded values, measured in terminal cells."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from ledger.log.events import Status
from ledger.tasks.models import TraceNode
from ledger.tasks.unsettled import ANSWER, QUESTION
from ledger.values.display import one_line

DEFAULT_WIDTH = 120
WIDEST_NAME = 32
STATUS_MARKS: dict[Status, tuple[str, str]] = {
    "completed": ("✓", "green"),
    "pending": ("◌", "yellow"),
    "running": ("▸", "yellow"),
    "waiting": ("?", "yellow"),
    "failed": ("✗", "red"),
    "timeout": ("✗", "red"),
    "cancelled": ("-", "dim"),
    "conflict": ("!", "red"),
}
_LONGEST = 300
_MOST_KEYS = 12


class View(NamedTuple):
    """What a command shows: `text` for people, and `data` for `--json`."""

    text: Text
    data: Any


def clip(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    return f"{set_cell_size(text, width - 1).rstrip()}…" if width > 0 else ""


def pad(text: str, width: int) -> str:
    return set_cell_size(clip(text, width), width)


def brief(value: Any) -> str:
    """Return the start of a value on one line, a mapping as `key=value`."""
    if value is None:
        return ""
    if not isinstance(value, Mapping):
        return one_line(value, _LONGEST)
    pairs = (f"{one_line(key)}={one_line(item, _LONGEST)}" for key, item in islice(value.items(), _MOST_KEYS))
    return " ".join(pairs) + " …" * (len(value) > _MOST_KEYS)


def _first_of(value: Any, *keys: str) -> Any:
    return next((value[key] for key in keys if key in value), value) if isinstance(value, Mapping) else value


def result_change(node: TraceNode) -> str:
    """Say when a node's result was changed afterwards, and by whom. Empty if it never was."""
    if node.result_changed_at is None:
        return ""
    by = f" by {one_line(node.result_changed_by, WIDEST_NAME)}" if node.result_changed_by else ""
    return f"set{by} at {node.result_changed_at.astimezone():%Y-%m-%d %H:%M}"


def question_of(arguments: Any) -> Any:
    return _first_of(arguments, "message", "question", "prompt")


def call_summary(name: str, arguments: Any, result: Any, width: int) -> str:
    """Return `arguments → result` in `width` cells. A short side leaves its share to the other."""
    if name == QUESTION:
        arguments, result = question_of(arguments), _first_of(result, ANSWER, "answer")
    asked, got = (
        brief(_first_of(side, "content") if isinstance(side, Mapping) and len(side) == 1 else side)
        for side in (arguments, result)
    )
    if not got:
        return clip(asked, width)
    asked = clip(asked, max(width // 2, width - cell_len(got) - 3))
    return clip(f"{asked} → {got}".lstrip(), width)
