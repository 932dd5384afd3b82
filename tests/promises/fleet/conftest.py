import asyncio
import secrets

import asyncpg
import pytest

from scripts.fleet import CannotStart, Postgres, Temporal


def running(kind):
    try:
        with kind() as program:
            yield program
    except CannotStart as error:
        pytest.fail(str(error), pytrace=False)


@pytest.fixture(scope="session")
def postgres():
    yield from running(Postgres)


@pytest.fixture(scope="session")
def temporal():
    yield from running(Temporal)


async def new_database(postgres):
    """Its URL. Its locale sorts digits as numbers, which would put ids out of order."""
    name = f"test_{secrets.token_hex(6)}"
    connection = await asyncpg.connect(postgres.url())
    await connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-u-kn'")
    await connection.close()
    return postgres.url(name)


@pytest.fixture
def postgres_url(postgres):
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(new_database(postgres))


@pytest.fixture
def db(postgres_url):
    return postgres_url


@pytest.fixture
def on_temporal(temporal):
    """The config section. Each test has a task queue of its own."""
    return f'[temporal]\naddress = "{temporal.address}"\ntask_queue = "{secrets.token_hex(6)}"\n'


@pytest.fixture(params=["local", pytest.param("temporal", marks=pytest.mark.fleet)])
def scheduler(request):
    return "" if request.param == "local" else request.getfixturevalue("on_temporal")
