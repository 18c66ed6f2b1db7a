import json

import pytest
import torch
from safetensors.torch import load_file

from specray import LLM, SamplingParams, SpeculationParams
from specray.errors import ConfigError
from specray.prompts import Sample
from specray.train.answers import Teacher
from specray.train.fit import Examples, Student
from tests.support import heads
from tests.support.commands import run
from tests.support.language import make_text, save_fluent_target
from tests.support.tiny import BOS, save_model


def test_heads_trained_from_a_prompt_file_are_accepted(tmp_path):
    target, prompts, output = (tmp_path / name for name in ("target", "prompts.json", "head"))
    save_fluent_target(target)
    (target / "chat_template.jinja").write_text("{{ messages[0].content }}")
    texts = [bytes(make_text(i % 2, i, 4)).decode() for i in range(22)]
    prompts.write_text(json.dumps([{"prompt": text} for text in [*texts, "too long " * 99]]))
    result = run(
        "train-head", target, prompts, "--output", output, "--max-tokens", 16, "--epochs", 60
    )
    assert "Skipped line 1" in result.stderr
    assert result.stdout.count("right on held-out prompts") == 3
    tensors = load_file(output / "medusa_lm_head.safetensors")
    assert {"2.0.linear.weight", "2.0.linear.bias", "2.1.weight"} < tensors.keys()

    sampling, drafts = SamplingParams(temperature=0, max_tokens=17), SpeculationParams(num_tokens=3)
    llm = LLM(target, speculative_model=output, proposers="head")
    (answer,) = llm.generate([make_text(1, 2, 7)], sampling, drafts)
    assert answer.speculation.accepted_tokens > 0.8 * answer.speculation.drafted_tokens > 0


def test_the_teachers_states_are_transformers(tiny, oracle):
    prompt, answers = list(range(200)) * 2, [[1, 2, 3], [9], [7, 7]]
    for answer, states in zip(answers, Teacher(tiny).states(prompt, answers), strict=True):
        expected = heads.hidden_states(oracle, torch.tensor([prompt + answer]))[-1][0, 399:-1]
        torch.testing.assert_close(states, expected.bfloat16())


def test_an_exported_head_computes_what_was_trained(oracle):
    states, lm_head = 3 * torch.randn(20, 48) + 1, oracle.lm_head.weight
    student = Student(Examples.of([states], lm_head), lm_head, 1).eval()
    student.mix.weight.data.normal_(0, 0.1)
    exported = heads.Medusa(oracle)[0]
    exported.load_state_dict(student.export(lm_head))
    torch.testing.assert_close(exported(states), student(states) @ lm_head.T)


def test_nothing_is_overwritten_and_one_prompt_is_too_few(tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("hi\nhi\n")
    with pytest.raises(ConfigError, match="is not empty"):
        run("train-head", tiny, tmp_path / "prompts.txt", "--output", tmp_path)
    with pytest.raises(ConfigError, match="two different prompts"):
        run("train-head", tiny, tmp_path / "prompts.txt", "--output", tmp_path / "head")


def test_a_base_model_is_given_the_plain_text(tmp_path):
    save_model(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    sample = Sample(1, "", [{"role": "user", "content": "hi"}])
    assert Teacher(str(tmp_path)).encode(sample, 8) == [BOS, *b"hi"]
