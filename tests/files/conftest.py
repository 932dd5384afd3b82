import math

import pytest

from turnwire_server.files import extracted_text


@pytest.fixture
def no_time_limit(monkeypatch):
    """The limit is on a process's whole time, and here a reader runs in that of the tests."""
    monkeypatch.setattr(extracted_text, "EXTRACTION_SECONDS", math.inf)
