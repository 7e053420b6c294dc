"""From the URLs that users give to databases and pack backends."""

import os
from pathlib import Path

from blobstore import PackBackend
from blobstore.backends.database import DatabasePacks
from blobstore.backends.directory import DirectoryPacks
from blobstore.files import make_directory
from blobstore.sql import Database, read_settings
from blobstore.sql.sqlite import SqliteDatabase
from ledger.errors import FileSystemStateError, InvalidInputError, LedgerError, LedgerNotFoundError

Url = str | os.PathLike[str]
DATABASE_FILE = "ledger.db"


def resolve_url(url: Url | None) -> str:
    return os.fspath(url) if url else os.environ.get("NODELEDGER_URL") or ".ledger"


def open_database(url: str, *, create: bool) -> Database:
    """Return a database that connects on first use."""
    scheme, separator, _ = url.partition("://")
    if separator:
        raise InvalidInputError(f"a ledger is a directory; {scheme}:// is not supported")
    folder = Path(url).expanduser()
    try:
        if not (folder / DATABASE_FILE).exists():
            if not create:
                raise LedgerNotFoundError(f"there is no ledger at {folder}: name one with --ledger or NODELEDGER_URL")
            make_directory(folder)
            if not any(folder.iterdir()):
                (folder / ".gitignore").write_text("*\n")
    except OSError as error:
        raise FileSystemStateError(f"cannot use {folder} as a ledger's directory: {error}") from error
    return SqliteDatabase(folder / DATABASE_FILE)


def normalise_packs_url(url: Url) -> str:
    text = os.fspath(url)
    return text.rstrip("/") if "://" in text else str(Path(text).expanduser().resolve())


def open_packs(url: str | None, database: Database) -> PackBackend:
    if url is None:
        beside = isinstance(database, SqliteDatabase)
        return DirectoryPacks(Path(database.location).with_name("packs")) if beside else DatabasePacks(database)
    scheme, separator, _ = url.partition("://")
    if separator:
        raise InvalidInputError(f"blobs go in a directory; {scheme}:// is not supported")
    return DirectoryPacks(Path(url))


def still_holds(location: str, origin: str) -> bool:
    """Say whether the ledger with this origin may still be at a location where it was once written."""
    if "://" in location:
        return True  # Another server is not ours to contact.
    if not Path(location).exists():
        return False
    database = SqliteDatabase(Path(location))
    try:
        with database.transaction(write=False) as session:
            return read_settings(session).get("origin") == origin
    except LedgerError:
        return True
    finally:
        database.close()
