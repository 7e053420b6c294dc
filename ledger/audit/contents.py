"""Checking that the blobs that events refer to are there, whole, and have the fingerprints on record."""

from collections.abc import Callable, Sequence

from msgspec import DecodeError

from blobstore import BlobError, BlobStore, Digest
from ledger.audit.report import ProblemKind
from ledger.errors import IntegrityError
from ledger.log import Logged
from ledger.values import fingerprint_of_stored
from ledger.workspace.reach import reachable

Fault = Callable[[ProblemKind, str, Logged], None]
_REMEMBERED = 200_000


class ContentCheck:
    def __init__(self, blobs: BlobStore, fault: Fault) -> None:
        self._blobs, self._fault = blobs, fault
        self.count = 0
        # Each blob that was found sound, with its fingerprint if that was needed.
        self._sound: dict[Digest, Digest | None] = {}
        self._folders: set[Digest] = set()

    async def check(self, events: Sequence[Logged]) -> None:
        if len(self._sound) > _REMEMBERED:
            self._sound.clear()
            self._folders.clear()
        sound = self._sound
        wanted: dict[Digest, bool] = {}
        for _, event in events:
            for role, digest in event.blobs.items():
                if role == "input" or role == "output":
                    if sound.get(digest) is None:
                        wanted[digest] = True
                elif digest not in sound:
                    wanted.setdefault(digest, False)
        errors = await self._read(wanted)
        for logged in events:
            event = logged.event
            for role, digest in event.blobs.items():
                if digest in errors:
                    self._fault("blob", f"its {role}, {errors[digest]}", logged)
                elif role == "input" or role == "output":
                    if (getattr(event.body, f"{role}_fingerprint", None) or digest) != sound[digest]:
                        self._fault("fingerprint", f"its {role} does not have the fingerprint on record", logged)
                elif role == "snapshot" and digest not in self._folders:
                    await self._check_snapshot(digest, logged)

    async def _read(self, wanted: dict[Digest, bool]) -> dict[Digest, BlobError]:
        """Check blobs. Those mapped to True have their fingerprints taken as well."""
        errors = {}
        async for outcomes in self._blobs.check(wanted):
            self.count += len(outcomes)
            for digest, outcome in outcomes.items():
                if isinstance(outcome, BlobError):
                    errors[digest] = outcome
                elif not wanted[digest]:
                    self._sound[digest] = None
                else:
                    try:
                        self._sound[digest] = fingerprint_of_stored(outcome or await self._blobs.get(digest), digest)
                    except (DecodeError, RecursionError, UnicodeDecodeError):
                        self._sound[digest] = Digest(b"")
        return errors

    async def _check_snapshot(self, root: Digest, logged: Logged) -> None:
        try:
            async for digests in reachable(self._blobs, root, self._folders):
                for error in (await self._read({d: False for d in digests if d not in self._sound})).values():
                    self._fault("blob", f"in its files, {error}", logged)
        except IntegrityError as error:
            self._fault("blob", f"in its files, {error}", logged)
