"""Identifiers of tasks and nodes: UUIDs, held as their 16 bytes."""

import os
import time
from typing import NewType
from uuid import UUID

from blake3 import blake3

TaskId = NewType("TaskId", bytes)
NodeId = NewType("NodeId", bytes)

_VERSION_MASK = ~(0xF << 76 | 0x3 << 62)
_VERSION_7 = 0x7 << 76 | 0x2 << 62


def now() -> int:
    """Return the time as it is stored: microseconds since the Unix epoch."""
    return time.time_ns() // 1000


def _uuid7(microseconds: int, entropy: bytes) -> bytes:
    milliseconds = max(microseconds, 0) // 1000 % 2**48
    return ((milliseconds << 80 | int.from_bytes(entropy)) & _VERSION_MASK | _VERSION_7).to_bytes(16)


def new_task_id() -> TaskId:
    return TaskId(_uuid7(now(), os.urandom(10)))


def new_node_id(microseconds: int | None = None) -> NodeId:
    return NodeId(_uuid7(now() if microseconds is None else microseconds, os.urandom(10)))


def derived_node_id(task: TaskId, key: bytes, microseconds: int = 0) -> NodeId:
    """Give the same UUID to the same source record every time, so that adding it again can be a no-op."""
    return NodeId(_uuid7(microseconds, blake3(task + key).digest(10)))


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
KEYS, ERASURES, POLICIES, ACCESS = (_stream(number) for number in range(4))


def is_stream(task: bytes) -> bool:
    return task[:15] == KEYS[:15]
