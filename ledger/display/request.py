"""Reading the words of the `trace` command, which the command line and `/trace` share."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ledger.errors import InvalidInputError

COMMAND_NAMES = ("/trace", "/t")
FORMS = {
    "root": ("root", "the tree from its root"),
    "show": ("show ID", "everything about one node"),
    "node": ("node ID", "the same as show"),
    "history": ("history [ID]", "the actions from the root; -n keeps the last N nodes"),
    "fork": ("fork ID", "ask a question again, on a new branch"),
}
"""Each keyword, with its usage and what it does."""
_USAGE = f"[ID | {' | '.join(usage for usage, _ in FORMS.values())}] [-n DEPTH]"
_DEPTH = re.compile(r"(?:^|\s)(?:-n|--depth=?)\s*(\S*)")


class TraceRequest(NamedTuple):
    """What the `trace` command was asked to show or do."""

    form: str
    """`tree`, `show`, `history` or `fork`."""
    node: str | None
    depth: int | None


def parse_words(words: Sequence[str], depth: int | None = None) -> TraceRequest:
    match list(words):
        case []:
            return TraceRequest("tree", None, depth)
        case ["history", *rest] if len(rest) < 2:
            return TraceRequest("history", rest[0] if rest else None, depth)
        case ["show" | "node" | "fork" as form]:
            raise InvalidInputError(f"{form} needs a node, as in: {form} 005")
        case ["show" | "node" | "fork" as form, node]:
            return TraceRequest("fork" if form == "fork" else "show", node, depth)
        case [node] if not node.startswith(("-", "/")):
            return TraceRequest("tree", node, depth)
    raise InvalidInputError(f"trace takes {_USAGE}, not {' '.join(words)!r}")


def parse_line(line: str) -> TraceRequest:
    """Read a line such as `/trace 005 -n 2`. The command's name may be left out."""
    depth = None
    for given in _DEPTH.findall(line):
        if not re.fullmatch("[0-9]{1,18}", given):
            raise InvalidInputError(f"-n takes a whole number, 0 or more, not {given!r}")
        depth = int(given)
    words = _DEPTH.sub("", line).split()
    return parse_words(words[1:] if words and words[0] in COMMAND_NAMES else words, depth)
