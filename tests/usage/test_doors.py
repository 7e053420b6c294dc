"""One set of replies, through every door."""

import json
import threading
from typing import Annotated, TypedDict

import anthropic
import openai
import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, StateGraph, add_messages

import ledger
from ledger.formats.spans import Span
from ledger.integrations.langchain import LedgerCallbackHandler
from ledger.integrations.langgraph import LedgerSaver
from tests.integrations import model_server

MODEL = "claude-sonnet-4-5"
HELLO = [{"role": "user", "content": "hello"}]
# Fresh input, cache reads, cache writes and output.
COUNTS = [(10, 8000, 1900, 90), (25, 9900, 0, 7)]
EXPECTED = {
    "model": MODEL,
    "calls": 2,
    "failures": 0,
    "input_tokens": 19_835,
    "output_tokens": 97,
    "cache_read_tokens": 17_900,
    "cache_write_tokens": 1900,
    "total_tokens": 19_932,
    "cost_usd": pytest.approx((35 * 3 + 17_900 * 0.3 + 1900 * 3.75 + 97 * 15) / 1e6),
}


def reply(number):
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
    head = {"id": f"msg_{number:024}", "type": "message", "role": "assistant", "model": MODEL}
    return head | {
        "content": [{"type": "text", "text": f"ok {number}"}],
        "usage": dict(zip(names, COUNTS[number], strict=True)),
    }


@pytest.fixture
def service(monkeypatch):
    def messages(pieces, stream):
        whole = reply(server.requests - 1)
        first = whole | {"content": [], "usage": whole["usage"] | {"output_tokens": 1}}
        last = {"input_tokens": None, "output_tokens": whole["usage"]["output_tokens"]}
        events = [{"type": "message_start", "message": first}, {"type": "message_delta", "delta": {}, "usage": last}]
        return [*events, {"type": "message_stop"}] if stream else whole

    monkeypatch.setattr(model_server, "messages", messages)
    with model_server.ModelServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def book(sqlite_url, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    ledger.configure(sqlite_url)
    with ledger.open(sqlite_url) as led:
        yield led
    ledger.flush()
    ledger.configure()


def client_of(service, *, wrapped):
    client = anthropic.Anthropic(base_url=service.url, api_key="dummy", max_retries=0)
    return ledger.wrap(client) if wrapped else client


def model_of(client, *, with_id=True, **options):
    class Model(BaseChatModel):
        _llm_type = "test"

        def _generate(self, messages, **_):
            sent = client.messages.create(model=MODEL, max_tokens=9, messages=HELLO)
            read, written = sent.usage.cache_read_input_tokens, sent.usage.cache_creation_input_tokens
            given, made = sent.usage.input_tokens + read + written, sent.usage.output_tokens
            usage = {"input_tokens": given, "output_tokens": made, "total_tokens": given + made}
            usage["input_token_details"] = {"cache_read": read, "cache_creation": written}
            about = {"model_name": sent.model, "id": sent.id if with_id else None}
            message = AIMessage("ok", usage_metadata=usage, response_metadata=about)
            return ChatResult(generations=[ChatGeneration(message=message)])

    return Model(**options)


def wrapped(book, service, tmp_path, stream=False):
    for _ in COUNTS:
        list(client_of(service, wrapped=True).messages.create(model=MODEL, max_tokens=9, messages=HELLO, stream=stream))


def streamed(book, service, tmp_path):
    wrapped(book, service, tmp_path, stream=True)


def callbacks(book, service, tmp_path):
    for _ in COUNTS:
        model_of(client_of(service, wrapped=False)).invoke("hello", {"callbacks": [LedgerCallbackHandler()]})


def graph(book, service, tmp_path, *, layers=False, with_id=True):
    class State(TypedDict):
        messages: Annotated[list, add_messages]

    model = model_of(client_of(service, wrapped=layers), with_id=with_id)
    builder = StateGraph(State).add_node("ask", lambda state: {"messages": [*state["messages"], model.invoke("hi")]})
    compiled = builder.add_edge(START, "ask").compile(checkpointer=LedgerSaver(book))
    for _ in COUNTS:
        config = {"configurable": {"thread_id": "t"}, "callbacks": [LedgerCallbackHandler()] * layers}
        compiled.invoke({"messages": ["hello"]}, config)


def three_layers(book, service, tmp_path):
    graph(book, service, tmp_path, layers=True)


def three_layers_and_no_id(book, service, tmp_path):
    graph(book, service, tmp_path, layers=True, with_id=False)


def spans(book, service, tmp_path):
    for number, (fresh, read, written, made) in enumerate(COUNTS):
        usage = {"input_tokens": fresh + read + written, "output_tokens": made}
        usage |= {"cache_read.input_tokens": read, "cache_creation.input_tokens": written}
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": MODEL}
        attributes |= {f"gen_ai.usage.{name}": count for name, count in usage.items()}
        attributes["gen_ai.response.id"] = reply(number)["id"]
        book.store_spans([Span(trace_id="ab" * 16, span_id=f"{number + 1:016}", name="chat", attributes=attributes)])


def responses(book, service, tmp_path):
    for number in range(2):
        (path := tmp_path / f"{number}.json").write_text(json.dumps(reply(number)))
        book.import_files(path)


def transcript(book, service, tmp_path):
    line = {"type": "assistant", "sessionId": "s", "timestamp": "2026-08-03T09:00:00Z", "cwd": "/w"}
    lines = [line | {"uuid": str(n), "parentUuid": "0" if n else None, "message": reply(n)} for n in range(2)]
    (path := tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, lines)))
    book.import_files(path)


DOORS = [wrapped, streamed, callbacks, graph, three_layers, three_layers_and_no_id, spans, responses, transcript]


def rows(book):
    ledger.flush()
    return [{name: row[name] for name in EXPECTED} for row in book.stats("model", kind="model")]


@pytest.mark.parametrize("door", DOORS)
def test_each_door_gives_the_same_row(book, service, tmp_path, door):
    door(book, service, tmp_path)
    assert rows(book) == [EXPECTED]
    assert sum(task.tokens for task in book.tasks()) == EXPECTED["total_tokens"]


def test_all_of_them_together_give_it_once(book, service, tmp_path):
    for door in (transcript, spans, responses, three_layers):
        door(book, service, tmp_path)
    assert rows(book) == [EXPECTED]


def test_a_replay_and_a_cache_cost_nothing(book, service):
    model = model_of(client_of(service, wrapped=True))
    for resume in (False, True):
        with ledger.run("t", resume=resume):
            model.invoke("hello", {"callbacks": [LedgerCallbackHandler()]})
    caching = model_of(client_of(service, wrapped=False), cache=InMemoryCache())
    for _ in range(2):
        caching.invoke("hello", {"callbacks": [LedgerCallbackHandler()]})
    assert service.requests == 2
    ledger.flush()
    assert [(row["calls"], row["total_tokens"]) for row in book.stats(kind="model")] == [(3, EXPECTED["total_tokens"])]


def test_a_reply_that_says_it_failed_did(book, service, monkeypatch):
    failed = model_server.responses(["no"], False) | {"status": "failed", "error": {"message": "overloaded"}}
    monkeypatch.setattr(model_server, "responses", lambda *_: failed)
    client = ledger.wrap(openai.OpenAI(base_url=service.url, api_key="dummy"))
    for resume in (False, True):
        with ledger.run("t", resume=resume):
            assert client.responses.create(model="m", input="hello").status == "failed"
    assert {node.status for node in book.search("overloaded")} == {"failed"}
    assert book.stats()[0]["total_tokens"] == 7 * service.requests


def test_an_answer_from_a_gateways_cache_costs_nothing(book, service, tmp_path, monkeypatch):
    end_headers = model_server.Handler.end_headers

    def marked(handler):
        handler.send_header("cf-aig-cache-status", "HIT" if service.requests == 1 else "MISS")
        end_headers(handler)

    monkeypatch.setattr(model_server.Handler, "end_headers", marked)
    wrapped(book, service, tmp_path)
    assert [(row["calls"], row["total_tokens"]) for row in rows(book)] == [(2, sum(COUNTS[1]))]
