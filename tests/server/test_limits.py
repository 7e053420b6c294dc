import asyncio
import codecs
import gzip
import json
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from ledger.server import Limits
from tests.server.spans import PROTOBUF

GZIP = {"content-encoding": "gzip"}
NODE = json.dumps({"task": "task", "action": {"type": "x"}}).encode()


@asynccontextmanager
async def unfinished(client, headers, body=b"", path="/v1/traces", method="POST"):
    """Send the start of a request and never its end. Yield a function that waits for the status."""
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    headers = {"host": "localhost", "authorization": client.headers["authorization"], **PROTOBUF, **headers}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    writer.write("\r\n".join(lines).encode() + body)

    async def status():
        with anyio.fail_after(20):
            return int((await reader.readline()).split()[1])

    try:
        yield status
    finally:
        writer.close()


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.005)


@pytest.mark.parametrize("path", ["/v1/traces", "/v1/nodes", "/v1/reveal"])
async def test_big_bodies_are_refused_before_they_have_arrived(http, path):
    async with unfinished(http, {"content-length": 2**40}, path=path) as status:
        assert await status() == 413
    # 65 KiB of a body that claims to go on. They unzip to more than the default limit.
    bomb = gzip.compress(bytes(2**20)) * 65
    async with unfinished(
        http, GZIP | {"transfer-encoding": "chunked"}, b"%x\r\n%b\r\n" % (len(bomb), bomb), path
    ) as status:
        assert await status() == 413
    assert http.server.app.service.load.held_bytes == 0


async def test_no_body_is_read_without_the_role(http):
    for headers, refusal in [({"authorization": ""}, 401), (await http.bearer("reader"), 403)]:
        async with unfinished(http, headers | {"content-length": 1000}) as status:
            assert await status() == refusal


async def test_the_limit_is_exact_however_the_body_comes(local, serving):
    async def chunked(body):
        yield body

    async with serving(local, limits=Limits(body=3 * 2**20)) as client:
        for size, status in [(3 * 2**20, 201), (3 * 2**20 + 1, 413)]:
            body = NODE.ljust(size)
            for content, headers in [(body, {}), (chunked(body), {}), (gzip.compress(body), GZIP)]:
                assert (await client.post("/v1/nodes", content=content, headers=headers)).status_code == status


async def test_encodings(http):
    zipped = gzip.compress(NODE)
    for content, headers, status in [
        (codecs.BOM_UTF8 + NODE + b"\r\n", {}, 201),
        (gzip.compress(NODE[:9]) + gzip.compress(NODE[9:]), GZIP, 201),
        (zipped[:-4], GZIP, 400),
        (zipped + b"junk", GZIP, 400),
        (NODE, GZIP, 400),
        (gzip.compress(b"") * 2000, GZIP, 413),
        (NODE, {"content-encoding": "br"}, 415),
    ]:
        assert (await http.post("/v1/nodes", content=content, headers=headers)).status_code == status


async def test_overload_is_told_to_come_back(local, serving):
    async with serving(local, limits=Limits(requests=2)) as client:
        load, other = client.server.app.service.load, await client.bearer("admin")
        async with unfinished(client, {"content-length": 9}, b"."):
            await until(lambda: load.held_bytes == 1)
            greedy = await client.get("/v1/tasks")
            assert (greedy.status_code, greedy.headers["retry-after"]) == (429, "1")
            assert (await client.get("/v1/tasks", headers=other)).status_code == 200
            async with unfinished(client, other | {"content-length": 9}, b"."):
                await until(lambda: load.held_bytes == 2)
                full = await client.get("/v1/tasks")
                assert (full.status_code, full.headers["retry-after"]) == (503, "1")
                assert (await client.get("/healthz")).status_code == 200
        await until(lambda: load.requests == load.held_bytes == 0)
        assert (await client.get("/v1/tasks")).status_code == 200


async def test_stalled_requests_without_a_token_take_no_places(local, serving):
    stalled = {"authorization": "", "content-length": 9}, b".", "/readyz", "GET"
    async with (
        serving(local, limits=Limits(requests=2)) as client,
        unfinished(client, *stalled),
        unfinished(client, *stalled),
    ):
        await until(lambda: client.server.app.service.load.held_bytes == 2)
        assert (await client.get("/v1/tasks")).status_code == 200


async def test_headers_without_end_are_refused(http):
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    writer.write(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\nx-long: " + b"a" * 2**20)
    with anyio.fail_after(5), suppress(ConnectionError):  # It may close with the rest unread, which resets.
        assert b" 400 " in await reader.readline()
    writer.close()


async def test_bodies_in_memory_are_bounded_together(local, serving):
    nearly_all = {"content-length": 1000}, bytes(999)
    async with (
        serving(local, limits=Limits(body=1000)) as client,
        unfinished(client, *nearly_all),
        unfinished(client, *nearly_all),
    ):
        await until(lambda: client.server.app.service.load.held_bytes == 1998)
        response = await client.post("/v1/nodes", content=NODE)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")


async def test_a_stalled_upload_gives_up_its_place(local, serving):
    async with (
        serving(local, limits=Limits(upload_seconds=0.05)) as client,
        unfinished(client, {"content-length": 9}) as status,
    ):
        assert await status() == 408
