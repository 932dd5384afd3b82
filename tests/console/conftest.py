from tests.web.conftest import web  # noqa: F401
