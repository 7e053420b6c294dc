"""Backups, and the way back. A backup is a copy in a directory of its own, with or without the key."""

import os
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from blobstore.files import write_durably
from blobstore.progress import Progress
from blobstore.sql import Session
from ledger.errors import FileSystemStateError, IntegrityError, InvalidInputError
from ledger.log.keys import Keyring, Secret
from ledger.log.locations import Url, open_database
from ledger.log.log import Log
from ledger.maintenance.copying import copy_ledger
from ledger.verify.whole import verify

KEY_FILE = "ledger.key"


@dataclass(frozen=True)
class Backup:
    """What a backup, or a restore of one, did."""

    path: str
    events: int
    packs: int
    checkpoint: str
    includes_key: bool
    verified: bool


async def back_up(log: Log, destination: Url, *, include_key: bool, check: bool, progress: Progress | None) -> Backup:
    folder = _folder(destination)
    key_file = folder / KEY_FILE
    here = log.database.location
    if "://" not in here and folder.resolve().is_relative_to(Path(here).parent):
        raise InvalidInputError(f"a backup goes outside the ledger's own directory, and {folder} is in it")
    # A key that an earlier run put there may be the only copy left, so it is kept, and kept current.
    secret = await log.read(lambda _: _signing_secret(log)) if include_key or key_file.exists() else None
    copied = await copy_ledger(log, folder, progress=progress)
    if secret:
        try:
            write_durably(key_file, f"{secret.export()}\n".encode())
        except OSError as error:
            raise FileSystemStateError(f"cannot write the key to {key_file}: {error}") from error
    if check:
        async with _opened(folder, log.guard.keyring) as backup:
            await _verify(backup, progress)
    return Backup(str(folder), copied.events, copied.packs, copied.checkpoint, secret is not None, check)


async def restore(source: Url, url: str, *, blobs: Url | None, key: str | None) -> Backup:
    folder, keyring = _folder(source), Keyring(key)
    key_file = folder / KEY_FILE
    included = Secret.parse(key_file.read_text("utf-8-sig")) if key_file.exists() else None
    async with _opened(folder, keyring) as backup:

        def unlock(_: Session) -> None:
            declared = backup.state.keys[-1]
            origin = declared.key.name
            if included and included not in keyring.candidates(origin):
                keyring.save(origin, included)
            # Adopting without the key would leave every masked value sealed for good.
            if not any(secret.check == declared.event.secret_check for secret in keyring.candidates(origin)):
                raise backup.guard.missing_key()

        await _verify(backup, None)
        await backup.read(unlock)
        blobs = blobs or os.environ.get("NODELEDGER_BLOBS")
        copied = await copy_ledger(backup, url, blobs=blobs)
    async with aclosing(await Log.open(url, packs=blobs, key=key, create=False)) as restored:
        await restored.database.run(lambda: restored.writer.change_key("adopted"))
    return Backup(str(folder), copied.events, copied.packs, copied.checkpoint, included is not None, verified=True)


def _folder(place: Url) -> Path:
    if not os.fspath(place) or "://" in os.fspath(place):
        raise InvalidInputError("a backup is a directory; to copy to a server, use `nodeledger copy`")
    return Path(place).expanduser().absolute()


def _signing_secret(log: Log) -> Secret | None:
    log.guard.signer()
    return log.guard.secret


def _opened(folder: Path, keyring: Keyring) -> aclosing[Log]:
    """Open a backup with its own packs. `Log.open` would use the place that NODELEDGER_BLOBS names."""
    return aclosing(Log(open_database(str(folder), create=False), None, keyring))


async def _verify(backup: Log, progress: Progress | None) -> None:
    report = await verify(backup, progress=progress)
    if not report.ok:
        raise IntegrityError(f"the backup at {backup.database.location} does not verify: {report.problems[0]}")
