"""The storage that the feature tests run on."""

import pytest


@pytest.fixture
def sqlite_url(tmp_path_factory):
    """A place for a SQLite ledger, for tests that touch its files."""
    return str(tmp_path_factory.mktemp("ledger") / ".ledger")


@pytest.fixture(params=["sqlite"])
def url(request, sqlite_url):
    """A place for a ledger, on each backend in turn. Whatever else it needs is in the environment."""
    return sqlite_url
