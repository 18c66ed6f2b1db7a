import pytest
import torch

from specray import LLM, SamplingParams
from tests.support.tiny import VOCAB_SIZE

PROMPT = list(b"a prompt that takes several chunks")


@pytest.mark.parametrize("max_tokens", [0, 9])
def test_echo_scores_the_prompt_as_transformers_does_even_if_it_is_cached(tiny, oracle, max_tokens):
    llm = LLM(
        tiny,
        speculative_model=tiny,
        max_num_batched_tokens=11,
        block_size=4,
        num_speculative_tokens=2,
    )
    (before,) = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=9, ignore_eos=True))
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=1, ignore_eos=True)
    _, answer = llm.generate([[7, 8, 9], PROMPT], sampling, echo=True)

    assert answer.token_ids == before.token_ids[:max_tokens]
    assert answer.text == bytes(PROMPT).decode() + (before.text if max_tokens else "")
    tokens = torch.tensor([PROMPT + answer.token_ids])
    expected = oracle(tokens).logits[0, :-1, :VOCAB_SIZE].log_softmax(1).gather(1, tokens.T[1:])
    first, *rest = (entry.logprob for entry in answer.logprobs)
    assert first is None
    assert rest == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
