"""What a LangChain message says of the request that made it. The handler and LangGraph's saver both read it."""

from collections.abc import Mapping
from typing import Any

from ledger.usage.langchain_replies import Reply, reply_in


def reply_of(message: object, output: Mapping[str, Any] | None = None) -> Reply:
    """`output` is the `llm_output` of the result that holds the message."""
    return reply_in(getattr(message, "__dict__", {}), output)
