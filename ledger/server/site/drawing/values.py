"""Recorded values as HTML: JSON that folds, and conversations as conversations.

Only so much HTML is made for one value. A part that does not fit becomes a link, which names the part by its path.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from markupsafe import Markup, escape

from ledger.display.phrases import brief
from ledger.errors import InvalidInputError
from ledger.values.display import counted, jsonable, one_line, printable
from ledger.values.masking import TOKEN_PATTERN

ValuePath = tuple[int, ...]
"""Where a part is inside a value: the position of an item or key at each level."""
LinkTo = Callable[[ValuePath, int], str]
"""Gives the URL of the part at a path, from some item or character on."""

_MASK = re.compile(TOKEN_PATTERN)
_ITEMS, _CHARACTERS = 100, 3000
_OPEN_DEPTH, _DEEPEST = 2, 12
_TEXT_BLOCKS = ("text", "input_text", "output_text")
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "ai": "assistant", "model": "assistant"}
_BODIES = ("content", "parts", "tool_calls")


def text(recorded: str) -> str:
    """Return HTML in which markup, terminal escapes and direction overrides are all plain text."""
    safe = str(escape(printable(recorded.replace("\r\n", "\n"))))
    return _MASK.sub(r'<span class="mask">\g<0></span>', safe) if "[masked:" in safe else safe


def part_at(value: Any, path: ValuePath) -> Any:
    for position in path:
        if not isinstance(value, dict | list) or position >= len(value):
            raise InvalidInputError("the value has no such part")
        value = value[position] if isinstance(value, list) else next(islice(value.values(), position, None))
    return value


def _role_of(value: Any) -> str | None:
    """Recognise a message of OpenAI, Anthropic, OpenTelemetry or LangChain."""
    if not isinstance(value, dict) or not any(body in value for body in _BODIES):
        return None
    role = value.get("role") or (value.get("type") in ("human", "ai", "system", "tool") and value["type"])
    return role if isinstance(role, str) else None


class ValueRenderer:
    """Draws one value within a budget of characters, which `scale` multiplies."""

    def __init__(self, link_to: LinkTo, *, scale: int = 1) -> None:
        self._link_to, self._characters = link_to, _CHARACTERS * scale
        self._budget = 60_000 * scale

    def value(self, value: Any, path: ValuePath = (), start: int = 0) -> Markup:
        """Draw the part at `path`. `start` skips that many of its items or characters."""
        return Markup("".join(self._value(jsonable(value), path, 0, start, whole=True)))

    def message(self, role: str, value: dict[str, Any], path: ValuePath = ()) -> Markup:
        """Draw a mapping with `content` as a message, for a node whose role is in its name or kind."""
        return Markup("".join(self._message(role, jsonable(value), path, 0)))

    def _link(self, path: ValuePath, start: int, words: str) -> str:
        return f'<a class="more" data-expand href="{escape(self._link_to(path, start))}">{words}</a>'

    def _value(self, value: Any, path: ValuePath, depth: int, start: int = 0, *, whole: bool = False) -> Iterator[str]:
        self._budget -= 40
        if isinstance(value, str):
            yield from self._string(value, path, start, whole)
        elif not isinstance(value, dict | list) or not value:
            kind = "number" if type(value) in (int, float) else "constant"
            yield f'<span class="{kind}">{json.dumps(value)}</span>'
        elif depth > _DEEPEST or self._budget < 0:
            yield self._link(path, 0, f"Show {_count(value)}")
        elif isinstance(value, dict) and not start and (role := _role_of(value)):
            yield from self._message(role, value, path, depth)
        else:
            yield from self._items(value, path, depth, start)

    def _string(self, value: str, path: ValuePath, start: int, as_prose: bool) -> Iterator[str]:
        shown = value[start : start + max(min(self._characters, self._budget), 200)]
        self._budget -= len(shown)
        if not as_prose and len(value) <= 100 and "\n" not in value:
            yield f'<span class="string">{text(value)}</span>'
            return
        left = len(value) - start - len(shown)
        rest = self._link(path, start + len(shown), f"Show {counted(left, 'more character')}") if left > 0 else ""
        yield f'<div class="prose">{text(shown)}{rest}</div>'

    def _items(self, value: dict[str, Any] | list[Any], path: ValuePath, depth: int, start: int) -> Iterator[str]:
        is_conversation = isinstance(value, list) and any(map(_role_of, value[:_ITEMS]))
        yield f'<div class="{"talk" if is_conversation else "items"}">'
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        for position, (key, item) in islice(enumerate(entries), start, None):
            if position > start and (self._budget < 0 or position - start == _ITEMS):
                yield self._link(path, position, f"Show {len(value) - position:,} more")
                break
            if is_conversation and (role := _role_of(item)):
                yield from self._message(role, item, (*path, position), depth + 1)
            else:
                yield from self._entry(str(key), item, (*path, position), depth)
        yield "</div>"

    def _entry(self, key: str, item: Any, path: ValuePath, depth: int) -> Iterator[str]:
        name = f'<span class="key">{text(key[:_CHARACTERS])}</span>'
        self._budget -= len(name)
        if isinstance(item, dict | list) and item:
            has_messages = _role_of(item) or (isinstance(item, list) and _role_of(item[0])) or key == "choices"
            opened = " open" * bool(has_messages or (depth < _OPEN_DEPTH and len(item) <= 20))
            glimpse = text(one_line(brief(_start_of(item)), 90))
            yield f'<details{opened}><summary>{name}<span class="count">{_count(item)}</span>'
            yield f'<span class="glimpse">{glimpse}</span></summary>'
            yield from self._value(item, path, depth + 1)
            yield "</details>"
        else:
            yield f'<div class="entry">{name}'
            yield from self._value(item, path, depth + 1)
            yield "</div>"

    def _message(self, role: str, message: dict[str, Any], path: ValuePath, depth: int) -> Iterator[str]:
        self._budget -= 100
        yield f'<div class="message {_ROLES.get(role.lower(), "other")}"><div class="role">{text(role[:80])}</div>'
        for position, (key, item) in enumerate(message.items()):
            here = (*path, position)
            if position > _ITEMS:
                yield self._link(path, position, f"Show {len(message) - position:,} more")
                break
            if item is None or item == [] or item == {} or (key in ("role", "type") and item == role):
                continue
            if key in _BODIES and isinstance(item, str):
                yield from self._string(item, here, 0, True)
            elif key in _BODIES and isinstance(item, list) and len(item) <= _ITEMS:
                for place, block in enumerate(item):
                    yield from self._block(block, (*here, place), depth)
            else:
                yield from self._entry(key, item, here, max(depth + 1, _OPEN_DEPTH))
        yield "</div>"

    def _block(self, block: Any, path: ValuePath, depth: int) -> Iterator[str]:
        if not isinstance(block, dict):
            yield from self._value(block, path, depth + 1, whole=True)
            return
        keys = list(block)
        body = next((key for key in ("text", "content") if isinstance(block.get(key), str)), None)
        if (
            body
            and block.get("type", "text") in _TEXT_BLOCKS
            and not any(block[k] for k in keys if k not in (body, "type"))
        ):
            yield from self._string(block[body], (*path, keys.index(body)), 0, True)
            return
        function = block.get("function")
        name = function.get("name") if isinstance(function, dict) else block.get("name")
        title = " · ".join(one_line(word) for word in (block.get("type"), name) if word) or "part"
        yield f'<div class="block"><div class="role">{text(title)}</div>'
        yield from self._value(block, path, depth + 1)
        yield "</div>"


def _count(value: dict[str, Any] | list[Any]) -> str:
    return counted(len(value), "key" if isinstance(value, dict) else "item")


def _start_of(value: Any, depth: int = 2) -> Any:
    """Cut a value down, so that a glimpse of it costs the same however large it is."""
    if isinstance(value, dict):
        return {key[:90]: _start_of(item, depth - 1) for key, item in islice(value.items(), 4)} if depth else "…"
    if isinstance(value, list):
        return [_start_of(item, depth - 1) for item in value[:6]] if depth else "…"
    return value[:90] if isinstance(value, str) else value
