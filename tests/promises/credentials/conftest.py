from tests.promises.credentials.crm import crm  # noqa: F401
