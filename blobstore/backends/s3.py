"""Packs as objects under one prefix of an S3 bucket. Credentials, region and endpoint are the usual AWS settings."""

import asyncio
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio

from blobstore.backends.s3_client import S3Client, error_code
from blobstore.errors import FileSystemStateError, PackNotFoundError

T = TypeVar("T")
PART_SIZE = 8 * 2**20
BLOCK_SIZE = 512 * 1024
CACHE_SIZE = 64 * 2**20
_PARTS_AT_ONCE = 4


class S3Packs:
    """A `PackBackend` on S3. Short reads go through a cache of blocks, so neighbouring frames cost one request.

    The cache is in memory, because a cache on disk would keep what another host has erased.
    """

    _client: S3Client | None

    def __init__(self, bucket: str, prefix: str = "", *, cache_size: int = CACHE_SIZE, page_size: int = 1000) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self.url = f"s3://{bucket}/{self._prefix}".rstrip("/")
        self._blocks_kept, self._page_size = cache_size // BLOCK_SIZE, page_size
        self._stop: Callable[[], None] | None = None
        self._reset()
        _OPEN.add(self)

    async def write(self, name: str, data: bytes) -> None:
        async def attempt(s3: Any) -> None:
            try:
                if len(data) <= PART_SIZE:
                    await s3.put_object(**self._object(name), Body=data, IfNoneMatch="*")
                else:
                    await self._write_in_parts(s3, name, data)
            except Exception as error:
                if error_code(error) != "PreconditionFailed":
                    raise
                # An earlier attempt may have gone through, with only its answer lost.
                if await self._get(name, 0, None, s3) != data:
                    raise FileSystemStateError(f"{self.url} already has another pack named {name}") from error

        await self._request(attempt)

    async def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        if length is None or length > min(4, self._blocks_kept - 1) * BLOCK_SIZE:
            return await self._request(partial(self._get, name, offset, length))
        client = self._started()

        async def through_cache() -> bytes:
            numbers = range(offset // BLOCK_SIZE, (offset + max(length, 1) - 1) // BLOCK_SIZE + 1)
            # Shielded, because other readers may be waiting for the same block.
            blocks = await asyncio.gather(*(asyncio.shield(self._block(client, name, number)) for number in numbers))
            return b"".join(blocks)[offset % BLOCK_SIZE :][:length]

        return await asyncio.wrap_future(client.submit(through_cache))

    async def delete(self, name: str) -> None:
        async def attempt(s3: Any) -> None:
            key = self._object(name)
            # In a bucket with versioning, a plain delete only hides the pack. Deleting by version never does,
            # so a pack that a failure leaves behind is still listed.
            version = await _current_version(s3, key)
            if version:
                while version:
                    await s3.delete_object(**key, VersionId=version)
                    version = await _current_version(s3, key)
            elif (await s3.delete_object(**key)).get("DeleteMarker"):  # It was hidden, or is older than versioning.
                async for page in self._version_pages(s3, key["Key"]):
                    for old in (*page.get("Versions", ()), *page.get("DeleteMarkers", ())):
                        if old["Key"] == key["Key"]:
                            await s3.delete_object(**key, VersionId=old["VersionId"])

        try:
            await self._request(attempt)
        finally:
            self.forget()

    async def names(self) -> AsyncIterator[str]:
        query = {"Bucket": self._bucket, "Prefix": self._prefix, "Delimiter": "/", "MaxKeys": self._page_size}
        while True:
            page = await self._request(lambda s3: s3.list_objects_v2(**query))
            for item in page.get("Contents", ()):
                if name := item["Key"].removeprefix(self._prefix):  # Consoles make an object for a "folder".
                    yield name
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    async def hidden_names(self) -> set[str]:
        async def attempt(s3: Any) -> set[str]:
            try:
                return {
                    marker["Key"].removeprefix(self._prefix)
                    async for page in self._version_pages(s3, self._prefix)
                    for marker in page.get("DeleteMarkers", ())
                    if marker["IsLatest"]
                }
            except Exception as error:
                if error_code(error) in ("AccessDenied", "NotImplemented"):  # A plain bucket needs no such right.
                    return set()
                raise

        return await self._request(attempt)

    def forget(self) -> None:
        self._blocks: OrderedDict[tuple[str, int], asyncio.Task[bytes]] = OrderedDict()

    async def aclose(self) -> None:
        with self._starting:
            stop, self._stop, self._client = self._stop, None, None
        self.forget()
        if stop:
            await anyio.to_thread.run_sync(stop)

    def _reset(self) -> None:
        self._starting = threading.Lock()
        self._client = None
        self.forget()

    def _started(self) -> S3Client:
        with self._starting:
            if self._client is None:
                self._client = S3Client(self.url)
                self._stop = finalizer = weakref.finalize(self, _stop, self._client, os.getpid())
                finalizer.atexit = False  # Other exit handlers may yet write.
            return self._client

    async def _request(self, attempt: Callable[[Any], Awaitable[T]]) -> T:
        client = self._started()
        return await asyncio.wrap_future(client.submit(lambda: client.retrying(attempt)))

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name.rpartition("/")[2]}

    def _version_pages(self, s3: Any, prefix: str) -> Any:
        return s3.get_paginator("list_object_versions").paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/")

    def _block(self, client: S3Client, name: str, number: int) -> "asyncio.Task[bytes]":
        blocks, key = self._blocks, (name, number)
        task = blocks.pop(key, None)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = asyncio.create_task(client.retrying(partial(self._get, name, number * BLOCK_SIZE, BLOCK_SIZE)))
        blocks[key] = task
        if len(blocks) > self._blocks_kept:
            blocks.popitem(last=False)
        return task

    async def _get(self, name: str, offset: int, length: int | None, s3: Any) -> bytes:
        last = "" if length is None else offset + max(length, 1) - 1
        wanted = {} if (offset, length) == (0, None) else {"Range": f"bytes={offset}-{last}"}
        try:
            body = (await s3.get_object(**self._object(name), **wanted))["Body"]
        except Exception as error:
            if error_code(error) == "NoSuchKey":
                raise PackNotFoundError(f"pack {name} is not in {self.url}") from None
            if error_code(error) == "InvalidRange":
                return b""
            raise
        async with body:
            data: bytes = await body.read()
        return data[:length]

    async def _write_in_parts(self, s3: Any, name: str, data: bytes) -> None:
        upload = self._object(name)
        upload["UploadId"] = (await s3.create_multipart_upload(**upload))["UploadId"]
        slots = asyncio.Semaphore(_PARTS_AT_ONCE)

        async def send(number: int, start: int) -> dict[str, Any]:
            async with slots:
                answer = await s3.upload_part(**upload, PartNumber=number, Body=data[start : start + PART_SIZE])
            return {"PartNumber": number, "ETag": answer["ETag"]}

        sending = [asyncio.create_task(send(*part)) for part in enumerate(range(0, len(data), PART_SIZE), 1)]
        try:
            parts = await asyncio.gather(*sending)
            await s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts}, IfNoneMatch="*")
        except BaseException:
            for task in sending:
                task.cancel()
            await asyncio.gather(*sending, return_exceptions=True)
            with suppress(Exception):
                await s3.abort_multipart_upload(**upload)
            raise


async def _current_version(s3: Any, key: dict[str, str]) -> str | None:
    try:
        version: str | None = (await s3.head_object(**key)).get("VersionId")
    except Exception as error:
        if error_code(error) not in ("404", "NoSuchKey"):
            raise
        return None
    return None if version == "null" else version


def _stop(client: S3Client, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves the parent's connections alone.
        client.stop()
        if threading.current_thread() is not client.thread:
            client.thread.join(2)


_OPEN: weakref.WeakSet[S3Packs] = weakref.WeakSet()


def _leave_clients_to_the_parent() -> None:
    for packs in list(_OPEN):
        packs._reset()


os.register_at_fork(after_in_child=_leave_clients_to_the_parent)
