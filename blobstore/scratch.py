"""Working tables for jobs that may be too large for memory."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from blobstore.sql import Session, Table
from blobstore.sql.sqlite import _Session


@contextmanager
def scratch_tables(*tables: Table) -> Iterator[Session]:
    """Yield a private database. What outgrows its cache goes to a nameless file, which a crash cannot leave behind."""
    with closing(sqlite3.connect("", isolation_level=None, check_same_thread=False)) as connection:
        connection.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -65536; BEGIN")
        session = _Session(Path(tempfile.gettempdir()), connection, 0, 0)
        for table in tables:
            session.create(table)
        yield session
