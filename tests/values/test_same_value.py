import asyncio
import enum
import gzip
import json
import sys
import threading
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import anthropic
import attrs
import httpx
import msgspec
import openai
import pydantic
import pytest
import requests

import ledger
from ledger.values import UNMASKED, ClassRegistry, StoredObject, decode, encode

KEY, SESSION = "plain words that no pattern knows", "opensesame"
HEADERS = {"Authorization": KEY, "X-Api-Key": KEY}


def again(value, *classes):
    return decode(encode(value, UNMASKED, {}).blob.data, {}, classes=ClassRegistry(*classes))


class Struct(msgspec.Struct, frozen=True):
    cents: int

    def __post_init__(self):
        msgspec.structs.force_setattr(self, "cents", self.cents * 100)


class WithDict(msgspec.Struct, dict=True):
    cents: int

    def __post_init__(self):
        self.cents *= 100
        self.extra = "kept"


class HasSlot:
    __slots__ = ("extra",)


@dataclass(frozen=True, slots=True)
class Slotted(HasSlot):
    cents: int

    def __post_init__(self):
        object.__setattr__(self, "cents", self.cents * 100)
        object.__setattr__(self, "extra", "kept")


@dataclass
class WithProperty:
    cents: int


WithProperty.cents = property(lambda self: self._cents, lambda self, given: setattr(self, "_cents", given * 100))


@attrs.frozen(cache_hash=True)
class Attrs:
    cents: int = attrs.field(converter=lambda given: given * 100)


class Model(pydantic.BaseModel, frozen=True):
    cents: int

    @pydantic.field_validator("cents")
    @classmethod
    def scale(cls, given):
        return given * 100


@attrs.define
class SlottedError(Exception):
    cents: int = attrs.field(converter=lambda given: given * 100)


@pytest.mark.parametrize("kind", [Struct, WithDict, Slotted, WithProperty, Attrs, Model, SlottedError])
def test_no_code_of_a_class_runs_again(kind):
    live = kind(cents=3)
    back = again(live, kind)
    assert (type(back), back.cents, getattr(back, "extra", None)) == (kind, 300, getattr(live, "extra", None))
    if kind in (Struct, Slotted, Attrs):
        assert hash(back) == hash(live)


def test_an_exception_of_a_loaded_class_comes_back_with_its_data_and_cause():
    class Reason(enum.Enum):
        FUNDS = 1

    class DeclinedError(Exception):
        def __init__(self, *, reason):
            super().__init__("declined")
            self.reason = reason

    live = DeclinedError(reason=Reason.FUNDS)
    live.__cause__ = ModuleNotFoundError("gone", name="bank")
    back = again(live)
    assert (type(back), back.reason, back.__cause__.name) == (DeclinedError, Reason.FUNDS, "bank")
    assert isinstance(again(Reason.FUNDS), StoredObject)


def test_a_stored_name_imports_nothing_and_calls_nothing(tmp_path):
    made = tmp_path / "made"
    inner = [StoredObject("_io.FileIO", str(made), "enum"), StoredObject("threading.Thread", {}, "fields")]
    assert again(StoredObject("builtins.ValueError", inner, "exception")).args == tuple(inner)
    assert isinstance(again(StoredObject("this.Error", [], "exception")), StoredObject)
    assert "this" not in sys.modules


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests += 1
        body = gzip.compress(json.dumps({"error": {"message": "café"}}, ensure_ascii=False).encode())
        self.send_response(200 if self.path == "/ok" else 429)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", "7")
        self.send_header("Set-Cookie", f"id={SESSION}")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def twice(tmp_path, monkeypatch):
    """Run a request as a skill, live and then replayed, and return what `look` sees in the outcome."""
    monkeypatch.setenv("NODELEDGER_URL", str(tmp_path / "ledger"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests = 0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def run(request, look):
        skill, seen = ledger.skill(name="fetch")(lambda url: request(url)), []
        after = ledger.skill(name="after")(lambda: 1)
        for _ in range(2):
            with ledger.run("t", resume=True):
                try:
                    outcome = skill(f"http://127.0.0.1:{server.server_port}")
                except Exception as error:
                    outcome = error
                seen.append((type(outcome).__name__, str(outcome), look(outcome)))
                after()
        assert seen[0] == seen[1] and server.requests == 1
        with ledger.open() as led:
            stored = "".join(led.export("t", format="jsonl"))
        assert KEY not in stored and SESSION not in stored
        return seen[1][2]

    yield run
    server.shutdown()
    server.server_close()


def parts(response):
    request = response.request
    sent = request.method, str(request.url), dict(request.headers)
    return response.status_code, response.headers["retry-after"], response.json(), response.text, sent


def ask_openai(url):
    openai.OpenAI(base_url=url, api_key=KEY, max_retries=0).chat.completions.create(model="m", messages=[])


def ask_anthropic(url):
    anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0).messages.create(model="m", messages=[], max_tokens=1)


@pytest.mark.parametrize(
    "request_",
    [
        lambda url: httpx.get(url, headers=HEADERS).raise_for_status(),
        lambda url: requests.get(url, headers=HEADERS, timeout=9).raise_for_status(),
        ask_openai,
        ask_anthropic,
    ],
)
def test_a_replayed_error_has_its_response(twice, request_):
    assert twice(request_, lambda error: parts(error.response))[:3] == (429, "7", {"error": {"message": "café"}})


@pytest.mark.parametrize("library", [httpx, requests])
def test_a_returned_response_is_replayed(twice, library):
    def look(response):
        return response.cookies["id"], *parts(response), response.elapsed

    seen = twice(lambda url: library.get(f"{url}/ok", headers=HEADERS), look)
    assert seen[:3] == (SESSION, 200, "7")


def test_an_error_of_a_stream_has_its_status(twice):
    def stream(url):
        with httpx.stream("GET", url) as response:
            response.raise_for_status()

    assert twice(stream, lambda error: error.response.status_code) == 429


def test_urllib_errors(twice):
    def look(error):
        return error.code, error.headers["retry-after"], error.reason, isinstance(error, urllib.error.HTTPError)

    assert twice(urllib.request.urlopen, look) == (429, "7", "Too Many Requests", True)


def test_aiohttp_errors(twice):
    async def get(url):
        async with aiohttp.ClientSession(raise_for_status=True, headers=HEADERS) as session:
            await session.get(url)

    def look(error):
        return error.status, error.headers["retry-after"], error.request_info.url.host

    assert twice(lambda url: asyncio.run(get(url)), look) == (429, "7", "127.0.0.1")
