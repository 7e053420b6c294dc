"""The pack backends, and the blob store over each of them."""

import asyncio
from random import Random

import pytest

from blobstore import Blob, BlobCorruptError, BlobNotFoundError, BlobStore, PackNotFoundError, digest_of
from blobstore.backends.database import DatabasePacks
from blobstore.catalog import create_tables
from ledger.log.locations import open_packs

MIB = 2**20


@pytest.fixture
async def open_store(connect, packs_url):
    """Open the same store once more, as another process would."""
    await connect().write(create_tables)
    stores = []

    def open_store():
        database = connect()
        stores.append(BlobStore(database, open_packs(packs_url, database) if packs_url else DatabasePacks(database)))
        return stores[-1]

    yield open_store
    for store in stores:
        await store.packs.aclose()


@pytest.fixture
def packs(open_store):
    return open_store().packs


async def names(packs):
    return sorted([name async for name in packs.names()])


async def test_ranges_are_cut_short_at_the_end(packs):
    data = Random(1).randbytes(3 * MIB + 17)
    await packs.write("a.pack", data)
    assert await packs.read("a.pack") == data
    assert await packs.read("a.pack", 5) == data[5:]
    size = len(data)
    for offset, length in [
        (0, 1),
        (7, 0),
        (MIB - 3, 6),
        (MIB, MIB),
        (1, size),
        (size - 4, 99),
        (size, 5),
        (9 * MIB, 5),
    ]:
        assert await packs.read("a.pack", offset, length) == data[offset : offset + length]


async def test_a_large_pack_comes_back_whole(packs):
    data = Random(2).randbytes(17 * MIB)
    await packs.write("large.pack", data)
    assert digest_of(await packs.read("large.pack")) == digest_of(data)


async def test_a_deleted_pack_is_gone_even_if_it_was_just_read(packs):
    assert await names(packs) == []
    await asyncio.gather(packs.write("a.pack", b"first"), packs.write("b.pack", b"second"))
    assert await names(packs) == ["a.pack", "b.pack"]
    assert await packs.read("a.pack", 1, 2) == b"ir"
    await packs.delete("a.pack")
    await packs.delete("a.pack")
    assert await names(packs) == ["b.pack"]
    for length in (None, 0, 2):
        with pytest.raises(PackNotFoundError, match=r"a\.pack"):
            await packs.read("a.pack", 1, length)


async def test_a_backend_serves_several_event_loops(packs):
    await asyncio.to_thread(asyncio.run, packs.write("a.pack", b"shared"))
    assert await asyncio.to_thread(asyncio.run, packs.read("a.pack", 0, 3)) == b"sha"
    assert await packs.read("a.pack", 3, 3) == b"red"


async def test_blobs_of_every_size_are_read_by_another_process(open_store):
    store, random = open_store(), Random(3)
    blobs = [b"", b"small", random.randbytes(300_000), random.randbytes(5 * MIB)]
    digests = [await store.put(data) for data in blobs]
    stored = await names(store.packs)
    assert stored
    other = open_store()
    assert [await other.put(data) for data in blobs] == digests == list(map(digest_of, blobs))
    assert await names(store.packs) == stored
    assert await other.get_many(digests) == dict(zip(digests, blobs, strict=True))
    assert await other.read_range(digests[-1], 4 * MIB, 1000) == blobs[-1][4 * MIB :][:1000]
    assert await other.verify() == []
    with pytest.raises(BlobNotFoundError):
        await other.get(digest_of(b"absent"))


async def test_many_small_blobs_share_few_packs(open_store):
    random = Random(4)
    blobs = [Blob.of(random.randbytes(1000), None) for _ in range(3000)]
    store = open_store()
    await store.put_many(blobs)
    assert len(await names(store.packs)) == 1
    assert await open_store().get_many(blob.digest for blob in blobs) == {blob.digest: blob.data for blob in blobs}


async def test_a_lost_pack_is_found_by_verify_whatever_was_read_before(open_store):
    store, data = open_store(), Random(5).randbytes(2 * MIB)
    digest = await store.put(data)
    assert await store.get(digest) == data
    for name in await names(store.packs):
        await open_store().packs.delete(name)
    assert await store.verify()
    with pytest.raises(BlobCorruptError):
        await store.get(digest)
