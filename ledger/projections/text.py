"""The tables of the text index: for each term and each block of the log, the events that may hold it.

Each block has a watermark of its own. So an erasure discards only the blocks that it touched, and a search
indexes only those that it reaches. A row is a hint, and never evidence: every hit is confirmed from the log.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from blobstore.compression import FAST, compress, decompress
from blobstore.sql import Session, Table
from ledger.errors import IntegrityError

TEXT_TERMS = Table("text_terms", {"term": "bytes", "block": "integer", "events": "bytes"}, key_length=2)
TEXT_BLOCKS = Table("text_blocks", {"block": "integer", "stop": "integer"})
BLOCK = 4096
EVERY_EVENT = (1 << BLOCK) - 1
_FEW = 8

Events = int
"""A set of the events of one block, as bits."""


class Term(NamedTuple):
    text: bytes
    is_prefix: bool = False


def offsets(events: Events) -> Iterator[int]:
    """Yield the events' places in their block, last first."""
    while events:
        yield (offset := events.bit_length() - 1)
        events ^= 1 << offset


def _pack(events: Events) -> bytes:
    if events.bit_count() <= _FEW:
        return b"".join([offset.to_bytes(2) for offset in offsets(events)])
    return b"\xff" + compress(events.to_bytes(BLOCK // 8), FAST, checksum=False)


def unpack(rows: Iterable[bytes]) -> Events:
    """Join stored sets. One that is damaged rules nothing out."""
    events = 0
    with suppress(IntegrityError, TypeError):
        for row in rows:
            if row[:1] == b"\xff":
                events |= int.from_bytes(decompress(row[1:])[: BLOCK // 8])
            else:
                for at in range(0, len(row), 2):
                    events |= 1 << int.from_bytes(row[at : at + 2]) % BLOCK
        return events
    return EVERY_EVENT


def watermarks(session: Session) -> dict[int, int]:
    """Return, for each block that has one, the log index up to which it is indexed."""
    return dict(session.execute("SELECT block, stop FROM text_blocks")) if session.has_table(TEXT_BLOCKS.name) else {}


def look_up(session: Session, term: Term, block: int | None = None) -> dict[int, list[bytes]]:
    """Return the term's stored sets, by block."""
    sql, parameters = "SELECT block, events FROM text_terms WHERE term = ?", list[object]([term.text])
    if term.is_prefix:
        sql, parameters = sql.replace("term = ?", "term >= ? AND term < ?"), [term.text, term.text + b"\xff"]
    if block is not None:
        sql, parameters = f"{sql} AND block = ?", [*parameters, block]
    found: dict[int, list[bytes]] = {}
    for number, events in session.execute(sql, parameters):
        found.setdefault(number, []).append(events)
    return found


def extend(session: Session, block: int, terms: Mapping[bytes, Events], start: int, stop: int) -> None:
    """Add the terms of the events from `start`, and move the block's watermark to `stop`."""
    if not session.has_table(TEXT_BLOCKS.name):
        session.create(TEXT_TERMS)
        session.create(TEXT_BLOCKS)
    reached = watermarks(session).get(block)
    if (reached or block * BLOCK) < start:
        return  # The block was discarded meanwhile.
    merged = dict(terms)
    if reached is not None:
        sql = "SELECT term, events FROM text_terms WHERE block = ? AND term IN (?)"
        for term, events in session.execute_in(sql, terms, [block]):
            merged[term] |= unpack([events])
    packed = {events: _pack(events) for events in set(merged.values())}
    session.put(TEXT_TERMS, [(term, block, packed[merged[term]]) for term in sorted(merged)])
    session.put(TEXT_BLOCKS, [(block, max(stop, reached or 0))])


def forget_text(session: Session, leaves: Iterable[int] | None = None) -> None:
    """Discard every term of the events at these log indexes or, by default, the whole index."""
    blocks = None if leaves is None else {seq // BLOCK for seq in leaves}
    for table in (TEXT_TERMS, TEXT_BLOCKS):
        if blocks is None:
            session.execute(f"DROP TABLE IF EXISTS {table.name}")
        elif session.has_table(table.name):
            session.execute_in(f"DELETE FROM {table.name} WHERE block IN (?)", blocks)
