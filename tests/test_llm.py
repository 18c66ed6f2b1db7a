import shutil
import subprocess
import sys

import pytest

from specray import LLM, SamplingParams, SpecrayError, SpeculationParams
from tests.support.tiny import edit_json


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def test_it_generates_without_importing_ray(tiny):
    program = (
        "import sys, specray;"
        f"llm = specray.LLM({tiny!r}, speculative_model={tiny!r});"
        "answer, = llm.generate('hi', specray.SamplingParams(max_tokens=9, ignore_eos=True));"
        "print(len(answer.token_ids), 'ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "9 False\n"


def test_one_prompt_of_any_kind_needs_no_list_around_it(llm):
    sampling = SamplingParams(max_tokens=3, temperature=0)
    for prompt in ("hi", [1, 2], [{"role": "user", "content": "hi"}]):
        assert llm.generate(prompt, sampling)[0].text == llm.generate([prompt], sampling)[0].text


def test_unset_sampling_comes_from_the_models_generation_config(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", top_k=1)
    llm = LLM(folder)
    default, greedy, free = (
        llm.generate("hi", SamplingParams(max_tokens=20, seed=0, **more))[0].token_ids
        for more in ({}, {"temperature": 0}, {"top_k": 0})
    )
    assert default == greedy != free


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (([[]],), "empty"),
        (([[1, 250]],), "250 is no token id"),
        (([[1, 2.0]],), "2.0 is no token id"),
        (("a\ud800",), "lone surrogate"),
        (("a", SamplingParams(logit_bias={999: 1})), "logit_bias: 999"),
        (("a", SamplingParams(stop_token_ids=[999])), "stop_token_ids: 999"),
        (("a", None, SpeculationParams(proposers=["draft"])), "does not run draft"),
    ],
)
def test_a_bad_request_is_named(llm, arguments, named):
    with pytest.raises(SpecrayError, match=named):
        llm.generate(*arguments)
