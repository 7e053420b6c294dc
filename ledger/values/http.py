"""The requests, responses and headers of HTTP libraries, as plain data and back. No connection is kept or made."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from ledger.values.conversion import Conversion, class_of

_Flat = dict[str, Any]


def _flatten_headers(pairs: Iterable[tuple[Any, Any]]) -> list[_Flat]:
    """Each header is a dict of its own: names can repeat, and masking hides the whole value under a sensitive key."""
    return [{str(name): value} for name, value in pairs]


def _header_pairs(flat: list[_Flat]) -> list[tuple[str, Any]]:
    return [pair for header in flat for pair in header.items()]


def _flatten_body(body: bytes | None) -> str | bytes | None:
    """Text is stored as text, so that it can be read and searched."""
    with suppress(UnicodeDecodeError):
        return None if body is None else body.decode()
    return body


def _body(flat: str | bytes | None) -> bytes | None:
    return flat.encode() if isinstance(flat, str) else flat


def _if_known(holder: Any, name: str) -> Any:
    with suppress(RuntimeError):  # How httpx says that a part was never set, or has not been read.
        return getattr(holder, name)
    return None


def _flatten_httpx_headers(headers: Any) -> list[_Flat]:
    return _flatten_headers((name.decode("latin-1"), value.decode("latin-1")) for name, value in headers.raw)


def _httpx_headers(package: str, flat: list[_Flat]) -> Any:
    pairs = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in _header_pairs(flat)]
    return class_of(package, "Headers")(pairs)


def _flatten_httpx_request(request: Any) -> _Flat:
    body = _flatten_body(_if_known(request, "content"))
    return {"method": request.method, "url": str(request.url), "headers": request.headers, "body": body}


def _httpx_request(package: str, flat: _Flat) -> Any:
    body = _body(flat["body"])
    request = class_of(package, "Request")(flat["method"], flat["url"], content=iter(()) if body is None else body)
    request.headers = flat["headers"].copy()
    return request


def _flatten_httpx_response(response: Any) -> _Flat:
    body = _if_known(response, "content")
    if body is None and not (response.is_closed or response.is_error):
        raise ValueError("its body has yet to be read")
    return {
        "status": response.status_code,
        "body": _flatten_body(body),
        "headers": response.headers,
        "encoding": None if body is None else response.encoding,
        "version": response.http_version,
        "reason": response.reason_phrase,
        **{name: _if_known(response, name) for name in ("request", "next_request", "history", "elapsed")},
    }


def _httpx_response(package: str, flat: _Flat) -> Any:
    body = _body(flat["body"])
    response = class_of(package, "Response")(
        flat["status"],
        content=iter(()) if body is None else body,
        extensions={"http_version": flat["version"].encode(), "reason_phrase": flat["reason"].encode()},
    )
    response.close()
    # The headers come after the body, which is already decompressed, whatever they say.
    response.headers = flat["headers"].copy()
    for name in ("encoding", "request", "next_request", "history", "elapsed"):
        if flat[name] is not None:
            setattr(response, name, flat[name])
    return response


def _httpx(package: str) -> dict[tuple[str, str], Conversion]:
    parts: dict[str, Any] = {
        "URL": (str, lambda text: class_of(package, "URL")(text)),
        "Headers": (_flatten_httpx_headers, partial(_httpx_headers, package)),
        "Request": (_flatten_httpx_request, partial(_httpx_request, package)),
        "Response": (_flatten_httpx_response, partial(_httpx_response, package)),
    }
    return {(package, name): Conversion(f"{package}.{name}", *ways) for name, ways in parts.items()}


def _flatten_prepared_request(request: Any) -> _Flat:
    # A body that was a file or a generator is used up.
    body = request.body if isinstance(request.body, str | bytes) else None
    return {"method": request.method, "url": request.url, "headers": request.headers, "body": body}


def _prepared_request(flat: _Flat) -> Any:
    request = class_of("requests", "PreparedRequest")()
    request.method, request.url, request.headers, request.body = (flat[n] for n in ("method", "url", "headers", "body"))
    return request


_RESPONSE_PARTS = ("status_code", "reason", "url", "headers", "encoding", "request", "history", "elapsed")


def _flatten_requests_response(response: Any) -> _Flat:
    body = response._content  # Each public way to look would read a body that is being streamed.
    if body is False and response.ok:
        raise ValueError("its body has yet to be read")
    jar = [[each.name, each.domain, each.path, {"cookie": each.value}] for each in response.cookies]
    parts = {name: getattr(response, name) for name in _RESPONSE_PARTS}
    return {"body": _flatten_body(body or b""), **parts, "jar": jar}


def _requests_response(flat: _Flat) -> Any:
    response = class_of("requests", "Response")()
    response.__setstate__({"_content": _body(flat["body"]), **{name: flat[name] for name in _RESPONSE_PARTS}})
    for name, domain, path, hidden in flat["jar"]:
        response.cookies.set(name, hidden["cookie"], domain=domain, path=path)
    return response


def _http_message(flat: list[_Flat]) -> Any:
    message = class_of("http.client", "HTTPMessage")()
    for name, value in _header_pairs(flat):
        message[name] = value
    return message


def _multidict(flat: list[_Flat]) -> Any:
    return class_of("multidict", "CIMultiDict")(_header_pairs(flat))


def _flatten_items(headers: Any) -> list[_Flat]:
    return _flatten_headers(headers.items())


HTTP: dict[tuple[str, str], Conversion] = {
    **_httpx("httpx"),
    **_httpx("httpx2"),
    **{
        (package, name): Conversion(f"{package}.{name}", flatten, rebuild)
        for package, name, flatten, rebuild in (
            ("requests", "Response", _flatten_requests_response, _requests_response),
            ("requests", "PreparedRequest", _flatten_prepared_request, _prepared_request),
            (
                "requests",
                "CaseInsensitiveDict",
                _flatten_items,
                lambda flat: class_of("requests.structures", "CaseInsensitiveDict")(_header_pairs(flat)),
            ),
            ("http", "HTTPMessage", _flatten_items, _http_message),
            ("multidict", "CIMultiDict", _flatten_items, _multidict),
            (
                "multidict",
                "CIMultiDictProxy",
                _flatten_items,
                lambda flat: class_of("multidict", "CIMultiDictProxy")(_multidict(flat)),
            ),
            ("yarl", "URL", str, lambda text: class_of("yarl", "URL")(text, encoded=True)),
        )
    },
}
