"""Looking for signs that the bytes of erased tasks are still stored."""

from collections.abc import Sequence

from blobstore.backends import hidden_packs
from blobstore.compaction import unlisted
from blobstore.sql import Session
from blobstore.sql.cells import Count
from blobstore.sql.settings import read_setting
from blobstore.store import pack_owner
from ledger.log.copy_status import read_copy_status
from ledger.log.keys import DeclaredKey, file_name
from ledger.log.log import Log
from ledger.values.display import counted
from ledger.verify.report import VerifyReport


def erasures_finished(session: Session) -> int:
    """Return the log index before which every erasure has been purged from this storage."""
    finished: int = read_setting(session, "erasures_finished", Count, 0)
    return finished


async def check_leftovers(view: Log, report: VerifyReport, chain: Sequence[DeclaredKey], last_erasure: int) -> None:
    def is_unfinished(session: Session) -> bool:
        status = read_copy_status(session, chain[-1].key.name)
        is_copy = status is not None and status.role == "copy"  # It is purged by its updates, which keep no count.
        return not is_copy and erasures_finished(session) <= last_erasure

    if await view.database.read(is_unfinished):
        report.notes.append(
            f"The erasure at event {last_erasure} is not known to have been purged here, so its values may still be "
            "stored. `nodeledger compact` finishes it."
        )
        return
    owners = {file_name(declared.key.name) for declared in chain}
    hidden = {name for name in await hidden_packs(view.blobs.packs) if pack_owner(name) in owners}
    if count := len(await view.database.read(lambda session: unlisted(session, hidden))):
        message = f"{view.packs_url} keeps old versions of {counted(count, 'deleted pack')}"
        report.add("erasure", f"{message}, which may hold erased bytes: run `nodeledger compact`")
