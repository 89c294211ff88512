import pytest


@pytest.fixture
def context():
    """Only fresh workers are shipped to."""
    return "spawn"
