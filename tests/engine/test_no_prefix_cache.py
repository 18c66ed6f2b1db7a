import pytest

from specray import LLM, SamplingParams
from tests.support import recurrent
from tests.support.scripted import all_free


@pytest.fixture(params=["attention", "recurrent"])
def model(request, tiny, tmp_path, monkeypatch):
    if request.param == "attention":
        return tiny
    recurrent.register(monkeypatch)
    return recurrent.save_recurrent_model(tmp_path, hybrid=True)


@pytest.mark.parametrize("is_on", [True, False])
def test_a_repeated_prompt_is_found_only_with_the_prefix_cache_on(model, is_on):
    llm = LLM(model, block_size=4, enable_prefix_caching=is_on)
    sampling = SamplingParams(max_tokens=9, temperature=0, n=2)
    first, second = (llm.generate("aaaabbbb.", sampling) for _ in range(2))
    assert second[0].usage.cached_tokens == (8 if is_on else 0)
    assert [each.token_ids for each in first + second] == [first[0].token_ids] * 4
    assert all_free(llm._engine.scheduler.cache)
