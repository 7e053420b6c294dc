"""Places to keep packs. A backend only moves bytes: checks are written once, above it."""

from collections.abc import AsyncIterator
from typing import Protocol, runtime_checkable


class PackBackend(Protocol):
    """Storage for packs: named byte strings that never change once written."""

    async def write(self, name: str, data: bytes) -> None:
        """Store a new pack. It is durable on return, and never visible in part. A name is used once."""

    async def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes:
        """Read a range, cut short at the end of the pack. Raises `PackNotFoundError`."""

    async def delete(self, name: str) -> None:
        """Remove a pack, if it is there."""

    def names(self) -> AsyncIterator[str]:
        """List every pack, in any order."""

    def forget(self) -> None:
        """Drop any cached bytes: packs may have been deleted or damaged."""

    async def aclose(self) -> None: ...


@runtime_checkable
class VersionedPackBackend(Protocol):
    """A backend that can keep the bytes of a pack that looks deleted. Its `delete` removes those too."""

    async def hidden_names(self) -> set[str]: ...


async def hidden_packs(packs: PackBackend) -> set[str]:
    return await packs.hidden_names() if isinstance(packs, VersionedPackBackend) else set()
