"""Helpers that tests of many features share."""

import os
import sqlite3
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from click.testing import CliRunner

from blobstore.compression import decompress
from blobstore.frames import PACK_MAGIC
from ledger.cli import cli


def run_command(url, *arguments, input=None):
    """Run `nodeledger` in this process, on another thread so that it also works in an async test."""
    words = ["--ledger", str(url), *map(str, arguments)]
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(CliRunner().invoke, cli, words, input=input, catch_exceptions=False).result()


def python(code, *arguments):
    """Return the command line that runs `code` in a new interpreter."""
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run_python(code, *arguments, timeout=60, **options):
    done = subprocess.run(python(code, *arguments), capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sql(sqlite_url, statement, *parameters):
    """Go behind a SQLite ledger's back."""
    with closing(sqlite3.connect(Path(sqlite_url) / "ledger.db", isolation_level=None)) as connection:
        return connection.execute(statement, parameters).fetchall()


def everything_stored(sqlite_url):
    """Return every byte of a SQLite ledger and of NODELEDGER_HOME, raw and decompressed."""
    compressed = [body for (body,) in sql(sqlite_url, "SELECT body FROM frames WHERE body IS NOT NULL")]
    compressed += [entries for (entries,) in sql(sqlite_url, "SELECT entries FROM segments")]
    files = [path for root in (sqlite_url, os.environ["NODELEDGER_HOME"]) for path in Path(root).rglob("*")]
    # Another process reads them: closing a database's file here would drop this process's locks on it.
    raw = [subprocess.run(["cat", path], capture_output=True, check=True).stdout for path in files if path.is_file()]
    for pack in (data for data in raw if data.startswith(PACK_MAGIC)):
        at = len(PACK_MAGIC)
        while at < len(pack):
            header, body = int.from_bytes(pack[at : at + 4]), int.from_bytes(pack[at + 4 : at + 8])
            at += 8 + header + body
            compressed.append(pack[at - body : at])
    return b"\n".join([*raw, *map(decompress, compressed)])
