"""Every use of LangGraph's private names. pyproject.toml bounds its version: check these before raising the bound."""

from collections.abc import Callable
from typing import Any

from langgraph.checkpoint.serde._msgpack import SAFE_MSGPACK_TYPES as SAFE_MSGPACK_TYPES
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import _DeltaSnapshot, _TranscriptRef, _TranscriptWrite

DeltaSnapshot = _DeltaSnapshot
TranscriptValue = _TranscriptWrite | _TranscriptRef


def allowed_classes(serde: JsonPlusSerializer) -> Any:
    """Return the (module, name) pairs that `serde` may build besides the safe ones: True for any, None for none."""
    return serde._allowed_msgpack_modules


def serializer_with_hook(hook: Callable[[int, bytes], Any]) -> JsonPlusSerializer:
    """Return a serializer that calls `hook` with the code and payload of each MessagePack extension that it reads."""
    return JsonPlusSerializer(__unpack_ext_hook__=hook)
