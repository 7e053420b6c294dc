"""The agent whose unfinished run release 0.1.0 recorded in `first_release_ledger`, given these replies and this key."""

import anthropic
import openai

import ledger
from tests.integrations.model_server import chat, messages, responses

KEY = "01" * 32
REPLIES = [responses(["One"], False), {"id": "c1"}, chat(["Two"], True), messages(["Three"], False)]
HELLO = [{"role": "user", "content": "hello"}]


def agent(url, *, finish, middleware=()):
    gpt, claude = (ledger.wrap(kind(base_url=url, api_key="dummy")) for kind in (openai.OpenAI, anthropic.Anthropic))
    seen = [gpt.responses.create(model="m", input="hello").output_text, gpt.responses.compact(model="m").id]
    chunks = gpt.chat.completions.create(model="m", messages=HELLO, stream=True, extra_body={"top_k": 2})
    seen.append("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    claude = claude.with_middleware(*middleware)
    seen.append(claude.beta.messages.create(model="m", messages=HELLO, max_tokens=9).content[0].text)
    if not finish:
        raise RuntimeError("stopped")
    return [*seen, gpt.chat.completions.create(model="m", messages=HELLO).choices[0].message.content]
