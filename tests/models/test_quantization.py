"""Quantizing at load, and checkpoints that others have quantized."""

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from specray import LLM, SamplingParams, SpeculationParams
from specray.config import DEFAULT_DRAFT_MODEL, EngineConfig
from specray.errors import ConfigError
from specray.resolve import resolve
from specray_kernels.quantized import choose_grouping, quantize
from tests.support.logits import all_logits, load_model, on_thread_ranks, tiny_spec
from tests.support.tiny import GLM, QWEN3_MOE, VOCAB_SIZE, edit_json, load_oracle, save_model

TOKENS = list(range(3, 41))
WIDE = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
FP8, INT8, INT4 = ({"type": t, "num_bits": b} for t, b in [("float", 8), ("int", 8), ("int", 4)])
SCHEMES = {
    "FP8 by tensor": FP8 | {"strategy": "tensor"},
    "FP8 by channel": FP8 | {"strategy": "channel"},
    "FP8 by block": FP8 | {"strategy": "block", "block_structure": [16, 32]},
    "W8A16": INT8 | {"strategy": "channel"},
    "W8A16, asymmetric": INT8 | {"strategy": "group", "group_size": 32, "symmetric": False},
    "W4A16": INT4 | {"strategy": "group", "group_size": 32},
    "W4A16, asymmetric": INT4 | {"strategy": "group", "group_size": 16, "symmetric": False},
}


def check_logits(oracle, folder, tolerance=5e-3, quantization=None):
    spec, expected = tiny_spec(folder), oracle(torch.tensor([TOKENS])).logits[0, :, :VOCAB_SIZE]

    def run(group):
        return all_logits(load_model(spec, group, quantization), TOKENS)

    for size in (1, 2, 3):
        for logits in on_thread_ranks(size, run):
            assert_close(logits, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("variant", [WIDE, GLM], ids=["llama", "glm"])
def test_at_load_any_number_of_ranks_runs_the_same_rounded_weights(tmp_path, format, variant):
    oracle = load_oracle(save_model(tmp_path, **variant))
    for name, weight in oracle.named_parameters():
        if weight.ndim > 1 and not name.endswith(("embed_tokens.weight", "gate.weight")):
            own = "int8" if (name, format) == ("lm_head.weight", "int4") else format
            rounded = quantize(weight.flatten(0, -2), choose_grouping(own, weight.shape[-1]))
            weight.copy_(rounded.dequantize().view_as(weight))
    check_logits(oracle, tmp_path, quantization=format)


def test_the_weights_after_an_outlier_neuron_get_eight_bits_on_every_rank(tmp_path):
    model = load_oracle(save_model(tmp_path))
    model.model.layers[1].mlp.up_proj.weight[99] *= 20
    model.save_pretrained(tmp_path)
    spec = tiny_spec(tmp_path)
    for shard in on_thread_ranks(2, lambda group: load_model(spec, group, "int4")):
        assert [layer.mlp.down.grouping.format for layer in shard.layers] == ["int4", "int8"]


def save_compressed(folder, weights):
    """Returns a model with the weights that the library means."""
    model, oracle = load_oracle(folder), load_oracle(folder)
    group = {"targets": ["Linear"], "weights": weights}
    config = QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            rows, columns = layer.weight_scale.view(len(layer.weight_scale), -1).shape
            tiles = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
            scale = scale.half().float().view_as(layer.weight_scale)  # as from a 16-bit model
            zero = zero.view(scale.shape)
            layer.weight_scale.copy_(scale)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.copy_(zero)
            rounded = fake_quantize(layer.weight, scale, zero, scheme.weights)
            oracle.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return oracle


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_that_compressed_tensors_wrote(tmp_path, scheme):
    oracle = save_compressed(save_model(tmp_path, **WIDE), SCHEMES[scheme])
    assert (tmp_path / "model.safetensors").stat().st_size < 0.6 * 4 * oracle.num_parameters()
    check_logits(oracle, tmp_path)


def test_block_scaled_fp8_with_experts_and_blocks_that_overhang(tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(tmp_path, **QWEN3_MOE)
    floats, stored = {name: x.clone() for name, x in load_file(path).items()}, {}
    for name, weight in floats.items():
        if name.endswith("proj.weight"):
            scales = (torch.rand([-(-size // 32) for size in weight.shape]) + 1) / 300
            spread = scales.kron(torch.ones(32, 32))[: weight.shape[0], : weight.shape[1]]
            codes = (weight / spread).to(torch.float8_e4m3fn)
            stored |= {name: codes, f"{name}_scale_inv": scales}
            weight.copy_(codes.float() * spread)
    save_file(floats, path)
    oracle = load_oracle(tmp_path)
    path.unlink()
    save_file(floats | stored, path)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    check_logits(oracle, tmp_path)
    with pytest.raises(ConfigError, match="quantized already"):
        LLM(tmp_path, quantization="int4")
    edit_json(
        tmp_path / "config.json", quantization_config=scheme | {"weight_block_size": [16, 16]}
    )
    with pytest.raises(ConfigError, match=r"weight_scale_inv .* does not imply"):
        LLM(tmp_path)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_speculation_gives_a_quantized_targets_own_tokens(tmp_path, format):
    folder = save_model(tmp_path, **GLM)
    llm = LLM(folder, speculative_model=folder, quantization=format, num_speculative_tokens=4)
    sampling = SamplingParams(seed=1, max_tokens=60, ignore_eos=True, logprobs=1)
    (plain,) = llm.generate("hi", sampling, SpeculationParams(enabled=False))
    _, drafted = llm.generate(["another", "hi"], sampling)
    assert drafted.logprobs == plain.logprobs
    assert drafted.speculation.accepted_tokens > 10


@pytest.mark.hub
def test_a_draft_model_is_int8_by_default_on_a_cpu_only():
    def formats(has_gpu, **settings):
        name = DEFAULT_DRAFT_MODEL
        resolved, _ = resolve(EngineConfig(model=name, speculative_model=name, **settings), has_gpu)
        return resolved.target.quantization, resolved.draft.quantization

    assert formats(False) == (None, "int8")
    assert formats(True, quantization="fp8") == ("fp8", None)
    assert formats(False, quantization="int4", speculative_quantization="none") == ("int4", None)
