"""Packs as files in one directory."""

import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TypeVar

import anyio

from blobstore.errors import FileSystemStateError, PackNotFoundError
from blobstore.files import make_directory, sync_directory, write_durably

T = TypeVar("T")


class DirectoryPacks:
    def __init__(self, path: Path) -> None:
        self.path = path

    async def write(self, name: str, data: bytes) -> None:
        def work() -> None:
            make_directory(self.path)
            write_durably(self.path / name, data, mode=0o444)

        await self._in_thread(work)

    async def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        def work() -> bytes:
            try:
                with (self.path / Path(name).name).open("rb") as file:
                    file.seek(offset)
                    return file.read(length)
            except FileNotFoundError:
                raise PackNotFoundError(f"pack {name} is not in {self.path}") from None

        return await self._in_thread(work)

    async def delete(self, name: str) -> None:
        def work() -> None:
            (self.path / Path(name).name).unlink(missing_ok=True)
            if self.path.is_dir():
                sync_directory(self.path)

        await self._in_thread(work)

    async def names(self) -> AsyncIterator[str]:
        def work() -> list[str]:
            if not self.path.is_dir():
                return []
            names = os.listdir(self.path)
            if os.access(self.path, os.W_OK):
                # Callers act on what is here or gone, and an earlier write or delete may have died before its sync.
                sync_directory(self.path)
                sync_directory(self.path.parent)
            return names

        for name in await self._in_thread(work):
            yield name

    def forget(self) -> None:
        """Nothing is cached."""

    async def aclose(self) -> None:
        """Nothing stays open between calls."""

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await anyio.to_thread.run_sync(work)
        except OSError as error:
            raise FileSystemStateError(f"pack directory {self.path}: {error}") from error
