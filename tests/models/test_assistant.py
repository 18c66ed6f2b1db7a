"""Gemma 4's assistant against transformers' candidate generator, and other heads on a Gemma."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers import GenerationConfig
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from specray import LLM, SamplingParams, SpeculationParams
from specray.errors import ConfigError
from tests.models.test_heads import TOKENS, Pair, check_logits, read_specs
from tests.support.conformance import GREEDY, PROMPTS, TIGHT
from tests.support.gemma import (
    GEMMA3,
    LIKE_12B,
    LIKE_31B,
    LIKE_E2B,
    save_assistant,
    save_gemma,
    with_rope,
)
from tests.support.heads import Eagle, Medusa, save_random_pair
from tests.support.logits import Chunk, on_thread_ranks
from tests.support.ranks import sharded_llm
from tests.support.scripted import all_free, overlapping
from tests.support.tiny import VOCAB_SIZE, load_oracle

DEPTH = 3
HEAD, PLAIN = (
    SpeculationParams(num_tokens=DEPTH, proposers="head"),
    SpeculationParams(enabled=False),
)
PAIRS = {
    "31B": (LIKE_31B, {}),
    "12B, untied": (LIKE_12B, {"tie_word_embeddings": False}),
    "E2B": (LIKE_E2B, {"use_ordered_embeddings": True}),
}


@pytest.fixture(scope="module")
def pair(request, tmp_path_factory):
    """`draft` maps the committed tokens to transformers' draft and its logits."""
    (settings, overrides), folder = PAIRS[request.param], tmp_path_factory.mktemp("pair")
    target = load_oracle(save_gemma(folder / "target", **settings))
    assistant = save_assistant(folder, settings, **overrides)
    assistant.generation_config.num_assistant_tokens = DEPTH

    @assistant.register_forward_hook
    def drop_padding(_, __, outputs):
        """Also, transformers gives the tokens of other centroids the least logit, less 1."""
        logits = outputs.logits
        if assistant.config.use_ordered_embeddings:
            logits[logits == logits.min()] = -torch.inf
        logits[..., VOCAB_SIZE:] = -torch.inf

    @cache
    def draft(known):
        """After a step of decoding, when the target hands over one window of sliding KV."""
        tokens, limits = torch.tensor([known]), GenerationConfig(max_length=99)
        past = target(tokens[:, :-2], use_cache=True).cache
        wanted = SinglePositionMultiTokenCandidateGenerator.model_kwargs_overrides
        outputs = target(tokens[:, -2:-1], cache=past, **wanted)
        embeddings = target.get_input_embeddings()
        generator = SinglePositionMultiTokenCandidateGenerator(assistant, embeddings, limits)
        ids, logits = generator.get_candidates(tokens, {}, outputs, False, 0)
        return ids[0, len(known) :].tolist(), logits[0, :, :VOCAB_SIZE]

    names = {"model": str(folder / "target"), "speculative_model": str(folder)}
    return SimpleNamespace(settings=names, draft=draft)


@pytest.mark.parametrize("pair", PAIRS, indirect=True)
def test_draft_logits_across_rejections_on_one_to_three_ranks(pair):
    """Entries that the target has not written hold NaN, or what a rejected token left."""
    specs, anchors = read_specs(pair.settings), [4, 5, 8, 9, 12, 14]
    drafts = [pair.draft(tuple(TOKENS[: anchor + 1])) for anchor in anchors]

    def run(group):
        ours, logits = Pair(specs, group, padding=2 if group.size == 2 else 0), []
        ours.observe(Chunk(TOKENS[:4], 0))
        for anchor, following, (ids, _) in zip(anchors, [*anchors[1:], 15], drafts, strict=True):
            for depth, token in enumerate([TOKENS[anchor], *ids[:-1]]):
                chunk = Chunk([token], anchor + depth, parents=tuple(range(-1, depth - 1)))
                logits.append(ours.predict(depth, chunk))
            ours.observe(Chunk([*TOKENS[anchor:following], 7], anchor))
        return torch.cat(logits)

    for size in (1, 2, 3):
        for logits in on_thread_ranks(size, run):
            assert_close(logits, torch.cat([each for _, each in drafts]), atol=2e-4, rtol=0)


@pytest.mark.parametrize("pair", ["31B"], indirect=True)
def test_each_node_of_a_tree_gets_the_logits_of_its_own_path(pair):
    ours, (ids, expected) = Pair(read_specs(pair.settings)), pair.draft(tuple(TOKENS[:10]))
    ours.observe(Chunk(TOKENS[:9], 0))
    ours.predict(0, Chunk([TOKENS[9]], 9))
    children = ours.predict(1, Chunk([7, ids[0]], 10, parents=(-1, -1)))
    grandchildren = ours.predict(2, Chunk([ids[1], 8], 12, parents=(-1, -1, 1, 0)))
    assert_close(torch.stack([children[1], grandchildren[0]]), expected[1:], atol=2e-4, rtol=0)


def check_drafts(llm, pair, prompts, before_step=lambda: None):
    """Every draft is transformers', and the text is that without drafts, bit for bit."""
    target, drafts = llm._engine._target, []
    execute, sequences = target._execute, {}

    def record(plan):
        before_step()
        sequences.update({each.seq_id: list(each.token_ids) for each in plan.admitted})
        result = execute(plan)
        for verdict in result.verdicts:
            sequences[verdict.seq_id] += verdict.token_ids
        drafts.extend((tuple(sequences[x.seq_id]), list(x.token_ids)) for x in result.drafts)
        return result

    sampling = GREEDY.model_copy(update={"max_tokens": 10})
    plain = llm.generate(prompts, sampling, PLAIN, cache_salt="plain")
    target._execute = record
    answers = llm.generate(prompts, sampling, HEAD)
    target._execute = execute
    assert [(x.token_ids, x.logprobs) for x in answers] == [
        (x.token_ids, x.logprobs) for x in plain
    ]
    assert len(drafts) >= 3 * len(prompts)
    for known, ids in drafts:
        assert ids == pair.draft(known)[0][: len(ids)]
    assert all_free(llm._engine.scheduler.cache)
    return answers


@pytest.mark.parametrize("pair", ["E2B"], indirect=True)
def test_through_graphs_overlap_preemptions_and_prefix_hits(pair):
    llm = overlapping(LLM(**pair.settings, **TIGHT))
    runner = llm._target.runner
    runner.allocate(runner.num_blocks, use_graphs=True)
    for buffer in runner.caches.buffers:
        buffer.fill_(torch.nan)
    check_drafts(llm, pair, PROMPTS)
    assert llm._engine.scheduler.num_preemptions
    _, (hit,) = (check_drafts(llm, pair, PROMPTS[1:2]) for _ in range(2))
    assert hit.usage.cached_tokens


@pytest.mark.parametrize("pair", ["E2B"], indirect=True)
def test_it_reads_no_block_that_has_left_the_window(pair):
    llm = LLM(**pair.settings, **TIGHT)
    runner, window = llm._target.runner, LIKE_E2B["sliding_window"]
    pool, specs = llm._engine.scheduler.cache.pools[window], runner.caches._specs

    def spoil_free_blocks():
        free = [block for block in range(pool.num_blocks) if not pool.is_held(block)]
        for spec, buffer in zip(specs, runner.caches.buffers, strict=True):
            if spec.group == window:
                buffer[:, free] = torch.nan

    check_drafts(llm, pair, PROMPTS[2:3], spoil_free_blocks)


@pytest.mark.parametrize("pair", ["31B"], indirect=True)
def test_through_the_engine_on_two_ranks(pair):
    with sharded_llm(2, **pair.settings, **TIGHT) as llm:
        check_drafts(llm, pair, PROMPTS[:3])


@pytest.mark.parametrize("pair", ["E2B"], indirect=True)
def test_accepted_drafts_leave_sampled_text_as_it_is(pair):
    """When it is hot, the noise that drafter and target share makes them agree."""
    llm, hot = LLM(**pair.settings, **TIGHT), SamplingParams(temperature=2, seed=1, max_tokens=20)
    answers, plain = (llm.generate(PROMPTS[:2], hot, each) for each in (HEAD, PLAIN))
    assert [x.token_ids for x in answers] == [x.token_ids for x in plain]
    assert sum(x.speculation.accepted_tokens for x in answers) > 5


@pytest.mark.parametrize(
    ("target", "text", "overrides", "named"),
    [
        (GEMMA3, {}, {}, "the target is a gemma3_text"),
        (LIKE_31B, {}, {"backbone_hidden_size": 96}, "hidden size of 96"),
        (LIKE_31B, {"sliding_window": 9}, {}, "a window of 9, and the target has none"),
        (LIKE_31B, {"global_head_dim": 8}, {}, "no window .* head_dim: 8 against 16"),
        (LIKE_31B, {"num_key_value_heads": 2}, {}, "num_kv_heads: 2 against 3"),
        (LIKE_31B, with_rope(rope_type="default", rope_theta=1e6), {}, "differ in rope"),
        (LIKE_31B, {}, {"use_ordered_embeddings": True, "num_centroids": 7}, "must divide"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(tmp_path, target, text, overrides, named):
    save_assistant(tmp_path, LIKE_31B | text, **overrides)
    with pytest.raises(ConfigError, match=f"cannot draft for .*{named}"):
        LLM(save_gemma(tmp_path / "target", **target), speculative_model=str(tmp_path))


@pytest.mark.parametrize("kind", [Medusa, Eagle])
def test_medusa_and_eagle_draft_from_a_gemmas_states(tmp_path, kind):
    """An EAGLE-3 head is a Llama's layer, and reads the embeddings unscaled."""
    target = load_oracle(save_gemma(tmp_path / "gemma", **LIKE_E2B))
    llama, head, settings = save_random_pair(tmp_path, kind)
    llama.model.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    head.taps = [2, 3, 3]
    check_logits(target, head, settings | {"model": tmp_path / "gemma"}, [1, 2])
