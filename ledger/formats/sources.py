"""Finds what to import: files, standard input, and the runs inside folders."""

import os
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ledger.errors import InvalidInputError
from ledger.formats.akg import TRACE_FILE
from ledger.formats.fields import run_name
from ledger.formats.records import SourceRecord, read_records

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
_NOT_SEARCHED = (".git", "node_modules")
_EVENT_FILE = re.compile(r"event-(\d+)-.*\.json")
_NUMBERED_FILE = re.compile(r"(\d+)\.json")


class Source(NamedTuple):
    """One run or file of runs."""

    name: str
    path: Path
    """Where the run is, without any suffix. Its last part names runs that have no name."""
    size: int
    files: tuple[Path, ...] = ()
    """One file, or the files of one folder of events."""
    stream: IO[bytes] | None = None
    akg_folder: Path | None = None
    named: bool = True
    """The user named it. A file that was only found in a folder may be in no known format."""
    skipped: str | None = None
    """Why something that was found in a folder is not to be read."""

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
        return [Source("<stream>", Path("stream"), 0, stream=given)]
    if given == "-":
        return [Source("<stdin>", Path("stdin"), 0, stream=sys.stdin.buffer)]
    path = Path(given)
    if not path.exists():
        raise InvalidInputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [_akg(path.parent) if path.name == TRACE_FILE and _is_akg(path.parent) else _file(path, named=True)]
    found = list(_walk(path))
    if all(source.skipped for source in found):
        raise InvalidInputError(f"{path}: the folder has no {', '.join(_SUFFIXES)} files")
    return found


def _walk(top: Path) -> Iterator[Source]:
    for name, folders, names in os.walk(top, onerror=_unreadable):
        folder = Path(name)
        if _is_akg(folder):
            folders.clear()
            yield _akg(folder)
            continue
        folders.sort()
        for each in [each for each in folders if each in _NOT_SEARCHED or (folder / each).is_symlink()]:
            folders.remove(each)
            yield _skipped(folder / each, "a folder that is not searched")
        numbered = (_EVENT_FILE, _NUMBERED_FILE) if folder.resolve().name == "events" else (_EVENT_FILE,)
        events = {each: int(match[1]) for each in names for form in numbered if (match := form.fullmatch(each))}
        if events:
            files = tuple(folder / each for each in sorted(events, key=events.__getitem__))
            yield Source(str(folder), _run_folder(folder), sum(file.stat().st_size for file in files), files)
        # A session comes before its sub-agents, which would otherwise be put off and read again.
        for each in sorted(set(names).difference(events), key=lambda each: (each.startswith("agent-"), each)):
            if not each.lower().removesuffix(".zst").endswith(_SUFFIXES):
                yield _skipped(folder / each, "not named as a JSON file")
            elif (folder / each).is_file():
                yield _file(folder / each, named=False)
            else:
                yield _skipped(folder / each, "not a regular file")


def _skipped(path: Path, reason: str) -> Source:
    return Source(str(path), path, 0, named=False, skipped=reason)


def _unreadable(error: OSError) -> None:
    raise InvalidInputError(f"{error.filename}: {error.strerror}") from error


def _is_akg(folder: Path) -> bool:
    return (folder / TRACE_FILE).is_file() and (folder / "nodes").is_dir()


def _akg(folder: Path) -> Source:
    return Source(str(folder), _run_folder(folder), (folder / TRACE_FILE).stat().st_size, akg_folder=folder)


def _run_folder(folder: Path) -> Path:
    folder = folder.resolve()
    return folder.parent if folder.name == "events" else folder


def _file(path: Path, *, named: bool) -> Source:
    return Source(str(path), path.parent.resolve() / run_name(path), path.stat().st_size, (path,), named=named)


def _event(position: int, path: Path) -> SourceRecord:
    try:
        with path.open("rb") as file:
            record = next(read_records(file))
    except InvalidInputError as error:
        record = SourceRecord(position, 0, damage=str(error))
    return record._replace(line=position, damage=record.damage and f"{path.name}: {record.damage}")
