"""Every test here runs on each database and each pack backend that `--backend` selects, in every pairing."""

import os

import pytest

from ledger.log.locations import open_database


def pytest_generate_tests(metafunc):
    if "packs_kind" in metafunc.fixturenames:
        local = metafunc.config.getoption("backend") == "sqlite"
        metafunc.parametrize("packs_kind", ["database", "directory"] + ["s3"] * (not local))


@pytest.fixture
def place(request, backend):
    """The URL of a database that is empty."""
    return request.getfixturevalue(f"{backend}_url")


@pytest.fixture
def packs_url(request, packs_kind, tmp_path):
    """None stands for the database's own storage."""
    if packs_kind == "database":
        return None
    return request.getfixturevalue("s3_url") if packs_kind == "s3" else os.fspath(tmp_path / "packs")


@pytest.fixture
def connect(place):
    """Open one more connection to the same database."""
    opened = []

    def connect():
        opened.append(open_database(place, create=True))
        return opened[-1]

    yield connect
    for database in opened:
        database.close()
