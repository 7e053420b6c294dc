"""Checking that the blobs that events refer to are there, whole, and have the fingerprints on record."""

from bisect import insort
from collections.abc import Callable, Mapping, Sequence

from msgspec import DecodeError

from blobstore import BlobError, BlobStore, Digest
from ledger.errors import IntegrityError
from ledger.files.tree import reachable
from ledger.log.events import Logged
from ledger.log.ids import TaskId
from ledger.log.log import Log
from ledger.values import fingerprint_of_stored
from ledger.verify.report import MAX_PROBLEMS, ProblemKind, VerifyReport
from ledger.verify.worker import VerifyWorker

_REMEMBERED = 100_000

Wanted = Mapping[Digest, bool]
"""Blobs to check. Those mapped to True have their fingerprints taken as well."""
Sound = dict[Digest, Digest | None]
"""Blobs that were found whole, each with its fingerprint if that was wanted."""


async def _inspect(blobs: BlobStore, wanted: Wanted) -> tuple[Sound, dict[Digest, BlobError]]:
    sound: Sound = {}
    errors = {}
    async for outcomes in blobs.check(wanted):
        for digest, outcome in outcomes.items():
            if isinstance(outcome, BlobError):
                errors[digest] = outcome
            elif not wanted[digest]:
                sound[digest] = None
            else:
                try:
                    sound[digest] = fingerprint_of_stored(outcome or await blobs.get(digest), digest)
                except BlobError as error:
                    errors[digest] = error
                except (DecodeError, RecursionError, UnicodeDecodeError):
                    sound[digest] = Digest(b"")
    return sound, errors


async def _sound_among(view: Log, wanted: Wanted) -> Sound:
    return (await _inspect(view.blobs, wanted))[0]


class ContentCheck:
    """Checks the blobs of events, and keeps the faults for `report_to`. Calls of `check` may overlap."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._count = self._unlisted = 0
        self._faults: list[tuple[int, TaskId, ProblemKind, str]] = []
        self._failures: list[tuple[int, str]] = []
        self._sound: Sound = {}
        self._folders: set[Digest] = set()

    async def check(self, events: Sequence[Logged], worker: VerifyWorker | None = None) -> None:
        try:
            await self._check(events, worker)
        except IntegrityError as error:  # The pass goes on, or the log would seem to end here.
            self._failures.append((events[0].seq if events else 0, str(error)))

    async def _check(self, events: Sequence[Logged], worker: VerifyWorker | None) -> None:
        if len(self._sound) > _REMEMBERED:
            self._sound, self._folders = {}, set()
        sound = self._sound
        wanted: dict[Digest, bool] = {}
        for _, event in events:
            for role, digest in event.blobs.items():
                if role == "input" or role == "output":
                    if sound.get(digest) is None:
                        wanted[digest] = True
                elif digest not in sound:
                    wanted.setdefault(digest, False)
        if worker:
            self._note(sound, vouched := await worker.ask(_sound_among, wanted) or {})
            wanted = {digest: both for digest, both in wanted.items() if digest not in vouched}
        errors = await self._read(sound, wanted)
        for logged in events:
            event = logged.event
            for role, digest in event.blobs.items():
                if digest in errors:
                    self._fault("blob", f"its {role} cannot be read: {errors[digest]}", logged)
                elif role == "input" or role == "output":
                    if event.fingerprint(role) != sound[digest]:
                        self._fault("fingerprint", f"its {role} does not have the fingerprint on record", logged)
                elif role == "snapshot" and digest not in self._folders:
                    await self._check_snapshot(digest, logged)

    def report_to(self, report: VerifyReport, name_of: Callable[[TaskId], str | None]) -> None:
        report.blobs = self._count
        if self._failures:
            report.add("storage", min(self._failures)[1])
        for seq, task, kind, message in self._faults:
            report.add(kind, message, seq, name_of(task))
        report.more_problems += self._unlisted

    def _fault(self, kind: ProblemKind, message: str, logged: Logged) -> None:
        insort(self._faults, (logged.seq, logged.event.task, kind, message))
        if len(self._faults) > MAX_PROBLEMS:
            self._faults.pop()
            self._unlisted += 1

    async def _read(self, sound: Sound, wanted: Wanted) -> dict[Digest, BlobError]:
        found, errors = await _inspect(self._blobs, wanted)
        self._note(sound, found)
        self._count += len(errors)
        return errors

    def _note(self, sound: Sound, found: Sound) -> None:
        known = {digest: sound[digest] for digest in found.keys() & sound.keys()}
        self._count += len(found) - len(known)
        sound |= found
        sound |= {digest: fingerprint for digest, fingerprint in known.items() if fingerprint is not None}

    async def _check_snapshot(self, root: Digest, logged: Logged) -> None:
        try:
            async for digests in reachable(self._blobs, root, self._folders):
                wanted = {digest: False for digest in digests if digest not in self._sound}
                for error in (await self._read(self._sound, wanted)).values():
                    self._fault("blob", f"one of its files cannot be read: {error}", logged)
        except IntegrityError as error:
            self._fault("blob", f"its files cannot be read: {error}", logged)
