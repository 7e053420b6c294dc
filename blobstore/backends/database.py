"""Packs as rows, for a store that is one database and nothing else."""

from collections.abc import AsyncIterator

from blobstore.errors import PackNotFoundError
from blobstore.sql import Database, Table

PACKS = Table("packs", {"name": "text", "data": "bytes"})
_WHOLE = 2**30


class DatabasePacks:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def write(self, name: str, data: bytes) -> None:
        await self._database.write(lambda session: session.put(PACKS, [(name, data)]))

    async def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        rows = await self._database.read(
            lambda session: session.execute(
                "SELECT substr(data, CAST(? AS INTEGER), CAST(? AS INTEGER)) FROM packs WHERE name = ?",
                (offset + 1, _WHOLE if length is None else length, name),
            )
        )
        if not rows:
            raise PackNotFoundError(f"pack {name} is not in the database")
        return bytes(rows[0][0] or b"")

    async def delete(self, name: str) -> None:
        await self._database.write(lambda session: session.execute("DELETE FROM packs WHERE name = ?", (name,)))

    async def names(self) -> AsyncIterator[str]:
        for (name,) in await self._database.read(lambda session: session.execute("SELECT name FROM packs")):
            yield name

    def forget(self) -> None:
        """Nothing is cached."""

    async def aclose(self) -> None:
        """The database belongs to whoever opened it."""
