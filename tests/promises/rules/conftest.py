import pytest

from tests.admin.conftest import db  # noqa: F401
from tests.promises.fleet.conftest import postgres, postgres_url  # noqa: F401
from tests.support.rules import Mail


@pytest.fixture
def mail():
    return Mail()
