"""A task's title: the start of the first thing that its user asked for."""

import re
from typing import Any

from ledger.formats.fields import mapping, text
from ledger.values import Masker

TITLE_CHARACTERS = 80
# Programs put the user's own words after one of these, and context of their own in other tags.
_LEAD_IN = re.compile(
    r"<(user_query|pr_description|issue_description|issue)>(?:\s*Consider the following PR description:)?"
    r"|^(?:## My request for Codex:|ISSUE:$|Task Description:$|# Problem Statement$)",
    re.MULTILINE,
)
_COMMAND_PART = re.compile(r"<command-(?:name|args)>([^<]*)")
_OPENING_TAG = re.compile(r"\s*<([a-z]+[-_][\w-]+|timestamp)[^<>]*>")
_NOT_REQUESTS = ("# AGENTS.md instructions", "Caveat: The messages below", "[Request interrupted")
_MASK = re.compile(r"\[masked:[a-z0-9_]+:[0-9a-f]+\]")


def request_in(content: Any) -> str | None:
    """The user's own words in a message, or None if it holds only what a program put there."""
    for part in content if isinstance(content, list) else [content]:
        if (said := text(part) or text(mapping(part).get("text"))) and (request := _own_words(said)):
            return request
    return None


def _own_words(said: str) -> str | None:
    if said.startswith("<command-message>"):  # A slash command of Claude Code that the model is to carry out.
        return " ".join(_COMMAND_PART.findall(said)).strip()
    if lead_in := _LEAD_IN.search(said):
        return said[lead_in.end() :].partition(f"</{lead_in[1]}>")[0].strip()
    start = 0
    while (tag := _OPENING_TAG.match(said, start)) and (end := said.find(f"</{tag[1]}>", tag.end())) >= 0:
        start = end + len(f"</{tag[1]}>")
    request = said[start:].strip()
    return None if request.startswith(_NOT_REQUESTS) else request


def title_of(request: str, masker: Masker) -> str:
    """One short line. The request is masked before it is cut, as masking would not recognise half of a secret."""
    words = _MASK.sub("[masked]", masker.text(request, {})).split(maxsplit=TITLE_CHARACTERS)
    line = " ".join(words[:TITLE_CHARACTERS])
    return line if len(line) <= TITLE_CHARACTERS else line[: TITLE_CHARACTERS - 1].rstrip() + "…"
