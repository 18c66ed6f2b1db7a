"""gpt-oss against transformers."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specray.errors import ConfigError
from specray_kernels.reference import ReferenceOps
from tests.support.conformance import check_ranks, check_serving
from tests.support.logits import tiny_spec
from tests.support.published import random_bytes
from tests.support.requantize import requantize
from tests.support.tiny import edit_json, load_oracle, save_model

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
SETTINGS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 20}
SETTINGS |= {"sliding_window": 6, "rope_parameters": YARN | {"truncate": False}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its biases are wide enough for the activation's limit of 7 to matter."""
    folder = save_model(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss", **SETTINGS)
    model = load_oracle(folder)
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj_bias *= 20
        layer.mlp.experts.down_proj /= 10
        layer.self_attn.sinks *= 10
    model.save_pretrained(folder)
    return folder


def test_logits_match_transformers_on_one_to_three_ranks(folder):
    check_ranks(tiny_spec(folder), [1, 2, 3])
    check_ranks(tiny_spec(folder), [1], ops=ReferenceOps())


def test_mxfp4_experts_also_where_ranks_split_a_block(tmp_path):
    def make(name, tensor):
        if not name.endswith("_proj"):
            return None
        count, num_inputs, num_outputs = tensor.shape
        blocks = random_bytes(count, num_outputs, num_inputs // 32, 16)
        scales = torch.randint(120, 123, blocks.shape[:-1]).byte()
        widened = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, widened

    save_model(tmp_path, "gpt_oss", **SETTINGS | {"hidden_size": 64, "intermediate_size": 96})
    oracle = requantize(tmp_path, {"quant_method": "mxfp4"}, make)
    check_ranks(tiny_spec(tmp_path), [1, 2, 3], oracle=oracle)


def test_speculation_preemption_and_prefix_hits_change_no_bit(folder):
    check_serving(folder)


@pytest.mark.parametrize("key", ["swiglu_limit", "swiglu_alpha"])
def test_another_activation_is_refused(tmp_path, key):
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss"}')
    edit_json(tmp_path / "config.json", **{key: 2.0})
    with pytest.raises(ConfigError, match=f"{key} 2.0"):
        tiny_spec(tmp_path)
