"""`ledger.wrap`, for the OpenAI and Anthropic SDKs.

What is recorded is the JSON that the service sent. A replay hands it to the SDK's own parser, so every way of
calling (`create`, `parse`, `stream`, raw responses) gives its usual types. Both SDKs send each call through
`request`, above their retries, and give each successful response to one parser.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ledger.errors import InvalidInputError
from ledger.integrations.clients.internals import has_internals, replace_parser, status_error
from ledger.integrations.clients.responses import BodyRecorder, event_stream, note_usage, outcome_of, parse_body
from ledger.recording.call import Call, Replayed, active
from ledger.recording.definition import Definition
from ledger.recording.generators import end_of_record
from ledger.recording.lifecycle import Inside, afinish_call, astart, finish_call, new_call, start_now
from ledger.recording.pools import carry_context
from ledger.recording.steps import adrive, drive

Client = TypeVar("Client")
_SDKS = ("openai", "anthropic")
_ENDPOINTS = ("chat/completions", "completions", "responses", "embeddings", "messages")
_CONTENT = ("model", "messages", "input", "prompt", "system", "instructions", "tools")
_responses: ContextVar[list[Any]] = ContextVar("ledger.responses")


def _as_sent(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_sent(item) for key, item in value.items() if type(item).__name__ not in ("NotGiven", "Omit")}
    if isinstance(value, list | tuple):
        return [_as_sent(item) for item in value]
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    return value


def _context(body: dict[str, Any]) -> dict[str, Any]:
    context = {"model": body.get("model"), "parameters": {k: v for k, v in body.items() if k not in _CONTENT}}
    messages, tools = (
        [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
        for items in (body.get("messages") or body.get("input"), body.get("tools"))
    )
    system = [message.get("content") for message in messages if message.get("role") in ("system", "developer")]
    if prompt := body.get("system") or body.get("instructions") or (system[0] if len(system) == 1 else system):
        context["prompt"] = prompt
    if tools:
        context["tools"] = [(tool.get("function") or tool).get("name") or tool.get("type") for tool in tools]
    return context


class _ClientRecorder:
    """Replaces one client's `request` method, to record its model calls or answer them from a replay."""

    def __init__(self, client: Any, sdk: str) -> None:
        self._client, self._sdk = client, sys.modules[sdk]
        # The HTTP library is whichever one this release of the SDK uses.
        self._http = sys.modules[type(client.base_url).__module__.partition(".")[0]]
        self._definitions = {
            endpoint: Definition(f"{sdk}.{endpoint.replace('/', '.')}", "model", revive=self._revive)
            for endpoint in _ENDPOINTS
        }

    def attach(self) -> None:
        client = self._client
        self._request, self._process = client.request, replace_parser(client, self.process_response)
        client.request = self.arequest if inspect.iscoroutinefunction(client.request) else self.request

    def process_response(self, **options: Any) -> Any:
        _responses.get([]).append(options["response"])
        return self._process(**options)

    def request(self, cast_to: Any, options: Any, **how: Any) -> Any:
        if (call := self._prepare(options, how)) is None:
            return self._request(cast_to, options, **how)
        start_now(call)
        if replayed := call.replayed:
            if call.chunks is not None:
                drive(replayed.deliver())
            return self._parse_again(call, replayed, cast_to, options, how)
        responses: list[Any] = []
        token = _responses.set(responses)
        try:
            with Inside(call):
                result = self._request(cast_to, options, **how)
        except BaseException as error:
            finish_call(call, **self._failure(call, responses, error))
            raise
        finally:
            _responses.reset(token)
        if outcome := self._success(call, responses):
            finish_call(call, **outcome)
        return result

    async def arequest(self, cast_to: Any, options: Any, **how: Any) -> Any:
        if (call := self._prepare(options, how)) is None:
            return await self._request(cast_to, options, **how)
        await astart(call)
        if replayed := call.replayed:
            if call.chunks is not None:
                await adrive(replayed.deliver())
            return await self._parse_again(call, replayed, cast_to, options, how)
        responses: list[Any] = []
        token = _responses.set(responses)
        try:
            with Inside(call):
                result = await self._request(cast_to, options, **how)
        except BaseException as error:
            await afinish_call(call, **self._failure(call, responses, error))
            raise
        finally:
            _responses.reset(token)
        if outcome := self._success(call, responses):
            await afinish_call(call, **outcome)
        return result

    def _prepare(self, options: Any, how: Mapping[str, Any]) -> Call | None:
        path, given = urlsplit(str(options.url)).path, options.json_data
        endpoint = next((each for each in _ENDPOINTS if path.endswith(f"/{each}")), None)
        if endpoint is None or options.method.lower() != "post" or not isinstance(given, dict) or "/threads/" in path:
            return None
        for name, value in given.items():
            if isinstance(value, Iterator):  # An iterator can be read only once, and the SDK needs it too.
                given[name] = list(value)
        body = _as_sent({**given, **(options.extra_json or {})})
        call = new_call(self._definitions[endpoint], body, active.get())
        call.annotate(**_context(body))
        call.chunks = [] if how.get("stream") else None
        return call

    def _success(self, call: Call, responses: list[Any]) -> dict[str, Any] | None:
        """Return how the call ends, or None if the program has yet to read the body."""
        response = responses[-1]
        call.annotate(request_id=response.headers.get("x-request-id") or response.headers.get("request-id"))
        if call.chunks is not None and "json" in response.headers.get("content-type", ""):
            call.chunks = None
        if not response.is_closed or call.chunks is not None:
            BodyRecorder(call, response)
            return None
        return outcome_of(call, response, response.content)

    def _failure(self, call: Call, responses: list[Any], error: BaseException) -> dict[str, Any]:
        call.chunks = None
        if responses and responses[-1].is_success and responses[-1].is_closed:
            # The answer came and is paid for, but does not fit the format that the program asked for.
            note_usage(call, body := parse_body(responses[-1].content), responses[-1])
            return {"output": {"status_code": responses[-1].status_code, "body": body}, "error": error}
        if isinstance(error, self._sdk.APIStatusError):
            return {"output": {"status_code": error.status_code, "body": error.response.text}, "error": error}
        return {"error": error}

    def _response(self, status: int, headers: Mapping[str, str] | None = None, **body: Any) -> Any:
        request = self._http.Request("POST", self._client.base_url, headers=headers)
        return self._http.Response(status, request=request, **body)

    def _revive(self, failure: Mapping[str, Any], output: Any) -> Any:
        if isinstance(output, dict) and output["status_code"] >= 300:
            return status_error(self._client, self._response(output["status_code"], text=output["body"]))
        if isinstance(output, dict):
            return _ParseAgainError()
        kind = self._sdk.APITimeoutError if "Timeout" in failure["type"] else self._sdk.APIConnectionError
        return kind(request=self._response(200).request)

    def _parse_again(self, call: Call, replayed: Replayed, cast_to: Any, options: Any, how: Mapping[str, Any]) -> Any:
        output, given = replayed.output, options.headers if isinstance(options.headers, Mapping) else {}
        headers = {name: value for name, value in given.items() if isinstance(value, str)}
        if isinstance(replayed.error, _ParseAgainError):
            response = self._response(200, headers, json=output["body"])
        elif call.chunks is None or not isinstance(output, list) or (replayed.error and not output):
            response = self._response(200, headers, json=replayed.result())
        else:
            content = event_stream(output, ended=replayed.status == "completed")
            response = self._response(200, headers, stream=self._body(content, lambda: end_of_record(call, replayed)))
            response.headers["content-type"] = "text/event-stream"
        if request_id := replayed.context.get("request_id"):
            response.headers["x-request-id"] = response.headers["request-id"] = request_id
        stream, stream_cls = how.get("stream", False), how.get("stream_cls")
        return self._process(cast_to=cast_to, options=options, response=response, stream=stream, stream_cls=stream_cls)

    def _body(self, content: bytes, at_end: Callable[[], object]) -> Any:
        def read(_: object) -> Iterator[bytes]:
            yield content
            at_end()

        async def aread(body: object) -> Any:
            for data in read(body):
                yield data

        bases = (self._http.SyncByteStream, self._http.AsyncByteStream)
        return type("RecordedBody", bases, {"__iter__": read, "__aiter__": aread})()


class _ParseAgainError(Exception):
    """Stands for whatever the SDK raised while it parsed a good response, and will raise again."""


def wrap(client: Client) -> Client:
    """Record the model calls of an OpenAI or Anthropic client, and of copies made from it. Returns the client."""
    sdk = next((name for kind in type(client).__mro__ if (name := kind.__module__.partition(".")[0]) in _SDKS), None)
    target: Any = client
    if sdk is None or not has_internals(client):
        hint = f"; if it is one, install a release of {sdk} that nodeledger's `{sdk}` extra allows" if sdk else ""
        raise InvalidInputError(
            f"wrap takes a client of the openai or anthropic package, not {type(client).__name__}{hint}"
        )
    if isinstance(getattr(target.request, "__self__", None), _ClientRecorder):
        return client
    carry_context()
    _ClientRecorder(client, sdk).attach()
    copy = target.copy
    target.copy = target.with_options = functools.wraps(copy)(lambda **options: wrap(copy(**options)))
    return client
