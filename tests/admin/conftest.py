import pytest

from tests.cli.conftest import Programs
from tests.promises.fleet.conftest import postgres, postgres_url  # noqa: F401


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.fleet)])
def db(request, tmp_path):
    return tmp_path / "turnwire.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def turnwire(tmp_path, model):
    """`await turnwire(*arguments)` runs the command line, in the folder that has the config."""
    return Programs(tmp_path, model)
