"""Moving a ledger between backends."""

from typing import TYPE_CHECKING

from blobstore.progress import Progress
from ledger.api.base import BlockingLedgerBase, LedgerBase
from ledger.bridge import blocking
from ledger.log.locations import Url

if TYPE_CHECKING:
    from ledger.maintenance.copying import CopyReport


class TransferMethods(LedgerBase):
    async def copy_to(
        self,
        destination: Url,
        *,
        blobs: Url | None = None,
        hand_over: bool = False,
        progress: Progress | None = None,
    ) -> "CopyReport":
        """Copy the ledger, while it is in use, to a directory or a postgresql:// URL. The root hash is the same.

        The copy's packs go to `blobs`, or to its own storage. Calling this again resumes or updates the copy.
        A copy can be read and verified, but not written. With `hand_over`, it becomes the ledger that is
        written, and this one refuses writes from then on.
        """
        from ledger.maintenance.copying import copy_ledger

        return await copy_ledger(self._log, destination, blobs=blobs, hand_over=hand_over, progress=progress)


class BlockingTransferMethods(BlockingLedgerBase):
    copy_to = blocking(TransferMethods.copy_to)
