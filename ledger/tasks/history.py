"""A history that fits a model's window."""

from typing import TYPE_CHECKING, Any

from ledger.tasks.base import BlockingTraceBase, TraceBase
from ledger.tasks.models import ActionRecord
from ledger.tasks.tree import NodeRef

if TYPE_CHECKING:
    from ledger.tasks.compression import ModelClient


class HistoryMethods(TraceBase):
    async def get_compressed_history_for_llm(
        self, llm_client: "ModelClient", id: NodeRef | None = None, max_tokens: int = 2000, **options: Any
    ) -> list[ActionRecord]:
        """Return the node's history in at most `max_tokens`: a summary of older actions, then recent ones whole.

        A history that fits makes no model call. The summary is recorded, for descendants to reuse and extend; if the
        model fails, its error is raised and nothing is recorded. `options` are those of `ActionCompressor`.
        """
        from ledger.tasks.compression import ActionCompressor
        from ledger.tasks.summaries import compressed_history

        compressor = ActionCompressor(llm_client, **options)
        return await compressed_history(self.task, await self.task.node(id), compressor, max_tokens)


class BlockingHistoryMethods(BlockingTraceBase):
    async def get_compressed_history_for_llm(
        self, llm_client: "ModelClient", id: NodeRef | None = None, max_tokens: int = 2000, **options: Any
    ) -> list[ActionRecord]:
        """See `Trace.get_compressed_history_for_llm`. It is async here too: a client belongs to its caller's loop."""
        trace: HistoryMethods = self.asynchronous
        return await trace.get_compressed_history_for_llm(llm_client, id, max_tokens, **options)
