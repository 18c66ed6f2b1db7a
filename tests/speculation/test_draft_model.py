"""A drafter's faults leave the text right, so these assert acceptance."""

from concurrent.futures import Future

import pytest

from specray import LLM, SamplingParams, SpeculationParams
from specray.errors import ConfigError
from specray.protocol.executor import InlineExecutor
from specray.protocol.jobs import Job, Sampling, Speculation
from tests.support.scripted import draft_model_of, drafter_of, says, scripted_llm
from tests.support.tiny import VOCAB_SIZE, save_model

PROMPT = list(b"The quick brown fox jumps over the lazy dog")
DRAFTS = Speculation(("draft",), 4)


def sampled(max_tokens, **more):
    return SamplingParams(seed=1, max_tokens=max_tokens, ignore_eos=True, **more)


def twins(folder, draft=None, **settings):
    settings = {"proposers": ["draft"], "num_speculative_tokens": 4, "block_size": 4} | settings
    return LLM(folder, speculative_model=draft or folder, **settings)


def assert_all_accepted(answer, at_least):
    assert answer.speculation.accepted_tokens == answer.speculation.drafted_tokens >= at_least


def steps(engine, count):
    """(drafted, accepted) of each output."""
    return [(out.num_drafted, out.num_accepted) for _ in range(count) for out in engine.step()]


@pytest.mark.parametrize("more", [{}, {"top_p": 0.9, "repetition_penalty": 1.3, "min_tokens": 50}])
def test_a_twin_is_always_accepted_also_after_a_prefix_hit(tiny, more):
    llm = twins(tiny, max_num_batched_tokens=32)
    cold, warm = (llm.generate([PROMPT], sampled(201, **more))[0] for _ in range(2))
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 40)
    assert_all_accepted(cold, 160)
    assert_all_accepted(warm, 160)


def test_a_twin_is_always_accepted_after_steps_without_drafts(tiny):
    engine = twins(tiny)._engine
    engine.add(Job("a", PROMPT, 300, Sampling(temperature=1), DRAFTS))
    request = engine._requests["a"]
    assert steps(engine, 3)[1:] == [(4, 4)] * 2
    request.job = request.job._replace(speculation=Speculation(("draft",), 0))
    assert steps(engine, 9) == [(0, 0)] * 9
    request.job = request.job._replace(speculation=DRAFTS)
    assert steps(engine, 41)[1:] == [(4, 4)] * 40  # an order is planned a step ahead


def test_a_twin_is_always_accepted_after_preemption(tiny):
    llm = twins(tiny, kv_cache_tokens=300)
    answers = llm.generate([PROMPT[i:] for i in range(3)], sampled(200, presence_penalty=1))
    assert llm._engine.scheduler.num_preemptions
    for answer in answers:
        assert_all_accepted(answer, 140)


def test_decoding_outlives_a_drafter_and_its_replacement_is_always_accepted(tiny):
    llm = twins(tiny)
    engine, drafter = llm._engine, drafter_of(llm)
    engine.add(Job("a", PROMPT, 300, Sampling(temperature=1), DRAFTS))
    steps(engine, 3)
    drafter.runner.table.sequences.clear()  # its next plan raises
    assert steps(engine, 4)[1:] == [(0, 0)] * 3  # one draft had been made already
    draft_model_of(llm).attach(0, InlineExecutor(drafter_of(twins(tiny)).execute))
    assert steps(engine, 41)[1:] == [(4, 4)] * 40


def test_several_drafters_share_the_requests_and_keep_them(tiny):
    llm = twins(tiny)
    second = drafter_of(twins(tiny))
    draft_model_of(llm).attach(1, InlineExecutor(second.execute))
    for name in "abcd":
        llm._engine.add(Job(name, list(name.encode()) * 9, 99, Sampling(temperature=1), DRAFTS))
    assert steps(llm._engine, 6)[4:] == [(4, 4)] * 20
    assert len(drafter_of(llm).blocks) == len(second.blocks) == 2


def test_a_request_beyond_the_drafts_context_goes_on_beside_a_short_one(tiny, tmp_path):
    llm = twins(tiny, save_model(tmp_path, max_position_embeddings=32), max_model_len=128)
    prompts, params = [PROMPT[:20], PROMPT, PROMPT[:3]], [sampled(100), sampled(80), sampled(26)]
    crossing, long, short = answers = llm.generate(prompts, params)
    plain = llm.generate(prompts, params, SpeculationParams(enabled=False))
    assert [each.token_ids for each in answers] == [each.token_ids for each in plain]
    assert long.speculation.drafted_tokens == 0
    assert_all_accepted(crossing, 8)
    assert_all_accepted(short, 20)


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.parametrize("rows", [(256, 384), (384, 256)])
def test_embeddings_may_be_padded_differently(tmp_path, rows, rule):
    target, draft = (save_model(tmp_path / str(size), vocab_size=size) for size in rows)
    llm, sampling = twins(target, draft, acceptance=rule), sampled(150, temperature=5)
    (answer,) = llm.generate([PROMPT], sampling)
    assert answer.speculation.accepted_tokens
    assert max(answer.token_ids) < VOCAB_SIZE
    (plain,) = llm.generate([PROMPT], sampling, SpeculationParams(enabled=False))
    assert rule == "rejection" or answer.token_ids == plain.token_ids


def test_two_swapped_tokens_are_refused_by_name(tiny, tmp_path):
    with pytest.raises(ConfigError, match="token 120 is 'x' to the target but 'y'"):
        twins(tiny, save_model(tmp_path, swap="xy"))


class Impatient(Future):
    """Any deadline passes at once; without one, the test fails."""

    def result(self, timeout):
        assert timeout < 10
        return super().result(0)


class Delayed:
    """A drafter whose answers arrive only when `deliver` is called."""

    def __init__(self, drafter):
        self.drafter, self.queue = drafter, []

    def submit(self, plan):
        self.queue.append((Impatient(), self.drafter.execute(plan)))
        return self.queue[-1][0]

    def deliver(self):
        while self.queue:
            future, drafts = self.queue.pop(0)
            future.set_result(drafts)


def with_a_draft_under_way(folder, draft=b"abcdefghij", temperature=0.0, **settings):
    """The target has said "ab", and has not waited for the draft that follows "a"."""
    llm = scripted_llm(folder, says(b"abcdefghij"), says(draft), **settings)
    delayed = Delayed(drafter_of(llm))
    draft_model_of(llm).attach(0, delayed)
    llm._engine.add(Job("a", [0], 50, Sampling(temperature), DRAFTS))
    steps(llm._engine, 1)
    delayed.deliver()
    assert steps(llm._engine, 1) == [(0, 0)]
    return llm._engine, delayed


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, (3, 3)), ({"draft": b"aXcde"}, (0, 0)), ({"acceptance": "rejection"}, (0, 0))],
)
def test_a_late_draft_is_used_only_if_coupled_and_still_on_track(tiny, settings, expected):
    engine, delayed = with_a_draft_under_way(tiny, temperature=1.0, **settings)
    delayed.deliver()
    assert steps(engine, 1) == [expected]


@pytest.mark.parametrize("how", ["abort", "preempt"])
def test_a_draft_that_arrives_after_an_abort_or_a_preemption_is_dropped(tiny, how):
    engine, delayed = with_a_draft_under_way(tiny)
    if how == "abort":
        engine.abort("a")
        engine.add(Job("a", [0, *b"a"], 50, Sampling(), DRAFTS))
    else:
        engine.scheduler._preempt(engine._requests["a"])
    steps(engine, 1)
    delayed.deliver()
    assert steps(engine, 1) == [(0, 0)]
    assert list(delayed.drafter.blocks) == [engine._requests["a"].seq_id]
