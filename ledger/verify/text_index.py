"""Comparing the text index with the log. A checksum would not do: whoever changed a row could compute it again."""

from collections.abc import Iterator
from functools import partial

from blobstore import BlobError
from blobstore.sql import Session
from ledger.errors import IntegrityError
from ledger.log.log import Log
from ledger.search.indexing import UNINDEXED_TERM, Postings, postings_between
from ledger.search.likeness import FILE_MARK
from ledger.search.text_index import BLOCK, Events, between, look_up, offsets, rows_of, unpack, watermarks
from ledger.verify.report import REBUILD_ADVICE, VerifyReport
from ledger.verify.worker import SharedWork, VerifyWorker


async def check_text_index(view: Log, report: VerifyReport, work: SharedWork) -> bool:
    """Add to `report` each way in which the index differs from a log and tables that were found sound.

    Return whether there is an index.
    """

    async def check(block: tuple[int, int], worker: VerifyWorker | None) -> None:
        is_vouched_for = await worker.ask(_is_sound, block) if worker else False
        if not is_vouched_for:
            await _check_block(view, *block, report)

    blocks = {}
    try:
        blocks = await view.database.read(partial(_indexed_blocks, report))
        for block in blocks.items():
            await work.do(partial(check, block))
        await work.finish()
    except BlobError as error:
        report.add("blob", str(error))
    except IntegrityError as error:
        report.add("projection", f"the index of text cannot be read: {error}{REBUILD_ADVICE}")
    return bool(blocks)


async def _check_block(view: Log, block: int, stop: int, report: VerifyReport) -> None:
    async for postings in postings_between(view, block * BLOCK, stop):
        if postings.error:
            raise postings.error
        await view.database.read(partial(_compare, report, postings, stop))


async def _is_sound(view: Log, block: tuple[int, int]) -> bool:
    await _check_block(view, *block, report := VerifyReport())
    return report.ok


def _indexed_blocks(report: VerifyReport, session: Session) -> dict[int, int]:
    sound = {}
    for block, stop in watermarks(session).items():
        if type(block) is type(stop) is int and 0 <= block * BLOCK < stop <= min((block + 1) * BLOCK, report.events):
            sound[block] = stop
        else:
            report.add(
                "projection", f"block {block!r} of the index of text has an impossible watermark{REBUILD_ADVICE}"
            )
    return dict(sorted(sound.items()))


def _compare(report: VerifyReport, postings: Postings, watermark: int, session: Session) -> None:
    base = postings.start - postings.start % BLOCK
    hidden = invented = 0
    for missing, extra in _differences(session, postings, watermark):
        hidden, invented = hidden | missing, invented | extra
    for events, fault in ((hidden, "lacks words or files of"), (invented, "has words or files that are not in")):
        if events:
            first, count = base + min(offsets(events)), events.bit_count()
            which = "this event" + f" and {count - 1} more" * (count > 1)
            task = next((event.task for seq, event in postings.events if seq == first), None)
            names = session.execute("SELECT name FROM tasks WHERE uuid = ?", [task]) if task else []
            message = f"the index of text {fault} {which}{REBUILD_ADVICE}"
            report.add("projection", message, first, names[0][0] if names else None)


def _differences(session: Session, postings: Postings, watermark: int) -> Iterator[tuple[Events, Events]]:
    """Yield, for each term, the events that it should list and does not, and those that it should not and does."""
    block, expected = postings.start // BLOCK, dict(postings.terms)
    # An event that every search reads needs no terms. A blob may have been unreadable when it was indexed.
    unindexed = unpack(look_up(session, UNINDEXED_TERM, {block}).get(block, ()))
    # An erased task's terms stay until it is purged, and can be neither checked nor found.
    judged = sum(1 << seq % BLOCK for seq, _ in postings.events) & ~unindexed
    judged |= between(watermark, (block + 1) * BLOCK) if postings.stop == watermark else 0
    # A search that carries on with a block marks again each file that a task still has.
    snapshots = sum(1 << seq % BLOCK for seq, event in postings.events if "snapshot" in event.blobs)
    for term, row in rows_of(session, block):
        stored, wanted = unpack([row]), expected.pop(term, 0)
        if stored != wanted:
            repeated = snapshots if isinstance(term, bytes) and term.startswith(FILE_MARK) else 0
            yield wanted & ~stored & judged, stored & ~wanted & ~repeated & judged
    yield from ((wanted & judged, 0) for wanted in expected.values())
