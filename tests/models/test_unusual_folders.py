"""Folders that differ from the usual ones in ways that do not change the model."""

import json

import pytest

from specray.errors import ConfigError
from specray.models.config import read_spec
from tests.support.conformance import check_ranks
from tests.support.logits import tiny_spec
from tests.support.tiny import GLM, QWEN3_MOE, edit_json, edit_tensors, load_oracle, save_model

FP8 = {"quant_method": "fp8", "weight_block_size": []}
BAD_PATTERN = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
    "ignore": ["re:*.lm_head"],
}


@pytest.mark.parametrize(
    "changes",
    [
        {"quantization": {"enabled": False}},
        {"quantization_config": FP8},
        {"quantization_config": BAD_PATTERN},
        {"topk_method": "greedy"},
    ],
)
def test_keys_without_effect_are_ignored(tmp_path, changes):
    oracle = load_oracle(save_model(tmp_path, **GLM))
    edit_json(tmp_path / "config.json", **changes)
    check_ranks(tiny_spec(tmp_path), [1], oracle=oracle)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"])
def test_a_config_may_name_the_text_model_or_its_wrapper(tmp_path, is_wrapped, name):
    text = {"model_type": "qwen3_5_text", "output_gate_type": "silu"}
    config = {"model_type": "qwen3_5", "text_config": text} if is_wrapped else text
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
    assert read_spec(str(tmp_path), tmp_path).family == "qwen3_5_text"


def test_a_tower_that_is_stored_under_the_text_model_is_left_out(tmp_path):
    oracle = load_oracle(save_model(tmp_path))
    tower = "model.language_model.visual.norm.weight"
    edit_tensors(tmp_path, lambda x: x | {tower: x["model.norm.weight"].clone()})
    check_ranks(tiny_spec(tmp_path), [1], oracle=oracle)


def test_more_experts_for_a_token_than_there_are_is_refused(tmp_path):
    save_model(tmp_path, **QWEN3_MOE | {"num_experts_per_tok": 9})
    with pytest.raises(ConfigError, match="9 of 8 experts"):
        tiny_spec(tmp_path)
