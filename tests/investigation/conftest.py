import pytest

import ledger


@pytest.fixture
def recorded(url, home):
    """The blocking ledger that skills record to."""
    ledger.configure(url)
    with ledger.open(url) as led:
        yield led
    ledger.configure()
