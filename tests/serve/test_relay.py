"""The Gateway's retries, against Routers that are real engines in this process."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError

from benchmarks.chaos import make_ask
from specray import SamplingParams
from specray.api.completion import join
from specray.api.options import Options
from specray.api.query import Query
from specray.config import EngineConfig
from specray.errors import UnavailableError
from specray.serve.relay import Relay, RetryPolicy
from tests.support.engines import LocalWorkers
from tests.support.replies import save_chat_model
from tests.support.tiny import TOOLS


@pytest.fixture(scope="module")
def local(tiny, tiny_draft):
    return LocalWorkers(
        EngineConfig(model=tiny, speculative_model=tiny_draft, num_speculative_tokens=3)
    )


class Routers:
    """Each call lives for its number of steps, and then dies or falls silent."""

    def __init__(self, engine, lives, dies=True):
        self.engine, self.lives, self.dies, self.num_calls = engine, iter(lives), dies, 0
        self.generate = SimpleNamespace(options=lambda **_: self)

    def remote(self, jobs, streams, model):
        self.num_calls += 1
        self.jobs, self.steps_left = jobs, next(self.lives, 10_000)
        for job in jobs:
            self.engine.add(job)
        return self

    async def __anext__(self):
        self.steps_left -= 1
        if self.steps_left >= 0:
            return self.engine.step()
        if self.dies:
            raise ActorDiedError
        return await asyncio.Event().wait()

    def cancel(self):
        for job in self.jobs:
            self.engine.abort(job.id)


def answer(local, routers, prompt, sampling, retries, **options):
    async def collect():
        generation = local.frontend.start(Query([(prompt, sampling)], None, Options(**options)))
        batches = Relay(routers, "", retries).generate(generation, streams=True)
        return join([piece async for batch in batches for piece in batch])

    return asyncio.run(collect())


@pytest.mark.parametrize("seed", range(4))
def test_a_request_that_is_lost_after_every_step_gives_the_same_text(local, seed):
    prompt, sampling, options = make_ask(seed)
    routers = Routers(local.engine, [1] * 1000)
    resumed = answer(local, routers, prompt, sampling, RetryPolicy(60, 1000, 60), **options)
    expected = local.llm.generate(prompt, sampling, **options)
    assert routers.num_calls > 100
    assert [(c.text, c.token_ids, c.finish_reason) for c in resumed] == [
        (c.text, c.token_ids, c.finish_reason) for c in expected
    ]


def test_an_echoed_prompt_and_its_logprobs_come_once(local):
    sampling = SamplingParams(seed=1, max_tokens=12, logprobs=2, ignore_eos=True)
    routers = Routers(local.engine, [0, 2], dies=False)
    (resumed,) = answer(local, routers, "hello", sampling, RetryPolicy(0.05, 1, 60), echo=True)
    (expected,) = local.llm.generate("hello", sampling, echo=True)
    assert routers.num_calls == 3
    assert (resumed.text, resumed.logprobs) == (expected.text, expected.logprobs)


def test_a_request_that_keeps_killing_replicas_is_given_up(local):
    routers, endless = Routers(local.engine, [2] * 100), SamplingParams(ignore_eos=True)
    with pytest.raises(UnavailableError, match="lost its replica 3 time"):
        answer(local, routers, "hi", endless, RetryPolicy(60, 2, 60))
    assert routers.num_calls == 3


def test_waiting_for_a_replica_spends_no_retry_but_has_an_end(local):
    routers = Routers(local.engine, [0] * 1000, dies=False)
    with pytest.raises(UnavailableError, match="no replica has been ready"):
        answer(local, routers, "hi", SamplingParams(), RetryPolicy(0.01, 0, 0.2))
    assert routers.num_calls > 1


def test_a_call_goes_on_where_it_was_lost(tmp_path):
    local = LocalWorkers(EngineConfig(model=save_chat_model(tmp_path), num_speculative_tokens=2))
    chat, sampling = [{"role": "user", "content": "hi"}], SamplingParams(seed=0, max_tokens=200)
    options = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    routers, retries = Routers(local.engine, [6] * 100), RetryPolicy(60, 100, 60)
    (resumed,) = answer(local, routers, chat, sampling, retries, **options)
    (call,) = resumed.tool_calls
    assert routers.num_calls > 3
    assert resumed.token_ids == local.llm.generate(chat, sampling, **options)[0].token_ids
    assert "".join(d.text for d in resumed.deltas if d.call_id == call.id) == call.arguments


class FragileRouters:
    """One replica, which dies with all its calls a moment after it gets the fatal prompt."""

    def __init__(self, engine, fatal_ids):
        self.engine, self.fatal_ids, self.calls, self.num_deaths = engine, fatal_ids, [], 0
        self.generate = SimpleNamespace(options=lambda **_: self)

    def remote(self, jobs, streams, model):
        self.calls.append(call := _FragileCall(self.engine, jobs))
        if jobs[0].prompt_ids == self.fatal_ids:
            asyncio.get_running_loop().call_soon(self.die)
        return call

    def die(self):
        self.num_deaths += 1
        for call in self.calls:
            call.is_dead = True


class _FragileCall:
    def __init__(self, engine, jobs):
        self.engine, self.jobs, self.is_dead = engine, jobs, False

    async def __anext__(self):
        for _ in range(5):
            await asyncio.sleep(0)
        if self.is_dead:
            raise ActorDiedError
        self.engine.add(*self.jobs)
        outputs = []
        while self.engine.has_work:
            outputs += self.engine.step()
        return outputs

    def cancel(self):
        pass


@pytest.mark.parametrize("place", range(3))
def test_a_request_that_kills_replicas_fails_alone(local, place):
    prompts, sampling = ["one", "two"], SamplingParams(seed=0, max_tokens=4)
    prompts.insert(place, "fatal")
    routers = FragileRouters(local.engine, local.frontend.tokenize("fatal", Options()))
    relay = Relay(routers, "", RetryPolicy(60, 2, 60))

    async def ask(prompt):
        batches = relay.generate(local.frontend.start(Query([(prompt, sampling)])), streams=False)
        return join([piece async for batch in batches for piece in batch])[0].text

    async def ask_all():
        return await asyncio.gather(*map(ask, prompts), return_exceptions=True)

    results = asyncio.run(ask_all())
    assert isinstance(results.pop(place), UnavailableError)
    assert results == [each.text for each in local.llm.generate(["one", "two"], sampling)]
    assert routers.num_deaths == 3


@pytest.mark.parametrize("is_first_to_notice", [False, True])
def test_a_request_past_its_probation_outlives_the_next_ones(
    local, monkeypatch, is_first_to_notice
):
    monkeypatch.setattr("specray.serve.relay._PROBATION_S", 0)
    sampling = SamplingParams(seed=0, max_tokens=30, ignore_eos=True)
    calls = {prompt: asyncio.Queue() for prompt in ("a", "fatal")}  # each attempt, as it is made

    class Call:
        def __init__(self, jobs, streams, model):
            self.job, self.messages = jobs[0], asyncio.Queue()
            is_fatal = jobs[0].prompt_ids == local.frontend.tokenize("fatal", Options())
            calls["fatal" if is_fatal else "a"].put_nowait(self)

        async def __anext__(self):
            if (message := await self.messages.get()) is None:
                raise ActorDiedError
            return message

        def cancel(self):
            local.engine.abort(self.job.id)

        def answer(self, num_steps):
            local.engine.add(self.job)
            for _ in range(num_steps):
                if local.engine.has_work:
                    self.messages.put_nowait(local.engine.step())

    async def ask(relay, prompt):
        batches = relay.generate(local.frontend.start(Query([(prompt, sampling)])), streams=False)
        return join([piece async for batch in batches for piece in batch])[0].text

    async def run():
        generate = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=Call))
        relay = Relay(SimpleNamespace(generate=generate), "", RetryPolicy(60, 1, 60))
        answer, refusal = (asyncio.create_task(ask(relay, prompt)) for prompt in calls)
        for queue in calls.values():
            (await queue.get()).messages.put_nowait(None)
        (innocent := await calls["a"].get()).answer(2)
        fatal = await calls["fatal"].get()
        for call in (innocent, fatal) if is_first_to_notice else (fatal, innocent):
            call.messages.put_nowait(None)
            await asyncio.sleep(0.01)
        with pytest.raises(UnavailableError, match="lost its replica 2 time"):
            await refusal
        assert not answer.done()
        (await calls["a"].get()).answer(100)
        return await answer

    assert asyncio.run(run()) == local.llm.generate("a", sampling)[0].text
