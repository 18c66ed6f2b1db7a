"""The checks that every family must pass, against transformers."""

import torch
from torch.testing import assert_close

from specray import SamplingParams, SpeculationParams
from specray.protocol.drafts import Draft
from tests.support.logits import all_logits, load_model, on_thread_ranks
from tests.support.ranks import sharded_llm
from tests.support.scripted import all_free
from tests.support.tiny import VOCAB_SIZE, load_oracle

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0)
# Prompts come in chunks, and the cache is too small for all requests at once.
TIGHT = {"block_size": 4, "max_num_batched_tokens": 16, "max_num_seqs": 4, "kv_cache_tokens": 76}
PROMPTS = [list(range(i, 9 * i + 5)) for i in range(5)]


def check_ranks(spec, sizes, tolerance=1e-4, ops=None, on_ranks=on_thread_ranks, oracle=None):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(spec.vocab_size, (38,), generator=generator).tolist()
    oracle = oracle or load_oracle(spec.name)
    expected = oracle(torch.tensor([tokens])).logits[0, :, : spec.vocab_size]

    def run(group):
        model = load_model(spec, group, ops=ops)
        if group.rank == 0:  # which has the largest share
            declared = (layer.mixer.cache_spec(group.size) for layer in spec.layers)
            assert list(model.cache_specs) == [each for each in declared if each]
        return all_logits(model, tokens)

    for size in sizes:
        for logits in on_ranks(size, run):
            assert_close(logits, expected, atol=tolerance, rtol=0)


def check_serving(folder, oracle=None, num_ranks=1, same_bits=True, **settings):
    """Greedy tokens through chunked prompts, partly accepted drafts, preemption and a prefix hit.

    With `same_bits`, speculation and batching must leave the logprobs as they are, bit for bit.
    """
    oracle = oracle or load_oracle(folder)
    with sharded_llm(num_ranks, folder, proposers="lookup", **TIGHT | settings) as llm:
        off = SpeculationParams(enabled=False)
        plain = [llm.generate([prompt], GREEDY, off)[0] for prompt in PROMPTS]
        texts = [prompt + each.token_ids for prompt, each in zip(PROMPTS, plain, strict=True)]
        for prompt, text in zip(PROMPTS, texts, strict=True):
            logits = oracle(torch.tensor([text])).logits[0, len(prompt) - 1 : -1, :VOCAB_SIZE]
            assert text[len(prompt) :] == logits.argmax(1).tolist()

        def propose(request, limit):
            """Up to three right tokens, and then a wrong one."""
            start = len(request.token_ids)
            *right, last = (texts[request.token_ids[0]] + [0] * 4)[start : start + 1 + start % 4]
            nodes = [*right, last ^ 1][:limit]
            return Draft(request.seq_id, start, nodes, [0.99] * len(nodes), "lookup")

        llm._engine.speculator.selector.proposers["lookup"].propose = propose
        drafting = SpeculationParams(num_tokens=4)
        answers = llm.generate(PROMPTS, GREEDY, drafting)
        assert llm._engine.scheduler.num_preemptions
        assert any(
            0 < x.speculation.accepted_tokens < x.speculation.drafted_tokens for x in answers
        )
        _, hit = (llm.generate(PROMPTS[-1:], GREEDY, drafting)[0] for _ in range(2))
        assert hit.usage.cached_tokens
        for answer, expected in zip([*answers, hit], [*plain, plain[-1]], strict=True):
            assert answer.token_ids == expected.token_ids
            assert answer.logprobs == expected.logprobs or not same_bits
        assert all_free(llm._engine.scheduler.cache)
