"""The tests of a host that serves many tenants, with the runs on one replica and the host on another."""

import pytest

from tests.promises.privacy.test_shared_toolsets import (  # noqa: F401
    platform,
    test_a_call_outlives_its_server_and_only_its_host_can_answer,
    test_a_dropped_tenants_call_is_not_sent_again,
    test_a_reload_that_drops_a_tenant_stops_its_calls_and_loses_no_result,
    test_a_sub_agents_late_result_and_its_cancel_find_their_tenant,
    test_a_tenant_that_had_the_name_keeps_its_runs_and_new_ones_get_the_shared_toolset,
    test_calls_hooks_previews_reconciles_and_progress_each_have_their_tenant,
    test_it_shares_no_private_toolset_and_gains_no_other_right,
)

pytestmark = pytest.mark.fleet


@pytest.fixture
def replica_count():
    return 2
