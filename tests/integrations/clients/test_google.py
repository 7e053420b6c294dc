import asyncio
import io

import pytest
from google import genai
from google.genai import errors

import ledger

USAGE = {"promptTokenCount": 3, "candidatesTokenCount": 4, "totalTokenCount": 7}
ASK = {"model": "gemini-test", "contents": "hello"}


def reply(**part):
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": USAGE,
    }


@pytest.fixture
def client(service):
    def make():
        options = {"base_url": service.url, "retry_options": {"attempts": 1}}
        return ledger.wrap(ledger.wrap(genai.Client(vertexai=False, api_key="dummy", http_options=options)))

    return make


def test_calls_streams_errors_and_automatic_tools_replay(book, service, client, twice, spent):
    gemini, ran = client(), []

    @ledger.skill
    def weather(city: str) -> str:
        ran.append(city)
        return "rain"

    def agent():
        with pytest.raises(errors.ClientError, match="slow down") as failure:
            gemini.models.generate_content(**ASK)
        with pytest.raises(errors.ServerError):
            list(gemini.models.generate_content_stream(**ASK))
        chat = gemini.chats.create(model="gemini-test", config={"system_instruction": "Be brief.", "tools": [weather]})
        said = chat.send_message("Oslo?").text
        return failure.value.code, said, [chunk.text for chunk in chat.send_message_stream("And then?")]

    service.replies += [(status, {}, {"error": {"code": status, "message": "slow down"}}) for status in (429, 500)]
    service.replies += [reply(functionCall={"name": "weather", "args": {"city": "Oslo"}}), reply(text="Rain.")]
    service.replies += [[reply(text="Hel"), reply(text="lo")]]
    assert twice(agent) == (429, "Rain.", ["Hel", "lo"])
    assert (ran, spent()) == (["Oslo"], (9, 12))
    context = book.nodes(name="google.generateContent", status="completed")[0].context
    assert (context["model"], context["prompt"], context["tools"]) == ("gemini-test", "Be brief.", ["weather"])


def test_the_async_client_replays(service, client, twice, spent):
    async def agent():
        async with (gemini := client()).aio:
            first = await gemini.aio.models.generate_content(**ASK)
            return first.text, [chunk.text async for chunk in await gemini.aio.models.generate_content_stream(**ASK)]

    service.replies += [reply(text="Hi"), [reply(text="Hel"), reply(text="lo")]]
    assert twice(lambda: asyncio.run(agent())) == ("Hi", ["Hel", "lo"])
    assert spent() == (6, 8)


def test_files_and_embeddings_replay(service, client, twice, caplog):
    gemini = client()

    def agent():
        file = gemini.files.upload(file=io.BytesIO(b"notes"), config={"mime_type": "text/plain"})
        return file.name, gemini.files.download(file=file.name), gemini.models.embed_content(**ASK).embeddings[0].values

    service.replies += [
        (200, {"x-goog-upload-url": f"{service.url}/upload/1"}, b""),
        (200, {"x-goog-upload-status": "final"}, {"file": {"name": "files/a1"}}),
        (200, {}, b"\xff\x00"),
        {"embeddings": [{"values": [0.5]}]},
    ]
    assert twice(agent) == ("files/a1", b"\xff\x00", [0.5])
    assert (service.seen[1][2], caplog.text) == (b"notes", "")


def test_a_request_that_goes_around_the_recorder_is_reported(book, service, client, caplog):
    gemini = client()
    service.replies += [reply(text="Hi"), {"id": "i1", "status": "completed"}]

    def agent():
        gemini.models.generate_content(**ASK)
        gemini.interactions.create(model="gemini-test", input="hello")

    with ledger.run("task"):
        agent()
    assert "interactions cannot be recorded" in caplog.text
    with pytest.raises(Exception, match="strict replay sends nothing"), ledger.run("task", strict=True):
        agent()
    assert len(service.seen) == 2
