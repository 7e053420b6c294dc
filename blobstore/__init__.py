"""A content-addressed blob store: BLAKE3 addresses, shared parts, zstd frames and packs."""

from blobstore.backends import PackBackend
from blobstore.blob import Blob, Digest, digest_of
from blobstore.errors import (
    BlobCorruptError,
    BlobError,
    BlobNotFoundError,
    CollectedError,
    FileSystemStateError,
    IntegrityError,
    PackNotFoundError,
)
from blobstore.store import BlobStore, open

__all__ = [
    "Blob",
    "BlobCorruptError",
    "BlobError",
    "BlobNotFoundError",
    "BlobStore",
    "CollectedError",
    "Digest",
    "FileSystemStateError",
    "IntegrityError",
    "PackBackend",
    "PackNotFoundError",
    "digest_of",
    "open",
]
