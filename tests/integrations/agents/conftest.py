import pytest

from tests.integrations.agents.random_model import RandomModel


@pytest.fixture
def model():
    with RandomModel() as server:
        yield server
