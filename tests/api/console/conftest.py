from tests.api.http.conftest import web  # noqa: F401
