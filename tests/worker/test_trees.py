"""A tree of drafts leaves what plain decoding leaves, bit for bit."""

import random

import pytest
import torch

from specray import LLM
from specray.api.chat_format import ChatFormat
from specray.api.grammar import write_grammar
from specray.api.options import Options
from specray.protocol.drafts import Draft
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, BlockUpdate, Chunk, Plan
from tests.support.heads import Eagle, save_random_pair
from tests.support.tiny import EOS, GLM, VOCAB_SIZE, save_model
from tests.support.trees import random_tree

MAX_LEN, NUM_BLOCKS = 48, 32  # of 4 tokens, for each of two requests
SLIDING = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 3}
MODELS = {
    "llama": lambda folder: {"model": save_model(folder)},
    "experts": lambda folder: {"model": save_model(folder, **GLM)},
    "a window": lambda folder: {"model": save_model(folder, **SLIDING, max_window_layers=1)},
    "a head": lambda folder: save_random_pair(folder, Eagle)[2],
}
PATTERN = Options(structured_outputs={"regex": "([a-f]{2}[0-9] ){99}"})
SAMPLINGS = [
    Sampling(logprobs=2),
    Sampling(0.9, top_k=20, frequency_penalty=0.7, presence_penalty=0.3, repetition_penalty=1.3),
    Sampling(1.0, logit_bias=((EOS, 9.0),), min_tokens=30, stop_token_ids=(EOS,)),
    Sampling(1.0, grammar=write_grammar(PATTERN, ChatFormat(), {})),
]


class Decoding:
    def __init__(self, target, seq_id, prompt, sampling, generator):
        self.target, self.seq_id, self.token_ids, self.logprobs = target, seq_id, list(prompt), []
        own = range(seq_id * NUM_BLOCKS, (seq_id + 1) * NUM_BLOCKS)
        self.blocks = {g: generator.sample(own, 27) for g in target.runner.caches.groups}
        updates = [BlockUpdate(seq_id, group, 0, ids) for group, ids in self.blocks.items()]
        admitted = [Admission(seq_id, prompt, len(prompt), sampling, MAX_LEN)]
        target.execute(Plan([], admitted, updates, [], [Chunk(seq_id, len(prompt) - 1, False)]))

    def step(self, draft=None):
        """Returns the number of accepted tokens, or None if the request has ended."""
        chunk = Chunk(self.seq_id, 1, True, len(draft.token_ids) if draft else 0, draft)
        for verdict in self.target.execute(Plan(chunks=[chunk])).verdicts:
            self.token_ids += verdict.token_ids
            self.logprobs += verdict.logprobs
            return len(verdict.token_ids) - 1
        return None

    def cached(self, length):
        caches, at = self.target.runner.caches, torch.arange(length)
        blocks = [torch.tensor(self.blocks[spec.group])[at // 4] for spec in caches._specs]
        return [x[:, own, :, at % 4] for x, own in zip(caches.buffers, blocks, strict=True)]


@pytest.mark.parametrize("model", MODELS)
def test_random_trees_give_plain_decodings_tokens_logprobs_and_kv(tmp_path, model):
    llm = LLM(**MODELS[model](tmp_path), block_size=4, max_model_len=MAX_LEN, kv_cache_tokens=256)
    target, accepted = llm._target, []
    for seed in range(12):
        generator = random.Random(seed)
        prompt = generator.choices(range(200), k=generator.randint(2, 9))
        sampling = SAMPLINGS[seed % len(SAMPLINGS)]._replace(seed=seed)
        plain, drafted = (Decoding(target, i, prompt, sampling, generator) for i in (0, 1))
        while plain.step() is not None:
            pass
        while right := plain.token_ids[len(drafted.token_ids) :]:
            token_ids, parents = random_tree(
                generator, right[:6], generator.randint(1, 20), VOCAB_SIZE
            )
            accepted.append(
                drafted.step(Draft(1, len(drafted.token_ids), token_ids, parents=parents))
            )
        assert drafted.token_ids[: len(plain.token_ids)] == plain.token_ids
        assert drafted.logprobs == plain.logprobs
        length = len(plain.token_ids) - 1
        assert all(map(torch.equal, drafted.cached(length), plain.cached(length)))
        target.execute(Plan(released=[0, 1]))
    assert set(accepted) >= {0, 1, 2, 3, 4, 5}
