from tests.api.http.conftest import web  # noqa: F401
from tests.promises.credentials.crm import crm  # noqa: F401
from tests.tools.mcp.test_questions import shop  # noqa: F401
