"""Appends to PostgreSQL and bulk writes to S3, against real servers on loopback."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from unittest.mock import patch

import blobstore
from benchmarks.appends import WRITERS, append_all, checkpoints, medians, payloads
from benchmarks.harness import Row, text
from blobstore.backends.s3 import S3Packs
from tests.services import Minio, Postgres

KEY = "a key for benchmarks, and for nothing else"
CONCURRENT_PUTS = 32


async def postgres_saver(postgres: Postgres, events: list, writers: int, connections: int = 1) -> float:
    """A saver's puts take turns, even over a pool. So its best case is a saver and a connection for each task."""
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

    postgres.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    async with AsyncExitStack() as stack:
        savers = [
            await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(postgres.url()))
            for _ in range(connections)
        ]
        await savers[0].setup()
        prepared = checkpoints(events, writers)

        async def write(number: int) -> None:
            for step, (config, checkpoint, metadata, _) in enumerate(prepared[number]):
                # It stores a channel's value only when it is told of a new version.
                versions = checkpoint["channel_versions"] = dict.fromkeys(checkpoint["channel_values"], str(step))
                await savers[number % connections].aput(config, checkpoint, metadata, versions)

        start = time.perf_counter()
        await asyncio.gather(*map(write, range(writers)))
        return len(events) / (time.perf_counter() - start)


async def packed(minio: Minio, folder: Path, blobs: list[bytes]) -> float:
    packs = S3Packs(minio.bucket, minio.new_url().rpartition("/")[2])
    async with blobstore.open(folder / "store", packs=packs) as store:
        assert not [
            name async for name in packs.names()
        ]  # This also connects, as the peer has before its clock starts.
        start = time.perf_counter()
        await store.put_many([blobstore.Blob.of(data, None) for data in blobs])
        taken = time.perf_counter() - start
        assert [name async for name in packs.names()]
        return len(blobs) / taken


async def an_object_each(minio: Minio, blobs: list[bytes]) -> float:
    from aiobotocore.config import AioConfig
    from aiobotocore.session import get_session

    prefix = minio.new_url().rpartition("/")[2]
    async with get_session().create_client("s3", config=AioConfig(max_pool_connections=CONCURRENT_PUTS)) as s3:
        await s3.list_objects_v2(Bucket=minio.bucket, Prefix=prefix)

        async def write(lane: int) -> None:
            for data in blobs[lane::CONCURRENT_PUTS]:
                await s3.put_object(Bucket=minio.bucket, Key=f"{prefix}/{blobstore.digest_of(data).hex()}", Body=data)

        start = time.perf_counter()
        await asyncio.gather(*map(write, range(CONCURRENT_PUTS)))
        return len(blobs) / (time.perf_counter() - start)


def run(quick: bool) -> Iterator[Row]:
    many = payloads(9_600 if quick else 32_000)
    few = many[: 640 if quick else 1_920]
    with Postgres() as postgres:
        rates = medians(
            {
                "ours": lambda _: append_all(postgres.new_url(), many, WRITERS, KEY),
                "saver": lambda _: postgres_saver(postgres, few, WRITERS),
                "savers": lambda _: postgres_saver(postgres, few, WRITERS, WRITERS),
                "ours, one": lambda _: append_all(postgres.new_url(), few, 1, KEY),
                "saver, one": lambda _: postgres_saver(postgres, few, 1),
            }
        )
    for work, mine, peer, theirs, target in (
        ("PostgreSQL appends, 64 async tasks", "ours", "AsyncPostgresSaver", "saver", 5),
        ("PostgreSQL appends, 64 async tasks", "ours", "64 AsyncPostgresSavers", "savers", None),
        ("PostgreSQL appends, one writer", "ours, one", "AsyncPostgresSaver", "saver, one", None),
    ):
        yield Row(work, "events/s", rates[mine], peer, rates[theirs], target, higher_is_better=True)

    blobs = [text(number, 2048).encode() for number in range(5_000 if quick else 20_000)]
    with Minio() as minio, patch.dict(os.environ, minio.environment):
        rates = medians(
            {
                "packs": lambda folder: packed(minio, folder, blobs),
                "objects": lambda _: an_object_each(minio, blobs[: 320 if quick else 1_000]),
            }
        )
    peer = f"an object each, {CONCURRENT_PUTS} at once"
    yield Row("Bulk writes of 2 KiB blobs to S3", "blobs/s", rates["packs"], peer, rates["objects"], 10, True)
