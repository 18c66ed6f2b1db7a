"""Random arrivals, aborts, drafts and preemptions, against a model that hashes its context."""

import zlib
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from specray.config import EngineConfig
from specray.engine.inline import Inline
from specray.engine.messages import Sampling
from specray.engine.request import Job, Speculation
from specray.proposers.draft_model import DraftModelProposer
from specray.proposers.drafter import Drafter
from specray.resolve import resolve
from specray.worker.runner import Runner
from specray.worker.target import Target
from tests.support.costs import roofline
from tests.support.scripted import ScriptedModel

STOP = 7


def next_token(context):
    digest = zlib.crc32(bytes(context))
    return STOP if digest % 23 == 0 else digest % 3


def guess(context):
    return next_token(context) if zlib.crc32(bytes(context[::-1])) % 4 else 0


def expected_output(job, max_model_len):
    tokens = list(job.prompt_ids)
    while len(tokens) < min(len(job.prompt_ids) + job.max_tokens, max_model_len):
        tokens.append(next_token(tokens))
        if tokens[-1] == STOP:
            break
    return tokens[len(job.prompt_ids) :]


@pytest.fixture(scope="module")
def blueprint(tiny):
    config = EngineConfig(model=tiny, block_size=4, max_num_seqs=4, max_num_batched_tokens=12)
    return resolve(config, has_gpu=False)[0]


arrivals = st.tuples(
    st.sampled_from([[], [0] * 9, [0, 1] * 4]),  # shared prefixes
    st.lists(st.integers(0, 2), min_size=1, max_size=9),
    st.integers(1, 25),
    st.sampled_from([(), ("draft",), ("lookup",), ("draft", "lookup", "prediction")]),
    st.one_of(st.none(), st.integers(0, 7)),
)
events = st.lists(st.one_of(arrivals, st.integers(0, 20), st.just("step")), min_size=8, max_size=60)


@settings(
    max_examples=250, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(events, st.integers(5, 16), st.integers(1, 16), st.booleans(), st.booleans())
def test_outputs_are_right_nothing_leaks_and_only_committed_tokens_are_cached(
    blueprint, events, num_blocks, num_draft_blocks, plans_ahead, drafts_ahead
):
    def runner(choose, size):
        model = ScriptedModel(
            lambda context: {0: -3.0, 1: -2.0, 2: -1.0, choose(context): 0.0},
            blueprint.target.model,
        )
        result = Runner(model, blueprint.target)
        result.allocate(size)
        return result

    target, drafter = (
        Target(runner(next_token, num_blocks)),
        Drafter(runner(guess, num_draft_blocks)),
    )
    draft_model = DraftModelProposer(max_model_len=30, block_size=4)
    draft_model.attach(0, Inline(drafter.execute))
    engine = blueprint.build_engine(
        num_blocks, roofline(), Inline(target.execute), draft_model, drafts_ahead
    )
    engine._plans_ahead = plans_ahead
    jobs, received, aborted = [], {}, set()

    def step():
        for output in engine.step():
            assert output.id not in aborted
            received[output.id] += output.token_ids
        check_pool(engine.scheduler.pool, engine.scheduler.running.values())
        check_pool(drafter.pool, drafter.sequences.values())

    for event in events:
        if event == "step":
            step()
        elif isinstance(event, int):
            engine.abort(str(event))
            aborted |= {str(event)} & set(received)
        else:
            prefix, rest, max_tokens, proposers, k = event
            sampling, speculation = Sampling(stop_token_ids=(STOP,)), Speculation(proposers, k)
            jobs.append(Job(str(len(jobs)), prefix + rest, max_tokens, sampling, speculation))
            predicted = expected_output(jobs[-1], 99)
            jobs[-1] = jobs[-1]._replace(prediction=(*predicted[:4], 2, *predicted[6:]))
            received[jobs[-1].id] = []
            engine.add(jobs[-1])
    for _ in range(3000):
        if engine.has_work:
            step()

    assert not engine.has_work
    committed = []
    for job in jobs:
        expected, got = expected_output(job, engine.max_model_len), received[job.id]
        assert got == (expected[: len(got)] if job.id in aborted else expected)
        committed.append(job.prompt_ids + got)
    assert all(link.alive and not link.num_sent for link in draft_model.links.values())
    for worker, pool in [(target, engine.scheduler.pool), (drafter, drafter.pool)]:
        assert not worker.sequences
        assert pool.num_free == pool.num_blocks
        real = {tuple(tokens[i : i + 4]) for tokens in committed for i in range(0, len(tokens), 4)}
        for block in pool._digest_by_block:
            assert tuple(worker.runner._cache[0][0, block].tolist()) in real


def check_pool(pool, holders):
    held = Counter(block for holder in holders for block in holder.table.blocks)
    assert sorted([*held, *pool._blank, *pool._idle]) == list(range(pool.num_blocks))
    assert all(count == 1 or block in pool._digest_by_block for block, count in held.items())
