"""Messages without what a provider or framework makes up anew each time: ids, times and token counts."""

from typing import Any

from ledger.values import StoredObject

_ROLES = ("assistant", "user", "system", "developer", "tool", "model")
_TYPES = ("tool_use", "tool_call", "function", "reasoning", "thinking")
_MARKS = frozenset(
    {"choices", "call_id", "tool_call_id", "tool_use_id", "item_id", "response_metadata", "models_usage"}
)
_MADE_UP = frozenset(
    {"id", "call_id", "tool_call_id", "tool_use_id", "item_id", "previous_response_id", "created", "created_at"}
    | {"completed_at", "usage", "usage_metadata", "models_usage", "response_metadata", "system_fingerprint"}
    | {"obfuscation", "signature", "encrypted_content"}
)


def _is_message(value: dict[Any, Any]) -> bool:
    """Or a response, a part of one, or a tool call."""

    def has(key: str, *texts: str) -> bool:
        return isinstance(value.get(key), str) and value[key] in texts

    return (
        not _MARKS.isdisjoint(value)
        or (has("role", *_ROLES) and ("content" in value or "parts" in value))
        or has("type", *_TYPES)
        or has("object", "response")
        or ("source" in value and str(value.get("type")).endswith(("Message", "Event")))  # AutoGen
        or ("name" in value and ("arguments" in value or "args" in value))
        or "previous_response_id" in value
    )


def without_ids(value: Any) -> Any:
    """A tool call's own arguments are kept whole, and so is any `id` outside a message."""
    if isinstance(value, StoredObject):
        return StoredObject(value.class_name, without_ids(value.value), value.form, value.state)
    if type(value) is list:
        return [without_ids(item) for item in value]
    if type(value) is not dict:
        return value
    if not _is_message(value):
        return {key: without_ids(item) for key, item in value.items()}
    kept = {key: item for key, item in value.items() if key not in _MADE_UP}
    own = ("arguments", "args", "input") if "name" in value else ()
    return {key: item if key in own else without_ids(item) for key, item in kept.items()}
