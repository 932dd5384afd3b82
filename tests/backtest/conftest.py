import pytest

from tests.promises.fleet.conftest import postgres, postgres_url  # noqa: F401
from tests.support.drafts import script


@pytest.fixture
def model(model):
    model.script = script
    return model
