import threading

import anthropic
import openai
import pydantic
import pytest

import ledger
from tests.integrations.model_server import ModelServer
from tests.support import everything_stored

HELLO = [{"role": "user", "content": "hello"}]
CHAT = {"model": "gpt-test", "messages": [{"role": "system", "content": "Be brief."}, *HELLO], "temperature": 0.5}
MESSAGE = {"model": "claude-test", "messages": HELLO, "system": "Be brief.", "max_tokens": 9}


class Answer(pydantic.BaseModel):
    size: int


@pytest.fixture
def server():
    with ModelServer() as started:
        threading.Thread(target=started.serve_forever, args=[0.01], daemon=True).start()
        yield started
        started.shutdown()


@pytest.fixture
def client(server):
    return lambda kind: ledger.wrap(kind(base_url=server.url, api_key="test", max_retries=0))


def check(book, server, first, second, calls):
    assert [(type(item), item) for item in second] == [(type(item), item) for item in first]
    assert server.requests == calls
    nodes = book.nodes()
    assert [(n.kind, n.status, n.metrics["input_tokens"], n.metrics["output_tokens"]) for n in nodes] == [
        ("model", "completed", 3, 4)
    ] * calls
    assert {node.context["prompt"] for node in nodes} == {"Be brief."}


def test_blocking_clients_record_and_replay_as_their_own_types(book, server, client):
    gpt, claude = ledger.wrap(client(openai.OpenAI)), client(anthropic.Anthropic)
    tools = [{"type": "function", "function": {"name": "search"}}]

    def agent():
        seen = [gpt.with_options(timeout=30).chat.completions.create(**CHAT, tools=tools)]
        seen += gpt.chat.completions.create(
            **CHAT | {"messages": iter([*CHAT["messages"], seen[0].choices[0].message])}, stream=True
        )
        seen.append(gpt.chat.completions.with_raw_response.create(**CHAT).parse())
        with gpt.chat.completions.with_streaming_response.create(**CHAT) as response:
            seen.append(response.parse())
        with gpt.chat.completions.stream(**CHAT) as stream:
            seen.append(stream.get_final_completion().choices[0].message.content)
        seen.append(gpt.responses.create(model="gpt-test", input="hello", instructions="Be brief."))
        seen += gpt.responses.create(model="gpt-test", input="hello", instructions="Be brief.", stream=True)
        seen.append(claude.messages.create(**MESSAGE))
        seen += claude.messages.create(**MESSAGE, stream=True)
        with claude.messages.stream(**MESSAGE) as stream:
            seen += stream.text_stream
        return seen

    with ledger.run("task"):
        first = agent()
    with ledger.run("task", strict=True):
        second = agent()
    check(book, server, first, second, 10)
    node = book.nodes()[0]
    assert (type(first[0]), first[-2:]) == (openai.types.chat.ChatCompletion, ["Hel", "lo"])
    assert (node.name, node.context["model"], node.context["tools"]) == (
        "openai.chat.completions",
        "gpt-test",
        ["search"],
    )
    assert node.context["parameters"] == {"temperature": 0.5}


async def test_async_clients_record_and_replay_as_their_own_types(book, server, client):
    gpt, claude = client(openai.AsyncOpenAI), client(anthropic.AsyncAnthropic)

    async def agent():
        seen = [await gpt.chat.completions.create(**CHAT), await claude.messages.create(**MESSAGE)]
        seen += [chunk async for chunk in await gpt.chat.completions.create(**CHAT, stream=True)]
        async with claude.messages.stream(**MESSAGE) as stream:
            return [*seen, await stream.get_final_message()]

    async with gpt, claude:
        async with ledger.run("task"):
            first = await agent()
        async with ledger.run("task", strict=True):
            second = await agent()
    check(book, server, first, second, 4)


def test_handled_errors_replay_and_the_fatal_one_is_tried_live(book, server, client):
    gpt = client(openai.OpenAI)

    def agent():
        with pytest.raises(pydantic.ValidationError):
            gpt.chat.completions.parse(**CHAT, response_format=Answer)
        server.status = 429
        with pytest.raises(openai.RateLimitError, match="slow down"):
            gpt.chat.completions.create(**CHAT, stream=True)
        server.status = 200
        gpt.chat.completions.create(**CHAT)  # Failures count as handled once a later call has gone well.
        server.status = status
        return gpt.chat.completions.parse(**CHAT, response_format=Answer).choices[0].message.parsed

    status = 500
    with pytest.raises(openai.InternalServerError), ledger.run("task"):
        agent()
    status, server.pieces = 200, ['{"size": 2}']
    for _ in range(2):
        with ledger.run("task", resume=True):
            assert agent() == Answer(size=2)
    assert server.requests == 5


def test_a_stream_that_is_closed_early_keeps_what_came(book, server, client):
    server.hold, claude = threading.Event(), client(anthropic.Anthropic)
    for _ in range(2):
        with ledger.run("task", resume=True), claude.messages.stream(**MESSAGE) as stream:
            assert next(iter(stream.text_stream)) == "Hel"
    server.hold.set()
    node = book.node("anthropic.messages")
    assert (node.status, node.result[-1]["delta"]["text"], server.requests) == ("cancelled", "Hel", 1)


def test_a_key_split_across_chunks_is_masked_outside_a_run(book, server, client):
    server.pieces = ["use sk-ant-", "api03-Zq8xW2mN", "5vB7kL9pR4tY6uH3 now"]
    list(client(openai.OpenAI).chat.completions.create(**CHAT, stream=True))
    chunks = book.node("openai.chat.completions").result
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks[1:-1]] == server.pieces
    assert b"Zq8xW2mN" not in (stored := everything_stored(book.url)) and b"5vB7kL9p" not in stored


@pytest.mark.parametrize("name", ["_process_response", "_make_status_error_from_response"])
def test_a_release_without_a_private_name_is_refused(client, monkeypatch, name):
    for kind in openai.OpenAI.__mro__:
        if name in vars(kind):
            monkeypatch.delattr(kind, name)
    with pytest.raises(ledger.InvalidInputError, match="`openai` extra"):
        client(openai.OpenAI)
