"""Every use of the OpenAI and Anthropic SDKs' private names, which are the same in both.

The extras `openai` and `anthropic` in pyproject.toml bound their versions: check these before raising a bound.
"""

from collections.abc import Callable
from typing import Any


def has_internals(client: Any) -> bool:
    return hasattr(client, "_process_response") and hasattr(client, "_make_status_error_from_response")


def replace_parser(client: Any, parser: Callable[..., Any]) -> Any:
    """Make the client give each successful HTTP response to `parser`. Return the SDK's own parser."""
    original, client._process_response = client._process_response, parser
    return original


def status_error(client: Any, response: Any) -> Any:
    """Return the exception that the SDK raises for a failed HTTP response."""
    return client._make_status_error_from_response(response)
