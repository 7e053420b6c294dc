"""Importing and exporting other tools' formats."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from blobstore.progress import Progress
from ledger.api.base import BlockingLedgerBase, LedgerBase
from ledger.bridge import blocking
from ledger.tasks.tree import NodeRef

if TYPE_CHECKING:
    from ledger.formats.importing import FileReport, Importable
    from ledger.formats.spans import Span
    from ledger.formats.storing import Stored


class FormatMethods(LedgerBase):
    async def import_files(self, *sources: "Importable", progress: Progress | None = None) -> "list[FileReport]":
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

    async def export(self, task: str, format: str, *, at: NodeRef | None = None) -> str:
        """Return a task as atif, otlp, jsonl, mermaid, graphviz or agent-trace, with mask tokens for originals.

        `at` is the node that ATIF's path and Agent Trace's blame end at; by default, the current one.
        """
        from ledger.formats.exporting import export_text

        return "".join([part async for part in export_text(self.storage, task, format, at)])

    async def export_to(
        self, task: str, format: str, path: str | os.PathLike[str], *, at: NodeRef | None = None
    ) -> None:
        """Write `export` to a file, or the format `akg` to a new folder. A failure leaves `path` as it was."""
        from ledger.formats.exporting import export_to

        await export_to(self.storage, task, format, at, Path(path))


class BlockingFormatMethods(BlockingLedgerBase):
    import_files = blocking(FormatMethods.import_files)
    store_spans = blocking(FormatMethods.store_spans)
    export = blocking(FormatMethods.export)
    export_to = blocking(FormatMethods.export_to)
