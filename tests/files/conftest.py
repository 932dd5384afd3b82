import math

import pytest

from turnwire_server.files import extract


@pytest.fixture
def no_time_limit(monkeypatch):
    """The limit is on a process's whole time, and here a reader runs in that of the tests."""
    monkeypatch.setattr(extract, "EXTRACTION_SECONDS", math.inf)
