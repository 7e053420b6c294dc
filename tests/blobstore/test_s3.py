import asyncio
from random import Random

import pytest

import ledger
from blobstore.backends import s3_client
from blobstore.backends.s3 import BLOCK_SIZE, PART_SIZE, S3Packs
from blobstore.errors import FileSystemStateError, IntegrityError, UnavailableError
from ledger.errors import InvalidInputError
from tests.services import free_port
from tests.support import run_python


@pytest.fixture
async def open_packs(minio, s3_url):
    opened = []

    def open_packs(bucket=minio.bucket, below="", **options):
        opened.append(S3Packs(bucket, s3_url.rpartition("/")[2] + below, **options))
        return opened[-1]

    yield open_packs
    for packs in opened:
        await packs.aclose()


@pytest.fixture
def relayed(minio, s3_url, relay, monkeypatch):
    started = relay(minio.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{started.port}")
    return started


@pytest.mark.parametrize("size", [100, PART_SIZE + 1])
async def test_a_pack_is_never_overwritten(minio, open_packs, size):
    packs, data = open_packs(), Random(1).randbytes(size)
    await packs.write("a.pack", data)
    await packs.write("a.pack", data)
    with pytest.raises(FileSystemStateError, match="already has another pack"):
        await packs.write("a.pack", data[::-1])
    assert await packs.read("a.pack", 0, 100) == data[:100]
    key = f"{packs.url.split('/', 3)[3]}/a.pack"
    assert minio.client.head_object(Bucket=minio.bucket, Key=key)["ETag"].endswith('-2"') == (size > PART_SIZE)
    assert "Uploads" not in minio.client.list_multipart_uploads(Bucket=minio.bucket, Prefix=key)


async def test_a_listing_has_every_page_and_no_other_prefix(open_packs):
    packs, names = open_packs(page_size=2), [f"{number}.pack" for number in range(5)]
    await asyncio.gather(*(packs.write(name, b"x") for name in names))
    await open_packs(below="/inner").write("inner.pack", b"x")
    await open_packs(below="-next").write("next.pack", b"x")
    assert [name async for name in packs.names()] == names


@pytest.mark.parametrize("delivered", [False, True])
async def test_requests_that_are_cut_off_are_made_again(open_packs, relayed, delivered):
    packs = open_packs()
    relayed.cut(b"the pack's bytes", delivered=delivered)
    await packs.write("a.pack", b"the pack's bytes")
    relayed.cut(b"GET ", delivered=delivered)
    assert await packs.read("a.pack", 4, 4) == b"pack"
    assert relayed.cuts == 2


async def test_the_cache_saves_requests_and_is_bounded(open_packs, relayed):
    packs, data = open_packs(cache_size=3 * BLOCK_SIZE), Random(2).randbytes(4 * BLOCK_SIZE)
    await packs.write("a.pack", data)

    async def requests_for(*offsets):
        relayed.requests.clear()
        parts = await asyncio.gather(*(packs.read("a.pack", offset, 10) for offset in offsets))
        assert parts == [data[offset : offset + 10] for offset in offsets]
        return sum(request.startswith(b"GET ") for request in relayed.requests)

    assert await requests_for(0, 1000, 2000) == 1
    assert await requests_for(3000) == 0
    assert await requests_for(BLOCK_SIZE, 2 * BLOCK_SIZE, 3 * BLOCK_SIZE) == 3
    assert await requests_for(3000) == 1


async def test_a_first_pack_can_be_written_while_the_interpreter_exits(open_packs):
    packs = open_packs()
    script = """
        import asyncio, atexit, sys
        from blobstore.backends.s3 import S3Packs
        atexit.register(lambda: asyncio.run(S3Packs(*sys.argv[1:]).write("last.pack", b"words")))
    """
    run_python(script, *packs.url.split("/", 3)[2:])
    assert await packs.read("last.pack") == b"words"


async def test_deleting_removes_old_versions_too(minio, open_packs):
    minio.client.create_bucket(Bucket="versioned")
    minio.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    packs = open_packs("versioned")
    await packs.write("a.pack", b"erased")
    await packs.write("a.pack.other", b"kept")
    await packs.delete("a.pack")
    left = minio.client.list_object_versions(Bucket="versioned")
    assert [version["Key"].rpartition("/")[2] for version in left["Versions"]] == ["a.pack.other"]
    assert "DeleteMarkers" not in left


async def test_bad_settings_are_not_taken_for_damage(open_packs, monkeypatch):
    with pytest.raises(FileSystemStateError, match="NoSuchBucket") as caught:
        await open_packs("absent").read("a.pack", 0, 1)
    assert not isinstance(caught.value, IntegrityError | UnavailableError)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(FileSystemStateError, match="SignatureDoesNotMatch"):
        await open_packs().write("a.pack", b"x")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(s3_client, "_FIRST_CONTACT_TIMEOUT", 0.1)
    with pytest.raises(UnavailableError, match="connect"):
        await open_packs().read("a.pack")


@pytest.mark.parametrize("blobs", ["s3://", "s3://id:hunter2@bucket/prefix", "s3://bucket/a?region=x", "gs://bucket"])
async def test_a_bad_location_is_refused(sqlite_url, s3_url, blobs):
    with pytest.raises(InvalidInputError, match="s3://bucket/prefix") as caught:
        await ledger.open(sqlite_url, blobs=blobs)
    assert "hunter2" not in str(caught.value)


@pytest.fixture
async def versioned(minio, s3_url, sqlite_url):
    """A ledger with a pack in a bucket with versioning, and a function that lists all that the bucket keeps."""
    bucket = s3_url.rpartition("/")[2]
    minio.client.create_bucket(Bucket=bucket)
    minio.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})

    def kept():
        found = minio.client.list_object_versions(Bucket=bucket)
        return [each["Key"] for each in (*found.get("Versions", ()), *found.get("DeleteMarkers", ()))]

    async with ledger.open(sqlite_url, blobs=f"s3://{bucket}/packs") as led:
        await led.trace("doomed", Random(3).randbytes(1_200_000))
        assert kept()
        yield led, bucket, kept


async def test_an_erasure_that_may_not_delete_versions_fails_until_it_may(versioned, monkeypatch):
    from aiobotocore.client import AioBaseClient

    led, _, kept = versioned
    call = AioBaseClient._make_api_call

    async def refusing(client, operation, parameters):
        if operation == "ListObjectVersions" or (operation == "DeleteObject" and "VersionId" in parameters):
            raise client.exceptions.ClientError({"Error": {"Code": "AccessDenied"}}, operation)
        return await call(client, operation, parameters)

    with monkeypatch.context() as patch:
        patch.setattr(AioBaseClient, "_make_api_call", refusing)
        for attempt in (lambda: led.erase("doomed"), led.compact, led.finish_erasures):
            with pytest.raises(FileSystemStateError, match="AccessDenied"):
                await attempt()
        assert "may still be stored" in " ".join((await led.verify()).notes)
    await led.compact()
    assert kept() == []


async def test_a_pack_that_was_only_hidden_is_found_and_deleted(minio, versioned, monkeypatch):
    led, bucket, kept = versioned

    async def hide(_, name):
        minio.client.delete_object(Bucket=bucket, Key=f"packs/{name}")

    with monkeypatch.context() as patch:
        patch.setattr(S3Packs, "delete", hide)
        await led.erase("doomed")
    (problem,) = (await led.verify()).problems
    assert problem.kind == "erasure" and "old versions of 1 deleted pack" in problem.message
    assert (await led.compact()).packs_removed == 1
    assert kept() == [] and (await led.verify()).ok
