"""How a stream's events lie in an HTTP body: as server-sent events, or in the binary frames of Amazon Bedrock."""

import base64
import json
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

AWS_FRAMES = "application/vnd.amazon.eventstream"
Event = tuple[str | None, bytes]
"""The name, if it has one, and the data."""


class EventReader:
    def __init__(self) -> None:
        self._unparsed = bytearray()
        self._name: str | None = None
        self._data: list[bytes] = []

    def feed(self, data: bytes) -> Iterator[Event]:
        self._unparsed += data
        if b"\n" not in data:
            return
        *lines, rest = bytes(self._unparsed).split(b"\n")
        self._unparsed = bytearray(rest)
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif line.startswith(b"event:"):
                self._name = line[6:].strip().decode(errors="replace")
            elif not line.strip():
                if self._data:
                    yield self._name, b"\n".join(self._data)
                self._name, self._data = None, []


class FrameReader:
    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer  # The SDK needs it to read these frames, too.

        self._frames = EventStreamBuffer()

    def feed(self, data: bytes) -> Iterator[Event]:
        self._frames.add_data(data)
        for frame in self._frames:
            headers, payload = frame.headers, json.loads(frame.payload or b"{}")
            if kind := headers.get(":exception-type") or headers.get(":error-code"):
                error = {"type": kind, "message": payload.get("message") or headers.get(":error-message", "")}
                yield None, json.dumps({"type": "error", "error": error}).encode()
            elif "bytes" in payload:
                yield None, base64.b64decode(payload["bytes"])


def type_of(event: Any) -> str | None:
    return event.get("type") if isinstance(event, Mapping) else None


def write_events(events: list[Any], other_names: Mapping[int, str], *, ended: bool) -> bytes:
    """An event is named for its type, unless `other_names` has its position. Unnamed events end with a marker."""
    names = [other_names.get(position) or type_of(event) for position, event in enumerate(events)]
    parts = [
        (f"event: {name}\n" if name else "") + f"data: {json.dumps(event)}\n\n"
        for name, event in zip(names, events, strict=True)
    ]
    return "".join([*parts, "data: [DONE]\n\n" if ended and not any(names) else ""]).encode()


def write_frames(events: list[Any]) -> bytes:
    """A frame is its two lengths and their CRC, headers (type 7 is text), the payload, and a CRC of all that."""
    fields = ((b":message-type", b"event"), (b":event-type", b"chunk"), (b":content-type", b"application/json"))
    headers = b"".join(bytes([len(name)]) + name + struct.pack(">BH", 7, len(text)) + text for name, text in fields)

    def checked(data: bytes) -> bytes:
        return data + struct.pack(">I", zlib.crc32(data))

    def frame(event: Any) -> bytes:
        payload = b'{"bytes":"%b"}' % base64.b64encode(json.dumps(event).encode())
        return checked(checked(struct.pack(">II", 16 + len(headers) + len(payload), len(headers))) + headers + payload)

    return b"".join(map(frame, events))
