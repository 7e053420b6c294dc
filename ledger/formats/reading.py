"""Recognises the format of some records, and reads them into batches of nodes."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ledger.errors import InvalidInputError
from ledger.formats.drafts import NodeDraft, Outbox
from ledger.formats.readers.atif import AtifReader
from ledger.formats.readers.base import FormatReader, MalformedRecordError
from ledger.formats.readers.chat import ChatReader, MessageLinesReader, TauBenchReader, is_message_list
from ledger.formats.readers.claude_code import ClaudeCodeReader
from ledger.formats.readers.codex import CodexReader
from ledger.formats.readers.cursor import CursorReader
from ledger.formats.readers.gemini import GeminiReader
from ledger.formats.readers.jsonl import JsonlReader
from ledger.formats.readers.openhands import OpenHandsReader, is_event_list
from ledger.formats.readers.otlp import JaegerReader, OtlpReader
from ledger.formats.readers.swe import MiniSweAgentReader, SweAgentReader
from ledger.formats.records import NothingToImportError, SourceRecord
from ledger.values.display import counted

# The most particular first: many formats hold a plain message list.
READERS: tuple[type[FormatReader], ...] = (
    JsonlReader,
    AtifReader,
    MiniSweAgentReader,
    SweAgentReader,
    TauBenchReader,
    OtlpReader,
    JaegerReader,
    OpenHandsReader,
    CodexReader,
    GeminiReader,
    ClaudeCodeReader,
    CursorReader,
    ChatReader,
    MessageLinesReader,
)
BATCH_BYTES = 2 * 2**20
MAX_REPORTED_LINES = 100
_RECORDS_TO_RECOGNISE = 200
_BYTES_TO_RECOGNISE = 32 * 2**20


class UnknownFormatError(InvalidInputError):
    """The file is JSON, but in no format that can be imported."""


class Reading:
    """One pass over one file. Iterating gives batches of nodes, and a node comes again if a later record changed it.

    A file that is one JSON value is read in full before its only batch, so a fault in it raises before anything
    is stored. In a file of many records, each damaged one is noted in `damaged` and the rest are read.
    """

    def __init__(self, records: Iterable[SourceRecord], path: Path) -> None:
        self.damaged: list[tuple[int, str]] = []
        self.damaged_count = 0
        self.bytes_read = 0
        self._left_out: list[str] = []
        self._outbox = Outbox()
        remaining = iter(records)
        head, reader = _recognise(remaining)
        following = next(remaining, None)
        self._lone = following is None and len(head) == 1
        self._records = chain(head, [following] if following else [], remaining)
        self._reader = reader(path, self._outbox)
        self.format = reader.format

    def __iter__(self) -> Iterator[list[NodeDraft]]:
        held, empty = 0, True
        for record in self._records:
            if held >= BATCH_BYTES and (nodes := self._take()):
                yield nodes
                held, empty = 0, False
            self._add(record)
            held += record.size
            self.bytes_read += record.size
        if nodes := self._take():
            yield nodes
        elif empty and self.damaged:
            raise InvalidInputError(f"line {self.damaged[0][0]}: {self.damaged[0][1]}")
        elif empty:
            raise NothingToImportError("it holds nothing to import")

    @property
    def warnings(self) -> list[str]:
        """What was not imported as written, so far."""
        found = [f"line {line} was skipped: {cause}" for line, cause in self.damaged]
        if self.damaged_count > len(self.damaged):
            found.append(f"{self.damaged_count - len(self.damaged)} more damaged lines were skipped")
        found += self._left_out
        if stamp := self._outbox.unread_time:
            found.append(f"times such as {stamp!r:.60} are not ISO 8601, so they are kept only as `context.timestamp`")
        return found

    def _take(self) -> list[NodeDraft]:
        self._reader.release()
        return self._outbox.take()

    def _add(self, record: SourceRecord) -> None:
        if record.damage:
            self._note(record.line, record.damage)
            return
        self._read(record)
        if (causes := self._outbox.left_out) and len(self._left_out) < MAX_REPORTED_LINES:
            self._left_out.append(f"{counted(len(causes), 'part')} of line {record.line} left out: {causes[0]}")
        causes.clear()

    def _read(self, record: SourceRecord) -> None:
        values = _members(record.value) if self._lone else [record.value]
        for position, value in enumerate(values, 1):
            before = len(self._outbox.nodes)
            try:
                self._reader.add(value)
            # A field of the wrong type can be anywhere in a foreign file.
            except (MalformedRecordError, TypeError, ValueError, AttributeError, KeyError, RecursionError) as error:
                is_malformed = isinstance(error, MalformedRecordError)
                cause = str(error) if is_malformed else f"a field has the wrong type ({error})"
                if self._lone:
                    place = f"item {position}: " if len(values) > 1 else ""
                    raise InvalidInputError(f"not valid {self.format}: {place}{cause}") from error
                if self._reader.whole_runs:
                    del self._outbox.nodes[before:]
                self._note(record.line, f"not valid {self.format}: {cause}")

    def _note(self, line: int, cause: str) -> None:
        self.damaged_count += 1
        if len(self.damaged) < MAX_REPORTED_LINES:
            self.damaged.append((line, cause))


def _members(value: Any) -> list[Any]:
    """An array of records stands for its records; an array of messages or events is one run."""
    if isinstance(value, list) and not is_message_list(value) and not is_event_list(value):
        return value
    return [value]


def _recognise(records: Iterator[SourceRecord]) -> tuple[list[SourceRecord], type[FormatReader]]:
    head: list[SourceRecord] = []
    size = 0
    for record in records:
        head.append(record)
        for value in _members(record.value)[:_RECORDS_TO_RECOGNISE]:
            if reader := next((reader for reader in READERS if reader.recognises(value)), None):
                return head, reader
        size += record.size
        if len(head) >= _RECORDS_TO_RECOGNISE or size > _BYTES_TO_RECOGNISE:
            break
    if damaged := next((record for record in head if record.damage), None):
        raise InvalidInputError(f"line {damaged.line}: {damaged.damage}")
    found = head[0].value if head else None
    keys = f" Its keys are: {', '.join(map(repr, list(found)[:8]))}." if isinstance(found, dict) and found else ""
    known = ", ".join(reader.format for reader in READERS)
    raise UnknownFormatError(f"it is JSON, but holds no run in a known format ({known}).{keys}")
