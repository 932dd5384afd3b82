"""Users' credentials on two replicas."""

import pytest

from tests.promises.credentials.crm import config, crm  # noqa: F401
from tests.promises.credentials.test_sign_in import sign_in_and_refresh_on
from tests.support.stores import rows_by_table
from tests.support.web import ANY_PORT

pytestmark = pytest.mark.fleet


async def test_replicas_finish_each_others_sign_in_and_spend_a_refresh_token_once(serve, crm, on_temporal):  # noqa: F811
    one, other = [await serve(config(crm, on_temporal), http=ANY_PORT) for _ in range(2)]
    await sign_in_and_refresh_on(crm, one, other)
    stored = repr(await rows_by_table(one.db))
    assert crm.issued and not any(token in stored for token in crm.issued)
