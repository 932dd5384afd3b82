"""Key pools and fallback."""

import pytest

from tests.models.harness import Heard, SetClock, catalog, question
from turnwire import v1 as pb
from turnwire.testing import Failure, Reply, ScriptedModel
from turnwire_server.models.interface import ModelError


class Rig:
    """Providers "a", with two keys, and "b", with one. `faults` holds what a key, or a key and model, gets."""

    def __init__(self, fake):
        self.fake, self.clock, self.faults = fake, SetClock(), {}
        fake.script = lambda request: (
            self.faults.get(request.api_key) or self.faults.get((request.api_key, request.model)) or "ok"
        )
        self.configure()

    def configure(self, **section):
        url = self.fake.base_url
        a, b = {"base_url": url, "api_keys": ["a1", "a2"], **section}, {"base_url": url, "api_keys": ["b1"]}
        self.models = catalog({"a": a, "b": b}, clock=self.clock)

    async def step(self, chain):
        """Does as the loop does, and gives the keys that were tried."""
        chain = self.models.chain(chain) if isinstance(chain, list) else chain
        before = len(self.fake.requests)
        while True:
            route = chain.pick()
            assert chain.pick() == route
            try:
                await route.complete(question(), Heard())
            except ModelError as error:
                if not chain.failed(route, error):
                    raise
            else:
                chain.reset()
                return [request.api_key for request in self.fake.requests[before:]]

    async def failure(self, names):
        with pytest.raises(ModelError) as raised:
            await self.step(names)
        return raised.value


@pytest.fixture
async def rig():
    with ScriptedModel() as fake:
        yield (rig := Rig(fake))
        await rig.models.close()


@pytest.mark.parametrize(
    ("strategy", "keys"), [("fill-first", "a1 a1 a1 a1"), ("round-robin", "a1 a2 a1 a2"), ("least-used", "a1 a1 a1 a2")]
)
async def test_strategies_differ_in_how_a_rested_key_comes_back(rig, strategy, keys):
    rig.configure(key_strategy=strategy)
    rig.faults["a1"] = Failure(429)
    assert [await rig.step(["a:m"]) for _ in range(3)] == [["a1", "a2"], ["a2"], ["a2"]]
    rig.faults.clear()
    rig.clock.time += 30
    assert [(await rig.step(["a:m"]))[0] for _ in range(4)] == keys.split()


@pytest.mark.parametrize("fault", [Failure(503, retry_after=60), Reply("Half", fault="cut"), Failure(404)])
async def test_fallback_tries_keys_then_models_and_harms_no_other_run(rig, fault):
    rig.faults = {"a1": fault, "a2": fault}
    chain = rig.models.chain(["a:m", "b:m"])
    assert await rig.step(chain) == ["a1", "a2", "b1"]
    rig.faults.clear()
    assert await rig.step(chain) == ["b1"]
    assert await rig.step(["a:m", "b:m"]) == ["a1"]
    rig.faults["b1"] = fault
    assert await rig.step(chain) == ["b1", "a1"]


@pytest.mark.parametrize(
    ("fault", "cause", "seconds", "retry_after"),
    [
        (Failure(429), pb.FAILURE_CAUSE_CAPACITY, 1, None),
        (Failure(429, retry_after=7), pb.FAILURE_CAUSE_CAPACITY, 7, 1),
    ],
)
async def test_a_key_rests_for_as_long_as_its_failure_calls_for(rig, fault, cause, seconds, retry_after):
    rig.faults["b1"] = fault
    assert (await rig.failure(["b:m"])).recovers_in == seconds
    rig.faults.clear()
    rig.clock.time += seconds - 1
    error = await rig.failure(["b:m"])
    assert (error.cause, error.recovers_in, error.retry_after) == (cause, 1, retry_after)
    rig.clock.time += 1
    assert await rig.step(["b:m"]) == ["b1"]


@pytest.mark.parametrize("status", [429, 403])
async def test_a_limit_on_one_model_leaves_the_key_to_others(rig, status):
    rig.faults["b1", "large"] = Failure(status)
    assert await rig.step(["b:large", "b:small"]) == ["b1", "b1"]
    assert await rig.step(["b:large", "b:small"]) == ["b1"]


@pytest.mark.parametrize(("fault", "seconds"), [(Failure(401), 300), (Failure(429, code="insufficient_quota"), 3600)])
async def test_a_refused_key_is_avoided_while_there_is_another(rig, fault, seconds):
    rig.faults["a1"] = fault
    assert await rig.step(["a:m"]) == ["a1", "a2"]
    rig.faults.clear()
    rig.clock.time += seconds - 1
    assert await rig.step(["a:other"]) == ["a2"]
    rig.clock.time += 1
    assert await rig.step(["a:m"]) == ["a1"]


async def test_waking_ends_rests(rig):
    rig.faults["b1"] = Failure(429, retry_after=60)
    await rig.failure(["b:m"])
    rig.faults.clear()
    assert (await rig.failure(["b:m"])).cause == pb.FAILURE_CAUSE_CAPACITY
    rig.models.end_cooldowns(["gone:m", "b:m"])
    assert await rig.step(["b:m"]) == ["b1"]


async def test_the_failure_that_will_pass_soonest_is_the_cause(rig):
    rig.faults = {"a1": Failure(401), "a2": Failure(429), "b1": Reply(fault="cut")}
    error = await rig.failure(["a:m", "b:m"])
    assert (error.cause, error.recovers_in) == (pb.FAILURE_CAUSE_TRANSPORT, 0)
    assert "401" in str(error)
    assert (await rig.failure(["a:m"])).cause == pb.FAILURE_CAUSE_CAPACITY


@pytest.mark.parametrize(("code", "requests"), [(None, 1), ("context_length_exceeded", 1), ("tool_use_failed", 3)])
async def test_a_bad_request_never_falls_back(rig, code, requests):
    rig.faults["a1"] = Failure(400, code=code)
    await rig.failure(["a:m", "b:m"])
    assert [request.api_key for request in rig.fake.requests] == ["a1"] * requests


async def test_choosing_takes_no_key_and_runs_that_chose_together_still_take_turns(rig):
    rig.configure(key_strategy="round-robin")
    rig.models.chain(["a:m"]).choose()
    chains = [rig.models.chain(["a:m"]) for _ in range(3)]
    choices = [chain.choose() for chain in chains]
    assert [chain.take(choice).key.secret for chain, choice in zip(chains, choices, strict=True)] == ["a1", "a2", "a1"]
