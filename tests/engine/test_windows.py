"""A sliding-window layer holds blocks for its window only."""

import random

import pytest

from specray import LLM, SamplingParams
from specray.engine.sizing import size_target_caches
from specray.protocol.caches import Limits, MemoryReport
from specray.protocol.jobs import Job, Speculation
from tests.support.scripted import all_free, drafter_of, overlapping
from tests.support.tiny import greedy, load_oracle, save_model

WINDOW, BLOCK, BUDGET, K = 10, 4, 12, 3
MODELS = {
    "all layers": {"model_type": "mistral"},
    "one of two": {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
}
SETTINGS = {"block_size": BLOCK, "max_num_batched_tokens": BUDGET, "max_num_seqs": 2}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    settings = MODELS[request.param]
    return save_model(tmp_path_factory.mktemp("window"), sliding_window=WINDOW, **settings)


@pytest.mark.parametrize("proposers", [(), ("draft",), ("lookup",)])
def test_a_request_holds_its_window_and_the_steps_in_flight(folder, proposers):
    llm = overlapping(LLM(folder, speculative_model=folder, **SETTINGS))
    engine, oracle = llm._engine, load_oracle(folder)
    pools = [engine.scheduler.cache.pools[WINDOW], drafter_of(llm).cache.pools[WINDOW]]
    for seed in range(2):
        generator, tokens = random.Random(seed), []
        prompt = generator.choices(range(200), k=generator.randint(40, 90))
        engine.add(Job("a", prompt, 25, speculation=Speculation(proposers, K)))
        while engine.has_work:
            tokens += [token for output in engine.step() for token in output.token_ids]
            most = WINDOW + (K + 1 if len(tokens) > 1 else 2 * BUDGET)
            for pool in pools:
                assert pool.num_blocks - pool.num_free <= most // BLOCK + 2
        assert tokens == greedy(oracle, prompt, 25)
        assert all_free(engine.scheduler.cache)


def test_a_prefix_hit_needs_only_the_window_before_its_end(folder):
    llm, prompt = LLM(folder, proposers="none", **SETTINGS), list(range(100))
    sampling = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    llm.generate([prompt], sampling)
    pool = llm._engine.scheduler.cache.pools[WINDOW]
    for block in [pool.allocate() for _ in range(pool.num_blocks - 5)]:  # evicts the oldest
        pool.free(block)
    for length, num_cached in [(100, 100), (60, 0)]:
        longer = [*prompt[:length], 7, 8, 9]
        (answer,) = llm.generate([longer], sampling)
        assert answer.usage.cached_tokens == num_cached
        assert answer.token_ids == greedy(load_oracle(folder), longer, 5)


def test_memory_that_windows_do_not_need_goes_to_the_other_layers():
    limits = Limits(16, max_model_len=10**6, max_num_seqs=2, max_num_batched_tokens=64)
    report = MemoryReport("gpu", 600_000, 0, {0: 100, 131: 500})
    size = size_target_caches([report], [], limits, 16, 10**7)
    assert size.num_blocks == {0: 5740, 131: 2 * (20 + 2) + 8}
    assert size.num_tokens == 5740 * 16


def test_a_long_hit_and_a_long_rest_fit_the_smallest_pool(tmp_path):
    folder = save_model(tmp_path, "mistral", sliding_window=400, max_position_embeddings=1024)
    engine = LLM(folder, proposers="none", max_num_seqs=1, max_num_batched_tokens=32)._engine
    for length, num_cached in [(450, 0), (900, 448)]:
        engine.add(Job("a", [i % 199 for i in range(length)], 1))
        outputs = [output for _ in range(20) for output in engine.step()]
        assert [output.num_cached for output in outputs] == [num_cached]
