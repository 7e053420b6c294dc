"""Verifying the ledger."""

from collections.abc import Callable

from ledger.api.base import BlockingLedgerBase, LedgerBase
from ledger.audit.report import VerifyReport
from ledger.bridge import blocking


class VerificationMethods(LedgerBase):
    async def verify(
        self,
        *,
        key: str | None = None,
        checkpoint: str | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> VerifyReport:
        """Check the signatures, the tree, every blob, and the projections against the log.

        `key` is a verifier key that you trust, and `checkpoint` a signed note that you kept elsewhere.
        """
        from ledger.audit.verify import verify

        return await verify(self.log, key=key, checkpoint=checkpoint, progress=progress)


class BlockingVerificationMethods(BlockingLedgerBase):
    verify = blocking(VerificationMethods.verify)
