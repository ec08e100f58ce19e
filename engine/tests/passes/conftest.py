import pytest

from core_helpers import Feeds


@pytest.fixture
def feeds():
    return Feeds()
