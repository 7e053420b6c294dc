"""Reading a zstd file, as Codex leaves its older rollouts."""

import io
from collections.abc import Iterator
from typing import IO, Any

import zstandard

from ledger.errors import InvalidInputError

ZSTD_MAGIC = zstandard.FRAME_HEADER
_INPUT_BYTES = 1024  # This much expands to 32 MiB at most.


class DamagedArchiveError(InvalidInputError):
    """The compressed data cannot be read past some point."""


class Decompressed(io.RawIOBase):
    """The content of zstd frames. Unlike the library's own reader, it raises if the last frame is cut short."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._parts = _expand(stream)
        self._part = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._part.readinto(buffer)) and (part := next(self._parts, None)) is not None:
            self._part = io.BytesIO(part)
        return size


def _expand(stream: IO[bytes]) -> Iterator[bytes]:
    decompressor = zstandard.ZstdDecompressor()
    frame = decompressor.decompressobj()
    while data := frame.unused_data or stream.read(_INPUT_BYTES):
        frame = decompressor.decompressobj() if frame.eof else frame
        try:
            yield frame.decompress(data)
        except zstandard.ZstdError as error:
            raise DamagedArchiveError(f"the compressed data is damaged ({error})") from error
    if not frame.eof:
        raise DamagedArchiveError("the compressed data is cut short")
