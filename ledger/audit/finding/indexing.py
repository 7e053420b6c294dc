"""Catching one block of the text index up with the log. No append waits for this, except during its final write."""

from collections import defaultdict
from collections.abc import Sequence

from blobstore import BlobError, BlobStore, Digest, IntegrityError
from blobstore.frames import Copy
from blobstore.sharing import MIN_SPLICED, Source, splice
from blobstore.sql import Session
from ledger.audit.finding.likeness import file_term, large_file_term
from ledger.audit.finding.subjects import Subject, subjects_of
from ledger.audit.finding.words import chunks_of, clean_cut, terms_of
from ledger.log import Log, Logged
from ledger.log.ids import ERASURES, TaskId
from ledger.projections import text
from ledger.projections.text import BLOCK, Events, Term
from ledger.workspace.reach import reachable

UNINDEXED = Term(b"\x00")
"""Marks the events that every search has to read, since they hold too much to index or could not be read."""
_MOST_CHUNKS_IN_A_VALUE = 200_000
_MOST_CHUNKS_HELD = 500_000
_SOURCES_PER_TASK = 3
_SOURCE_MEMORY = 64 * 2**20


class _Postings:
    """A value that mostly repeats a recent one, as a conversation does, inherits its terms. Only the rest is read."""

    def __init__(self) -> None:
        self.terms = defaultdict[bytes, Events](int)
        self._chunks = defaultdict[bytes, Events](int)
        self._start_kinship()

    def _start_kinship(self) -> None:
        self._large: dict[Digest, tuple[set[bytes], set[Digest]]] = {}
        self._holders: dict[Digest, Events] = {}
        self._recent: dict[TaskId, list[Source]] = {}
        self._held = self._remembered = 0

    @property
    def is_full(self) -> bool:
        return len(self._chunks) + len(self.terms) + self._held > _MOST_CHUNKS_HELD

    def add(self, digest: Digest, stored: bytes, task: TaskId, events: Events) -> None:
        if len(stored) < MIN_SPLICED:
            self._post(chunks_of(stored), events)
            return
        if self._remembered > _SOURCE_MEMORY:
            self._recent, self._remembered = {}, 0
        recent = self._recent.setdefault(task, [])
        chunks, sources = _new_chunks(stored, recent)
        if len(chunks) > _MOST_CHUNKS_IN_A_VALUE:
            self.terms[UNINDEXED.text] |= events
            return
        self._large[digest], self._holders[digest] = (chunks, sources), events
        self._held += len(chunks)
        recent.insert(0, Source(stored, digest, 0))
        self._remembered += len(stored) - sum(len(dropped.data) for dropped in recent[_SOURCES_PER_TASK:])
        del recent[_SOURCES_PER_TASK:]

    def take(self) -> dict[bytes, Events]:
        for digest, (chunks, sources) in reversed(self._large.items()):
            for source in sources:
                self._holders[source] |= self._holders[digest]
            self._post(chunks, self._holders[digest])
        terms, self.terms = self.terms, defaultdict(int)
        for chunk, events in self._chunks.items():
            for term in terms_of(chunk):
                terms[term] |= events
        self._chunks.clear()
        self._start_kinship()
        return terms

    def _post(self, chunks: set[bytes], events: Events) -> None:
        postings = self._chunks
        for chunk in chunks:
            postings[chunk] |= events


def _new_chunks(stored: bytes, recent: list[Source]) -> tuple[set[bytes], set[Digest]]:
    """Return the chunks that may be in none of `recent`, and those of `recent` that have the others."""
    recipe = splice(stored, recent) if recent else None
    if recipe is None:
        return chunks_of(stored), set()
    chunks, sources, at, done = set(), set(), 0, 0
    for piece in [*recipe.pieces, b""]:
        stop = at if isinstance(piece, Copy) else at + len(piece)
        if stop >= done:  # Each seam is read too, as a word can lie across it.
            start = max(done, clean_cut(stored, at, forwards=False))
            done = clean_cut(stored, stop, forwards=True)
            chunks |= chunks_of(stored[start:done])
        if isinstance(piece, Copy):
            sources.add(piece.source)
        at += piece.length if isinstance(piece, Copy) else len(piece)
    return chunks, sources


async def _add_files(postings: _Postings, blobs: BlobStore, events: Sequence[Logged]) -> None:
    """Mark, for each file, at least one event of each task whose snapshots hold it."""
    seen, holders = defaultdict[TaskId, set[Digest]](set), defaultdict[Digest, Events](int)
    for seq, event in events:
        if "snapshot" in event.blobs:
            bit = 1 << seq % BLOCK
            try:
                async for digests in reachable(blobs, event.blobs["snapshot"], seen[event.task]):
                    for digest in digests:
                        holders[digest] |= bit
            except IntegrityError:
                postings.terms[UNINDEXED.text] |= bit
    async for outcomes in blobs.check(holders):
        for digest, content in outcomes.items():
            if isinstance(content, BlobError):
                term = UNINDEXED
            else:
                term = large_file_term(digest) if content is None else file_term(content)
            postings.terms[term.text] |= holders[digest]


def _erasures(log: Log, session: Session) -> int:
    stream = log.state.index.task(session, ERASURES)
    return stream.events if stream else 0


async def index_block(log: Log, start: int, stop: int) -> None:
    """Index the events from `start` to `stop`, which lie in one block."""

    def read(session: Session) -> tuple[int, list[Logged], list[Subject]]:
        events = log.events_at(session, range(start, stop))
        living = {task for task in {event.task for _, event in events} if log.state.index.task(session, task)}
        events = [logged for logged in events if logged.event.task in living]
        return _erasures(log, session), events, subjects_of(log, session, events)

    erasures, events, subjects = await log.read(read)
    postings = _Postings()

    async def store(reached: int) -> None:
        terms = postings.take()

        def write(session: Session) -> None:
            log.state.refresh(session)
            if _erasures(log, session) == erasures:  # Otherwise these could be the terms of an erased task.
                text.extend(session, start // BLOCK, terms, start, reached)

        await log.database.write(write)

    holders, tasks = defaultdict[Digest, Events](int), {}
    for subject in subjects:
        for digest in subject.values.values():
            holders[digest] |= 1 << subject.seq % BLOCK
            tasks[digest] = subject.task
    async for outcomes in log.blobs.check(holders):
        for digest, stored in outcomes.items():
            if isinstance(stored, bytes):
                postings.add(digest, stored, tasks[digest], holders[digest])
            else:
                postings.terms[UNINDEXED.text] |= holders[digest]
        if postings.is_full:
            await store(start)
    await _add_files(postings, log.blobs, events)
    await store(stop)
