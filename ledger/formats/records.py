"""Splits a file into JSON records: one a line, or one or more indented documents."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from ledger.errors import InvalidInputError, LimitError
from ledger.formats.compressed import ZSTD_MAGIC, DamagedArchiveError, Decompressed
from ledger.formats.fields import parse

MAX_RECORD_BYTES = 512 * 2**20
_LINES_THAT_SHOW_JSON_LINES = 3
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


class NothingToImportError(InvalidInputError):
    """The file is sound and holds no run. Programs leave such files when a session ends before its first message."""


class SourceRecord(NamedTuple):
    line: int
    size: int
    value: Any = None
    damage: str | None = None
    """Why the line could not be read."""


def read_records(stream: IO[bytes]) -> Iterator[SourceRecord]:
    """Yield each record. A damaged line is yielded as such; a damaged lone document raises."""
    buffered = io.BufferedReader(stream, 2**18)  # type: ignore[type-var]
    try:
        compressed = buffered.peek(4).startswith(ZSTD_MAGIC)
        yield from _decoded(io.BufferedReader(Decompressed(buffered), 2**18) if compressed else buffered)
    finally:
        # Or the wrapper would close the caller's stream when it is collected.
        with suppress(ValueError):  # It is closed already.
            buffered.detach()


def _decoded(buffered: "io.BufferedReader[Any]") -> Iterator[SourceRecord]:
    encoding = json.detect_encoding(buffered.peek(4)[:4])
    # Bytes that are not text stay visible as damage to their own line only.
    reader, line = io.TextIOWrapper(buffered, encoding, errors="surrogateescape", newline="\n"), 0
    try:
        for record in _records(reader):
            line = record.line
            yield record
    except DamagedArchiveError as error:
        yield SourceRecord(line + 1, 0, damage=f"{error}, so nothing from here on can be read")
    finally:
        with suppress(ValueError):
            reader.detach()


def _records(reader: IO[str]) -> Iterator[SourceRecord]:
    lines = _lines(reader)
    head = list(islice(lines, 1))
    if not head:
        raise NothingToImportError("the file is empty")
    first = _record(*head[0])
    if first.damage and not _json_lines_follow(head, lines):
        yield from _documents(head, reader)
        return
    del head[0]
    yield first
    del first
    for number, line in chain(head, lines):
        yield _record(number, line)


def _lines(reader: IO[str]) -> Iterator[tuple[int, str]]:
    number = 0
    while line := reader.readline(MAX_RECORD_BYTES + 1):
        number += 1
        _check_size(len(line))
        if not line.isspace():
            yield number, line


def _check_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise LimitError(
            f"one JSON value is over {MAX_RECORD_BYTES >> 20} MiB; write it as JSON Lines, a record a line"
        )


def _record(number: int, line: str) -> SourceRecord:
    try:
        # Files joined with `cat` have a byte order mark at each joint.
        return SourceRecord(number, len(line), parse(line if line.isascii() else line.removeprefix("\ufeff").encode()))
    except json.JSONDecodeError as error:
        cause = _describe(error) if line.endswith("\n") else f"the last line is cut short ({_describe(error)})"
    except UnicodeError:
        cause = "it is not UTF-8 text" if line.endswith("\n") else "the last line is cut short or is not UTF-8 text"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    return SourceRecord(number, len(line), damage=cause)


def _describe(error: json.JSONDecodeError) -> str:
    return f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"


def _json_lines_follow(head: list[tuple[int, str]], lines: Iterator[tuple[int, str]]) -> bool:
    """Whether only the first line is damaged. In a document, whole objects never follow each other."""
    if head[0][1].strip() in ("{", "["):
        return False
    head += islice(lines, _LINES_THAT_SHOW_JSON_LINES)
    return len(head) > 1 and all(isinstance(_record(*line).value, dict) for line in head[1:])


def _documents(head: list[tuple[int, str]], reader: IO[str]) -> Iterator[SourceRecord]:
    opening, expected = [], 1
    for number, line in head:
        opening.append("\n" * (number - expected) + line)
        expected = number + 1
    content = "".join(opening) + reader.read(MAX_RECORD_BYTES + 1)
    _check_size(len(content))
    try:
        content.encode()
    except UnicodeError as error:
        raise InvalidInputError("the file is not UTF-8 text") from error
    decoder, line_number, counted, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(content, end):
        start, is_first = found.start(), end == 0
        line_number += content.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            cut = error.pos >= len(content.rstrip()) or error.msg.startswith("Unterminated string")
            cause = f"the file is cut short ({_describe(error)})" if cut else _describe(error)
            if is_first or not cut:
                raise InvalidInputError(f"line {error.lineno}: {cause}") from error
            yield SourceRecord(line_number, len(content) - start, damage=cause)
            return
        except RecursionError as error:
            raise LimitError(f"line {line_number}: the JSON is nested too deeply") from error
        except ValueError as error:
            raise InvalidInputError(f"line {line_number}: {error}") from error
        yield SourceRecord(line_number, end - start, value)
