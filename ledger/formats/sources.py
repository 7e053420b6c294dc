"""Finds what to import: files, standard input, and the runs inside folders."""

import os
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ledger.errors import InvalidInputError
from ledger.formats.akg import TRACE_FILE
from ledger.formats.records import SourceRecord, read_records

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
_EVENT_FILE = re.compile(r"event-(\d+)-.*\.json")
_NUMBERED_FILE = re.compile(r"(\d+)\.json")


class Source(NamedTuple):
    """One run or file of runs."""

    name: str
    stem: str
    size: int
    files: tuple[Path, ...] = ()
    """One file, or the files of one folder of events."""
    stream: IO[bytes] | None = None
    akg_folder: Path | None = None
    named: bool = True
    """The user named it. A file that was only found in a folder may be in no known format."""

    def records(self) -> Generator[SourceRecord, None, None]:
        if self.stream:
            yield from read_records(self.stream)
        elif len(self.files) == 1:
            with self.files[0].open("rb") as file:
                yield from read_records(file)
        else:
            yield from map(_event, range(1, len(self.files) + 1), self.files)


def find_sources(given: str | os.PathLike[str] | IO[bytes]) -> list[Source]:
    """What a path, `-` or a binary stream stands for. Raises if it does not exist."""
    if not isinstance(given, str | os.PathLike):
        return [Source("<stream>", "stream", 0, stream=given)]
    if given == "-":
        return [Source("<stdin>", "stdin", 0, stream=sys.stdin.buffer)]
    path = Path(given)
    if not path.exists():
        raise InvalidInputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [_akg(path.parent) if path.name == TRACE_FILE and _is_akg(path.parent) else _file(path, named=True)]
    found = list(_walk(path))
    if not found:
        raise InvalidInputError(f"{path}: the folder has no {', '.join(_SUFFIXES)} files")
    return found


def _walk(top: Path) -> Iterator[Source]:
    for name, folders, names in os.walk(top, onerror=_unreadable):
        folder = Path(name)
        folders[:] = sorted(each for each in folders if each not in (".git", "node_modules"))
        if _is_akg(folder):
            folders.clear()
            yield _akg(folder)
            continue
        numbered = (_EVENT_FILE, _NUMBERED_FILE) if folder.resolve().name == "events" else (_EVENT_FILE,)
        events = {each: int(match[1]) for each in names for form in numbered if (match := form.fullmatch(each))}
        if events:
            files = tuple(folder / each for each in sorted(events, key=events.__getitem__))
            yield Source(str(folder), _folder_stem(folder), sum(file.stat().st_size for file in files), files)
        # A session comes before its sub-agents, so that they find the calls that started them.
        for each in sorted(names, key=lambda each: (each.startswith("agent-"), each)):
            if each.lower().endswith(_SUFFIXES) and each not in events and (folder / each).is_file():
                yield _file(folder / each, named=False)


def _unreadable(error: OSError) -> None:
    raise InvalidInputError(f"{error.filename}: {error.strerror}") from error


def _is_akg(folder: Path) -> bool:
    return (folder / TRACE_FILE).is_file() and (folder / "nodes").is_dir()


def _akg(folder: Path) -> Source:
    return Source(str(folder), _folder_stem(folder), (folder / TRACE_FILE).stat().st_size, akg_folder=folder)


def _folder_stem(folder: Path) -> str:
    folder = folder.resolve()
    return folder.parent.name if folder.name == "events" else folder.name


def _file(path: Path, *, named: bool) -> Source:
    stem = path.stem.removesuffix(".traj").removesuffix(".atif")
    return Source(str(path), stem, path.stat().st_size, (path,), named=named)


def _event(position: int, path: Path) -> SourceRecord:
    try:
        with path.open("rb") as file:
            record = next(read_records(file))
    except InvalidInputError as error:
        record = SourceRecord(position, 0, damage=str(error))
    return record._replace(line=position, damage=record.damage and f"{path.name}: {record.damage}")
