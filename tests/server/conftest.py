from contextlib import asynccontextmanager

import httpx
import pytest

from ledger.server import Server


class Client(httpx.AsyncClient):
    """Talks to a real server on loopback, as its first admin unless told otherwise."""

    def __init__(self, led, server):
        self.led, self.server, self.secret = led, server, server.first_token and server.first_token.secret
        headers = {"authorization": f"Bearer {self.secret}"}
        super().__init__(base_url=server.url, headers=headers, trust_env=False, verify=False, timeout=30)

    async def bearer(self, role, name=None, **options):
        issued = await self.led.create_token(name or role, role, **options)
        return {"authorization": f"Bearer {issued.secret}"}

    async def read(self, path, headers=None, /, **parameters):
        response = await self.get(path, params=parameters or None, headers=headers)
        assert response.status_code == 200, response.text
        return response.json()


@asynccontextmanager
async def _serving(led, **options):
    async with Server(led, port=0, **options) as server, Client(led, server) as client:
        yield client


@pytest.fixture
def serving():
    return _serving


@pytest.fixture
async def api(led):
    """On each backend."""
    async with _serving(led) as client:
        yield client


@pytest.fixture
async def http(local):
    async with _serving(local) as client:
        yield client
