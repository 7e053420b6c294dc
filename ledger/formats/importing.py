"""Importing files, folders and streams."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import IO, Any

import anyio.to_thread

from blobstore.progress import Progress
from ledger.errors import InvalidInputError
from ledger.formats.reading import Reading, UnknownFormatError
from ledger.formats.sources import Source, find_sources
from ledger.formats.storing import DraftStore, Stored
from ledger.formats.worker import WorkerReading, is_worthwhile
from ledger.store.storage import Storage

Importable = str | os.PathLike[str] | IO[bytes]


@dataclass
class FileReport(Stored):
    """What came of one file, or one folder that holds one run."""

    source: str = ""
    format: str | None = None
    warnings: list[str] = field(default_factory=list)
    """Damaged lines, by number, and whatever else was not imported as written."""
    error: str | None = None
    skipped: bool = False
    """The file is JSON in no known format. That is no error, because the user named only its folder."""


class ImportFailedError(InvalidInputError):
    """Some files could not be imported. The others were, and `reports` covers them all."""

    def __init__(self, reports: list[FileReport]) -> None:
        super().__init__("\n".join(f"{report.source}: {report.error}" for report in reports if report.error))
        self.reports = reports


async def import_all(storage: Storage, given: Iterable[Importable], progress: Progress | None) -> list[FileReport]:
    """Import each source. One that fails does not stop the others."""
    sources = await anyio.to_thread.run_sync(lambda: [source for each in given for source in find_sources(each)])
    total = 0 if any(source.stream for source in sources) else sum(source.size for source in sources)
    shared: dict[Any, Any] = {}
    reports, done = [], 0

    def advance(within: int) -> None:
        if progress:
            progress(done + within, total)

    for source in sources:
        reports.append(report := FileReport(source=source.name))
        try:
            await _import_one(storage, source, report, shared, advance)
        except UnknownFormatError as error:
            report.skipped, report.error = not source.named, str(error) if source.named else None
        except InvalidInputError as error:
            report.error = str(error)
        except OSError as error:
            report.error = error.strerror or str(error)
        done += source.size
        advance(0)
    if reports and all(report.skipped for report in reports):
        raise UnknownFormatError(f"found no run in a known format among {len(reports)} JSON file(s)")
    if any(report.error for report in reports):
        raise ImportFailedError(reports)
    return reports


async def _import_one(
    storage: Storage, source: Source, report: FileReport, shared: dict[Any, Any], advance: Callable[[int], None]
) -> None:
    if source.akg_folder:
        from ledger.formats.akg.importing import import_folder

        report.format = "akg"
        report.warnings = await import_folder(storage, source.akg_folder, report)
        return
    with ExitStack() as stack:
        reading: Reading | WorkerReading
        if is_worthwhile(source, storage.masker.rules):
            reading = WorkerReading(source, shared, storage.require_keys().masking, storage.masker.rules)
            stack.callback(reading.close)
        else:
            records = stack.enter_context(closing(source.records()))
            reading = await anyio.to_thread.run_sync(Reading, records, source.stem, shared)
        batches, store = iter(reading), None
        while (nodes := await anyio.to_thread.run_sync(next, batches, None)) is not None:
            report.format, report.warnings = reading.format, reading.warnings
            store = store or DraftStore(storage, {"format": reading.format, "source": source.name}, report)
            await store.store(nodes)
            advance(reading.bytes_read)
        report.warnings = reading.warnings
