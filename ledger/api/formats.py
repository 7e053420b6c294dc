"""Importing and exporting other tools' formats."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ledger.api.base import BlockingLedgerBase, LedgerBase
from ledger.bridge import blocking

if TYPE_CHECKING:
    from ledger.formats.importing import FileReport, Importable, Progress
    from ledger.formats.spans import Span
    from ledger.formats.storing import Stored


class FormatMethods(LedgerBase):
    async def import_files(self, *sources: "Importable", progress: "Progress | None" = None) -> "list[FileReport]":
        """Import files, folders, binary streams or `-`, recognising each one's format. Only what is new is added.

        A file that cannot be imported does not stop the others; `ImportFailedError` is raised after them.
        If the call is cancelled, calling it again carries on.
        """
        from ledger.formats.importing import import_all

        return await import_all(self.storage, sources, progress)

    async def store_spans(self, spans: "Iterable[Span]", *, task: str | None = None) -> "Stored":
        """Record finished OpenTelemetry spans, in any order. Each trace is a task, unless `task` names one."""
        from ledger.formats.spans import store_spans

        return await store_spans(self.storage, spans, task=task)


class BlockingFormatMethods(BlockingLedgerBase):
    import_files = blocking(FormatMethods.import_files)
    store_spans = blocking(FormatMethods.store_spans)
