"""Masking credentials in files of any size, and putting them back."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from io import FileIO

from ledger.values import Masker, Originals

Reveal = Callable[[bytes], Awaitable[bytes]]
"""Turns stored bytes into what the caller may see: the original, or the same with its tokens left in."""

WINDOW = 4 << 20
_OVERLAP = 64 << 10  # The longest credential that is found across two windows.
_KEYWORD = 256  # How far before a credential the words that give it away can lie.
_LONGEST_TOKEN = 64


class FileMasker:
    """Masks names and contents, collecting the originals that must be sealed with them."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self.originals: Originals = {}

    def mask(self, data: bytes) -> bytes:
        return self._masker.data(data, self.originals, personal=False)

    def mask_path(self, path: bytes) -> bytes:
        return b"/".join(map(self.mask, path.split(b"/")))

    def windows(self, file: FileIO) -> Iterator[bytes]:
        """Mask a file in flat memory, cutting it only where no credential lies."""
        held = b""
        while more := file.read(WINDOW):
            held += more
            if len(held) < WINDOW:
                continue
            cut = _OVERLAP
            for start, stop, _ in self._masker.spans(held[-2 * _OVERLAP :], personal=False):
                if start - _KEYWORD < cut <= stop:
                    cut = stop + 1
            cut += len(held) - 2 * _OVERLAP
            yield self.mask(held[:cut])
            held = held[cut:]
        yield self.mask(held)


async def reveal_stream(parts: AsyncIterable[bytes], reveal: Reveal) -> AsyncIterator[bytes]:
    """Reveal a stored blob part by part, holding back what may be the start of a token."""
    held = b""
    async for part in parts:
        held += part
        cut = held.rfind(b"[", -_LONGEST_TOKEN)
        ready, held = (held, b"") if cut < 0 else (held[:cut], held[cut:])
        yield await reveal(ready)
    yield await reveal(held)
