import json

import pytest

from tests.promises.fleet.conftest import on_temporal, postgres, postgres_url, temporal  # noqa: F401
from turnwire.testing import Call, Reply


def obedient(request):
    """Says who it is, by its instructions' first line. Told "WHO: TOOL ARGUMENTS; ...", that agent makes those calls.

    Each line of the newest input is one step.
    """
    who = request.system.splitlines()[0]
    asked = max(at for at, each in enumerate(request.messages) if each.role == "user")
    done = sum(each.role == "assistant" for each in request.messages[asked:])
    steps = [line.split(": ", 1) for line in request.messages[asked].text.splitlines() if line.endswith("}")]
    if done >= len(steps) or steps[done][0] != who:
        return f"I am {who}"
    calls = (each.split(" ", 1) for each in steps[done][1].split("; "))
    return Reply(calls=[Call(name, json.loads(arguments)) for name, arguments in calls])


@pytest.fixture
def model(model):
    model.script = obedient
    return model


@pytest.fixture
def db(request, tmp_path):
    on_postgres = getattr(request, "param", "sqlite") == "postgresql"
    return request.getfixturevalue("postgres_url") if on_postgres else tmp_path / "turnwire.db"


on_both_stores = pytest.mark.parametrize(
    "db", ["sqlite", pytest.param("postgresql", marks=pytest.mark.fleet)], indirect=True
)
