"""Secrets in text of several lines: private keys, and the cells of a table's secret columns.

Each reader starts where a detector has matched. It returns the spans to mask and where it stopped, and the search goes
on from there, so that no line is read twice.
"""

import re
from collections.abc import Iterator

from ledger.values.names import field_kind, is_secret

Span = tuple[int, int]
Block = tuple[list[Span], int]

# Few processes need these, so they are compiled on first use.
_LINE_END = rb"\r\n?|\n|(?<!\\)(?:\\++r)?\\++n|\Z"
_LINE_NUMBER = rb" *[0-9]+(?:\xe2\x86\x92|\t|: ?)"
_KEY_LINE = rb"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{16,}+=*+(?=\W*+$)"
_KEY_END = rb"-----END [A-Z ]*-----"
_OTHER_KEY_LINES = 4  # Headers such as `Proc-Type`, a blank line, a short last line, a checksum.
_QUOTED = rb"""(?:\\*+"(?:[^"\\]|""|\\++[^"\\])*+\\*+"|'(?:[^']|'')*+')"""
_BOX = b"\xe2\x94"  # How the characters that draw boxes begin.
_CELLS = {
    _BOX: rb"((?:(?!\xe2\x94[\x82\x83]).)*+)(?:\xe2\x94.|$)",
    b"|": (rb"([^|]*)(?:\||$)"),
    b"\t": (rb"([^\t]*)(?:\t|$)"),
    **{mark: (rb"( *+%s|[^%s]*)(?:%s|$)" % (_QUOTED, mark, mark)) for mark in (b",", b";")},
    b"  ": (rb"(\S++(?: \S++)*+)"),
}
_ROW_OF_VALUES = rb"(?:\s|\\n|,)*+\(((?:%s|[^()'\"]|\([^()]*\))*+)\)" % _QUOTED
_PADDING = b" \t\r\n\"'`\\"


def _lines(data: bytes, start: int) -> Iterator[Span]:
    """Lines also end at an escaped newline, since text is often itself JSON."""
    for end in re.compile(_LINE_END).finditer(data, start):
        yield start, end.start()
        start = end.end()


def private_key(data: bytes, start: int, stop: int) -> Block:
    """Read a key whose lines may carry a prefix: a line number, a file's name, a log's time or a quote."""
    end, others = None, 0
    for first, last in _lines(data, stop):
        if closing := re.compile(_KEY_END).search(data, first, last):
            end = end and closing.end()
            break
        if body := re.compile(_KEY_LINE).search(data, first, last):
            end, others = body.end(), 0
        elif (others := others + 1) > _OTHER_KEY_LINES:
            break
    return ([(start, end)], end) if end else ([], last)


def _cells(data: bytes, start: int, stop: int, separator: bytes) -> list[Span]:
    cells = []
    for cell in re.compile(_CELLS[separator]).finditer(data, start, stop):
        first = cell.end(1) - len(cell[1].lstrip(_PADDING))
        cells.append((first, first + len(cell[1].strip(_PADDING))))
        if cell.end(1) == stop:
            break
    return cells


def _secret_columns(data: bytes, header: list[Span]) -> dict[int, str]:
    kinds = (field_kind(data[start:stop].decode("latin-1")) for start, stop in header)
    return {column: kind for column, kind in enumerate(kinds) if kind and kind != "phone"}


def _secret_cells(data: bytes, row: list[Span], columns: dict[int, str]) -> Iterator[Span]:
    for column, kind in columns.items():
        text = data[slice(*row[column])].decode("latin-1")
        is_blank = re.fullmatch(
            r"[-:=*+ ]*|(?i:null|none|nan|default|varchar|yes|no|true|false)|\?|%s|[$:]\w{1,12}|\{\w*\}", text
        )
        if not is_blank and is_secret(kind, text):
            yield row[column]


def _is_within_table(line: bytes, *, is_csv: bool) -> bool:
    """Recognise a line that is no row: a rule under the header or, in CSV, a blank line or part of a quoted cell."""
    if is_csv:
        return not line or line.count(b'"') % 2 == 1
    return bool(line) and not re.sub(rb"\xe2[\x94\x95].", b"", line).strip(b"-+=|: 0123456789\t\xe2\x86\x92")


def table(data: bytes, start: int, stop: int) -> Block:
    """Read CSV, TSV, or a table drawn with bars or spaces. The match is its header."""
    is_numbered = re.compile(_LINE_NUMBER).match(data, start, stop)

    def cells(first: int, last: int) -> list[Span]:
        number = is_numbered and re.compile(_LINE_NUMBER).match(data, first, last)
        return _cells(data, number.end() if number else first, last, separator)

    heading = data[is_numbered.end() if is_numbered else start : stop]
    separator = next((mark for mark in _CELLS if mark in heading.strip()), None) or b""
    is_csv = separator in (b",", b";")
    is_code = is_csv and heading.startswith((b"  ", b"\t"))  # A call's arguments, say.
    header = cells(start, stop) if separator and not is_code else []
    spans: list[Span] = []
    if columns := _secret_columns(data, header):
        lines = _lines(data, stop)
        next(lines)
        for first, last in lines:
            row = cells(first, last)
            if separator == b"  " and len(row) == len(header) + 1:
                del row[0]  # A data frame's index has no heading.
            if len(row) == len(header):
                spans += _secret_cells(data, row, columns)
            elif not _is_within_table(data[first:last], is_csv=is_csv):
                break
            stop = last
    return spans, stop


def inserted_rows(data: bytes, start: int, stop: int) -> Block:
    """Read the rows of an SQL `INSERT`. The match runs from its list of columns to `VALUES`."""
    header = _cells(data, start + 1, data.index(b")", start), b",")
    columns = _secret_columns(data, header)
    spans: list[Span] = []
    while values := re.compile(_ROW_OF_VALUES).match(data, stop):
        if len(row := _cells(data, *values.span(1), b",")) == len(header):
            spans += [span for span in _secret_cells(data, row, columns) if data[span[0] - 1] in b"'\""]
        stop = values.end()
    return spans, stop
