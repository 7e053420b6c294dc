import logging
from contextlib import suppress

import pytest

import ledger
from ledger.recording import hooks


class Book:
    """Reads what was recorded."""

    def __init__(self, url):
        self.url = url

    def nodes(self, **filters):
        ledger.flush()
        with ledger.open(self.url) as led:
            return [led.get_node(found.id) for found in led.search(limit=0, **filters)]

    def node(self, name):
        (found,) = self.nodes(name=name)
        return found

    def statuses(self, **filters):
        with ledger.open(self.url) as led:
            return [(found.name, found.status) for found in led.search(limit=0, **filters)]

    def verify(self):
        ledger.flush()
        with ledger.open(self.url) as led:
            return led.verify()


def _recording_to(url):
    ledger.configure(url)
    yield Book(url)
    hooks.hooks.clear()
    with suppress(ledger.LedgerError):
        ledger.flush()
    ledger.configure()


@pytest.fixture
def book(sqlite_url, home):
    yield from _recording_to(sqlite_url)


@pytest.fixture
def any_book(url, home):
    """On each backend."""
    yield from _recording_to(url)


@pytest.fixture
def errors(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.fixture
def configured(url, home):
    """The blocking ledger that skills record to."""
    ledger.configure(url)
    with ledger.open(url) as led:
        yield led
    ledger.configure()
