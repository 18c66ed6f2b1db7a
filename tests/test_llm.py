import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from specray import LLM, SamplingParams, SpecrayError, SpeculationParams, assembly
from specray.config import DEFAULT_DRAFT_MODEL
from tests.support.costs import roofline
from tests.support.ranks import sharded_llm
from tests.support.tiny import edit_json, load_oracle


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


@pytest.mark.hub
def test_the_360m_on_two_ranks_drafted_by_the_135m_gives_transformers_tokens(monkeypatch):
    target = "HuggingFaceTB/SmolLM2-360M-Instruct"
    questions = ["Write a Python function that reverses a list.", "Why is the sky blue?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    monkeypatch.setattr(assembly, "profile_ranks", lambda *_: roofline())
    monkeypatch.setattr(assembly, "profile_draft_model", lambda *_: roofline().draft)
    settings = {"speculative_model": DEFAULT_DRAFT_MODEL, "num_speculative_tokens": 4}
    with sharded_llm(2, target, **settings) as llm:
        answers = llm.generate(chats, SamplingParams(temperature=0, max_tokens=48))

    tokenizer, oracle = AutoTokenizer.from_pretrained(target), load_oracle(target)
    for chat, answer in zip(chats, answers, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        # One pass checks a greedy answer: each token must be the best after those before it.
        logits = oracle(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        assert answer.token_ids == logits.argmax(-1).tolist()
        assert tokenizer.eos_token_id not in answer.token_ids[:-1]
        assert len(answer.token_ids) == 48 or answer.token_ids[-1] == tokenizer.eos_token_id
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        assert answer.speculation.accepted_tokens > 15


def test_torch_has_one_thread_during_a_step_and_its_own_number_after(tiny, monkeypatch):
    llm, seen = LLM(tiny), set()
    model, before = llm._target.runner.model, torch.get_num_threads()
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda x: seen.add(torch.get_num_threads()) or logits(x))
    torch.set_num_threads(3)
    llm.generate([[1, 2]], SamplingParams(max_tokens=2))
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert (seen, after) == ({1}, 3)
