"""Printing. Recorded text is shown as text: no escape in it reaches the terminal."""

import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from blobstore.progress import Progress
from ledger.values.display import json_text, one_line, printable

_CELL = 60


def say(text: str = "") -> None:
    print(printable(text))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def say_json(value: object) -> None:
    print(json_text(value, indent=2))


def say_bytes(data: bytes) -> None:
    """Write exact bytes to a file or pipe. A terminal gets them as text."""
    if sys.stdout.isatty():
        sys.stdout.write(printable(data.decode("utf-8", "backslashreplace")))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)


def local_time(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else ""


def money(dollars: float | None) -> str:
    """Small sums keep more digits, so that they do not look like nothing."""
    if dollars is None:
        return ""
    digits = 2 if dollars >= 1 or not dollars else 4 if dollars >= 0.001 else 6
    return f"${dollars:,.{digits}f}"


def _width(text: str) -> int:
    # Not rich's `cell_len`: importing rich would double the time that a listing takes.
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. The first is never shortened, so that it can be copied into the next command."""
    lines = [
        ["" if cell is None else one_line(str(cell), _CELL if column else 1024) for column, cell in enumerate(row)]
        for row in (headings, *rows)
    ]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)).rstrip())


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Yield a function of (done, total) that draws a bar, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress as Bars

    with Bars(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(label, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total or None)
