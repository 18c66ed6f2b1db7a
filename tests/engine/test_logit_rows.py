"""A step has no more rows of logits than the workers have reserved memory for."""

import pytest

from specray import LLM, SamplingParams, SpeculationParams
from specray.engine.scheduler import Scheduler
from specray.engine.sizing import CacheSize, size_for
from specray.engine.speculator import Load
from specray.protocol.caches import Limits, MemoryReport
from specray.speculation.planner import Planner
from tests.support.costs import roofline

NUM_ROWS = 12
SAMPLING = SamplingParams(temperature=0, max_tokens=12, logprobs=1, ignore_eos=True)
PROMPTS = [list(range(start, 11 * start)) for start in range(1, 7)]


@pytest.mark.parametrize(
    ("peak_bytes", "max_num_seqs", "expected"), [(1, 8, 256), (1, 256, 1024), (0, 256, None)]
)
def test_only_a_worker_that_reserves_memory_bounds_the_rows(peak_bytes, max_num_seqs, expected):
    report, limits = MemoryReport("", 0, peak_bytes, {0: 1}), Limits(16, 99, max_num_seqs, 2048)
    assert size_for(9, report, limits).num_logit_rows == expected


@pytest.mark.parametrize("echo", [False, True])
def test_drafts_and_scored_prompts_keep_to_the_bound_and_say_the_same(tiny, echo, monkeypatch):
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_tokens": 1024}
    llm = LLM(tiny, speculative_model=tiny, **settings)
    runner, engine, rows = llm._target.runner, llm._engine, []
    forward = runner.forward

    def count_rows(segments):
        rows.append(segments.shape.num_logits)
        return forward(segments)

    def generate():
        rows.clear()
        return llm.generate(PROMPTS, SAMPLING, SpeculationParams(num_tokens=6), echo=echo)

    monkeypatch.setattr(runner, "forward", count_rows)
    expected = generate()
    assert max(rows) > NUM_ROWS
    engine.scheduler = Scheduler(
        engine.scheduler.limits, CacheSize(1024, runner.num_blocks, NUM_ROWS)
    )
    for answer, unbounded in zip(generate(), expected, strict=True):
        assert answer.token_ids == unbounded.token_ids
        assert answer.logprobs == unbounded.logprobs
    assert max(rows) == NUM_ROWS


def test_drafting_ahead_keeps_to_the_bound_however_cheap_it_is():
    costs = roofline(draft_share=1e-9)
    branches = [Planner(costs).branches([2] * n, n, Load(n, 0)) for n in (1, 32, 256)]
    assert branches == [12, 8, 4]
