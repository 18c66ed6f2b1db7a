"""What cannot be run rightly is refused, by name."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from specray import LLM
from specray.config import EngineConfig
from specray.errors import ConfigError
from specray.resolve import resolve
from tests.support.tiny import edit_json


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "bloom", "architectures": ["BloomForCausalLM"]}, "BloomForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, r"gate_proj.weight .* \[100, 48\].* \[64, 48\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not account for, such as model.layers.1"),
    ],
)
def test_an_unsupported_config(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ConfigError, match=named):
        LLM(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model.safetensors", "generation_config.json"]
)
def test_a_file_that_was_cut_short(folder, name):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(ConfigError, match=name.removesuffix(".json")):
        LLM(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    with pytest.raises(ConfigError, match=name):
        LLM(folder)


def test_integer_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"lm_head.weight .* I8"):
        LLM(folder)


def test_a_missing_folder(tmp_path):
    with pytest.raises(ConfigError, match="is not a folder"):
        LLM(tmp_path / "nothing")


def test_settings_that_the_model_or_machine_cannot_meet(tiny):
    with pytest.raises(ConfigError, match="at most 512"):
        LLM(tiny, max_model_len=513)
    with pytest.raises(ConfigError, match=r"GiB of memory are missing.*--kv-cache-tokens"):
        LLM(tiny, kv_cache_tokens=10**12)
    with pytest.raises(ConfigError, match="only 6 attention heads"):
        resolve(EngineConfig(model=tiny), has_gpu=False, num_ranks=7)
    with pytest.raises(ConfigError, match="no GPU"):
        resolve(EngineConfig(model=tiny, device="cuda"), has_gpu=False)


def test_weights_larger_than_the_memory(folder):
    edit_json(folder / "config.json", intermediate_size=10**10)
    with pytest.raises(ConfigError, match="GiB are missing"):
        LLM(folder)
