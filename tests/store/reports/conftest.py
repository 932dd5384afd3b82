import pytest

from tests.promises.fleet.conftest import postgres, postgres_url  # noqa: F401


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.fleet)])
def db(request, tmp_path):
    return tmp_path / "turnwire.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")
