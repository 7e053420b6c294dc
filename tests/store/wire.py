"""A `Store` whose every request and answer is turned into bytes and back, as it would be on its way to a server."""

from typing import get_args

from msgspec import msgpack

from blobstore import errors as blob_errors
from ledger import errors
from ledger.log.commits import Commit, Committed, Precondition, PreconditionError
from ledger.store.interface import Blobs, Store
from ledger.store.queries import AnyQuery


def across(value, shape):
    return msgpack.decode(msgpack.encode(value), type=shape)


def _outcome_across(outcome):
    if isinstance(outcome, PreconditionError):
        return PreconditionError(across(outcome.failed, Precondition))
    if isinstance(outcome, Exception):
        return (vars(blob_errors) | vars(errors))[type(outcome).__name__](str(outcome))
    return across(outcome, Committed)


class Only:
    """Shows just the members that a protocol declares."""

    def __init__(self, inner, protocol):
        self._inner, self._members = inner, {*vars(protocol), *protocol.__annotations__}

    def __getattr__(self, name):
        if name not in self._members:
            raise AttributeError(f"{name} is not part of the seam")
        return getattr(self._inner, name)


class WireStore(Only):
    def __init__(self, inner):
        super().__init__(inner, Store)
        self.blobs = Only(inner.blobs, Blobs)

    def commit(self, commits):
        return list(map(_outcome_across, self._inner.commit(across(commits, list[Commit]))))

    async def query(self, query):
        return across(await self._inner.query(across(query, AnyQuery)), _answer_type(query))

    def query_blocking(self, query):
        return across(self._inner.query_blocking(across(query, AnyQuery)), _answer_type(query))


def _answer_type(query):
    return get_args(type(query).__orig_bases__[0])[0]
