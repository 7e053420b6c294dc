"""Each test here runs on every kind of store, over every backend. A new kind of store is one more in `STORES`."""

import pytest

from ledger.api.store import StoreWithUsage
from ledger.log.log import Log
from tests.store.wire import WireStore


async def open_local(url):
    return StoreWithUsage(await Log.open(url))


async def open_wire(url):
    return WireStore(await open_local(url))


STORES = {"local": open_local, "wire": open_wire}


@pytest.fixture(params=STORES)
async def open_store(request, url):
    """Open one more store on the same ledger, as another process would."""
    opened = []

    async def open_store():
        opened.append(await STORES[request.param](url))
        return opened[-1]

    yield open_store
    for store in opened:
        await store.aclose()


@pytest.fixture
async def store(open_store):
    return await open_store()
