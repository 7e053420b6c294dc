"""Requests to a witness."""

import re
from typing import NamedTuple

import anyio

from ledger.errors import InvalidInputError, UnavailableError

TIMEOUT = 10.0
KEY_CHANGES = "Nodeledger-Key-Changes"
"""A header with the log's rotations, which C2SP has no message for. Other witnesses ignore it."""
_LARGEST_ANSWER = 2**16
_URL = re.compile(r"https?://([\w.-]{1,253}|\[[0-9a-fA-F:.]{2,45}\])(:\d{1,5})?(/[\w.~%+:/-]{0,1000})?", re.ASCII)


class Answer(NamedTuple):
    status: int
    text: str


def witness_url(url: str) -> str:
    if not _URL.fullmatch(url):
        raise InvalidInputError("a witness's URL is http(s)://HOST[:PORT][/PATH], with no password or query")
    return url.rstrip("/").removesuffix("/add-checkpoint")


async def request(url: str, path: str, body: str | None = None, headers: dict[str, str] | None = None) -> Answer:
    """POST the body or, with none, GET. Raises `UnavailableError` if no answer comes in time."""
    import urllib.request
    from http.client import HTTPException

    def send() -> Answer:
        # With only these handlers, no redirect is followed and every status is returned.
        opener = urllib.request.OpenerDirector()
        for handler in (urllib.request.ProxyHandler, urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
            opener.add_handler(handler())
        data, sent = None if body is None else body.encode(), {"Content-Type": "text/plain", **(headers or {})}
        with opener.open(urllib.request.Request(f"{witness_url(url)}/{path}", data, sent), timeout=TIMEOUT) as answer:
            return Answer(answer.status, answer.read(_LARGEST_ANSWER).decode(errors="replace"))

    try:
        with anyio.fail_after(TIMEOUT):
            return await anyio.to_thread.run_sync(send, abandon_on_cancel=True)
    except (OSError, HTTPException, ValueError, OverflowError) as error:
        cause = str(getattr(error, "reason", error)) or f"no answer in {TIMEOUT:.0f} s"
        raise UnavailableError(f"it cannot be reached: {cause[:200]}") from error
