"""`ledger.wrap`, for model clients."""

from types import ModuleType
from typing import TypeVar

from ledger.errors import InvalidInputError
from ledger.integrations.clients import stainless
from ledger.recording.pools import carry_context

Client = TypeVar("Client")


def wrap(client: Client) -> Client:
    """Record the requests of a client of OpenAI, Anthropic or Google, or of the `litellm` module or a `Router`.

    The client is changed in place, and returned. Copies that are made from it later record too.
    """
    names = {f"{kind.__module__}.{kind.__name__}" for kind in type(client).__mro__}
    packages = {name.partition(".")[0] for name in names}
    if names & {"google.genai.client.Client", "google.genai.client.AsyncClient"}:
        from ledger.integrations.clients import google

        google.attach(client)
    elif "litellm.router.Router" in names or (isinstance(client, ModuleType) and client.__name__ == "litellm"):
        from ledger.integrations.clients import litellm

        litellm.attach(client)
    elif sdks := packages & {"openai", "anthropic"}:
        stainless.attach(client, sdks.pop())
    else:
        raise InvalidInputError(
            "wrap takes an agent of the OpenAI Agents SDK or Pydantic AI, a client of mcp, openai, anthropic or "
            f"google-genai, or litellm, not {type(client).__name__}. For LangChain's agents, use LedgerMiddleware"
        )
    carry_context()
    return client
