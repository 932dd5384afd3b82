from tests.promises.fleet.conftest import postgres, postgres_url  # noqa: F401
