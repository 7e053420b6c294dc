"""Identifiers of tasks and nodes: UUIDs, held as their 16 bytes."""

import os
import struct
import time
from typing import NewType
from uuid import UUID

from blake3 import blake3

TaskId = NewType("TaskId", bytes)
NodeId = NewType("NodeId", bytes)

_POOL = 256
_AS_VERSION_7 = bytes(0x70 | byte & 0x0F for byte in range(256))
_AS_VARIANT = bytes(0x80 | byte & 0x3F for byte in range(256))

# A system call for each event would give up the GIL each time. A forked child must not reuse its parent's bytes.
_salts: list[bytes] = []
_tails: list[bytes] = []
os.register_at_fork(after_in_child=_salts.clear)
os.register_at_fork(after_in_child=_tails.clear)


def now() -> int:
    """Return the time as it is stored: microseconds since the Unix epoch."""
    return time.time_ns() // 1000


def new_salt() -> bytes:
    while True:
        try:
            return _salts.pop()
        except IndexError:
            _salts.extend(struct.unpack("16s" * _POOL, os.urandom(16 * _POOL)))


def _as_tails(entropy: bytes) -> tuple[bytes, ...]:
    """Turn each 10 bytes into the part of a version 7 UUID that follows its time."""
    tails = bytearray(entropy)
    tails[0::10], tails[2::10] = tails[0::10].translate(_AS_VERSION_7), tails[2::10].translate(_AS_VARIANT)
    return struct.unpack("10s" * (len(tails) // 10), tails)


def _uuid_time(microseconds: int) -> bytes:
    return (microseconds // 1000 % 2**48).to_bytes(6)


def new_node_id(microseconds: int | None = None) -> NodeId:
    while True:
        try:
            return _uuid_time(microseconds or now()) + _tails.pop()  # type: ignore[return-value]
        except IndexError:
            _tails.extend(_as_tails(os.urandom(10 * _POOL)))


def new_task_id() -> TaskId:
    return TaskId(new_node_id())


def derived_node_id(task: TaskId, key: bytes, microseconds: int = 0) -> NodeId:
    """Give the same UUID to the same source record every time, so that adding it again can be a no-op."""
    return NodeId(_uuid_time(max(microseconds, 0)) + _as_tails(blake3(task + key).digest(10))[0])


def format_id(identifier: bytes) -> str:
    digits = identifier.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def parse_id(text: str | UUID) -> bytes | None:
    try:
        return (text if isinstance(text, UUID) else UUID(text)).bytes
    except (ValueError, AttributeError, TypeError):
        return None


def label_of(number: int) -> str:
    return f"node_{number:03d}" if number else "root"


def number_of(label: str) -> int | None:
    """Read `root`, `node_005`, `005` or `5`."""
    digits = label.removeprefix("node_")
    if digits.isascii() and digits.isdigit() and len(digits) < 19:
        return int(digits)
    return 0 if label == "root" else None


def _stream(number: int) -> TaskId:
    return TaskId(number.to_bytes(16))


# The ledger's own events are kept in streams: tasks with fixed ids and no name, which cannot be erased.
KEYS, ERASURES, POLICIES, ACCESS, WITNESSES, MASKING = (_stream(number) for number in range(6))


def is_stream(task: bytes) -> bool:
    return task[:15] == KEYS[:15]
