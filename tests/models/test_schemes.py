"""What the configs of quantized checkpoints say, and the memory that follows from it."""

import json
from dataclasses import replace

import pytest

from specray.errors import ConfigError
from specray.models.config import read_spec
from specray.models.specs.heads import MtpSpec
from specray.worker.settings import WorkerSettings

W4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = AWQ | {"quant_method": "gptq"}
MLX = {"group_size": 64, "bits": 4}
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}


def compressed(weights=W4, activations=None, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": {"all": group}} | others


@pytest.fixture
def read(tmp_path):
    def read(quantization_config=None, beside=None, **others):
        config = {"model_type": "llama", "quantization_config": quantization_config} | others
        (tmp_path / "config.json").write_text(json.dumps(config))
        if beside is not None:
            (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
        return read_spec(str(tmp_path), tmp_path)

    return read


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        (MLX, "MLX"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "fmt": "float8_e4m3fnuz"}, "e4m3fnuz"),
        (AWQ | {"version": "gemv"}, "awq.*gemv"),
        (AWQ | {"bits": 8}, "awq.*bits 8"),
        (GPTQ | {"bits": 3}, "gptq.*bits 3"),
        (GPTQ | {"dynamic": {".*mlp.*": {"bits": 2}}}, "gptq.*bits 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        ({"quant_algo": "W4A16_AWQ"}, "modelopt.*W4A16_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "Q8"}}}, "Q8"),
        (NVFP4 | {"group_size": 32}, "group_size 32"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(W4 | {"num_bits": 2}), "int2"),
        (compressed(W4 | {"group_size": 24}), "group of 24"),
        (compressed(FP4 | {"group_size": 64}), "group_size 64"),
        # Malformed
        ("awq", "quantization_config must be a JSON object"),
        ({"weights": 4}, "no quant_method"),
        ({"quant_method": "awq"}, "awq.*missing.*bits"),
        (AWQ | {"group_size": "large"}, "Expected `int`.*group_size"),
        (GPTQ | {"group_size": 0}, "0 inputs"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "modelopt"}, "quant_algo is missing"),
        (compressed(config_groups=None), "config_groups is missing"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(read, config, named):
    with pytest.raises(ConfigError, match=named):
        read(config)


def test_quantization_that_is_declared_elsewhere(read):
    assert read(compression_config=compressed()).scheme.format == "int4"
    with pytest.raises(ConfigError, match="MLX"):
        read({"quant_method": "mxfp4"}, quantization=MLX)
    assert read(beside=NVFP4).scheme.format == "nvfp4"
    with pytest.raises(ConfigError, match="INT8_SQ"):
        read(beside={"quant_algo": "INT8_SQ"})


@pytest.mark.parametrize("fmt", ["e4m3", "E4M3", "e4m3fn", "float8_e4m3fn", "torch.float8_e4m3fn"])
def test_the_names_of_e4m3(read, fmt):
    assert read({"quant_method": "FP8", "fmt": fmt}).scheme.format == "fp8"


@pytest.mark.parametrize(
    ("config", "beside", "name", "asked"),
    [
        (AWQ, None, "INT4 (AWQ)", None),
        (compressed(), None, "INT4 (compressed-tensors)", None),
        (compressed(activations=W4 | {"num_bits": 8}), None, "INT4", ": the activations (INT8)"),
        (compressed(FP8, kv_cache_scheme=FP8), None, "FP8", ": the KV cache (FP8)"),
        (compressed(None, kv_cache_scheme=FP8, format="dense"), None, "unquantized", "KV cache"),
        (NVFP4, {"kv_cache_quant_algo": "FP8"}, "NVFP4", "(FP4) and the KV cache (FP8)"),
    ],
)
def test_a_schemes_name_and_what_stays_in_16_bits(read, config, beside, name, asked):
    scheme = read(config, beside).scheme
    assert scheme.name.startswith(name)
    assert asked in scheme.note if asked else not scheme.note


# Sizes at which no part is negligible. Each of the four layers has these many weights:
MOE = {"model_type": "qwen3_moe", "hidden_size": 1024, "num_hidden_layers": 4, "vocab_size": 8192}
MOE |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
MOE |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
ATTENTION, EXPERTS, VOCABULARY = 4 * 1024 * 1024, 8 * 3 * 256 * 1024, 8192 * 1024
MIXED = {"model.language_model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}}
MIXED |= {"lm_head": {"quant_algo": "FP8"}}
BY_LAYER = {
    "a": {"targets": ["Linear"], "weights": FP4},
    "b": {"targets": [r"re:.*layers\.[23]\."], "weights": FP8},
}


def count_bytes(spec, **settings):
    worker = WorkerSettings(spec, "cuda", "auto", 16, 16, 1, 16, 0.9, False, **settings)
    return worker.count_weight_bytes(2)


@pytest.mark.parametrize(
    ("config", "attention", "experts", "lm_head"),  # bits for each weight, on average
    [
        (None, 16, 16, 16),
        ({"quant_method": "fp8"}, 8.25, 8.25, 16),
        ({"quant_method": "mxfp4"}, 16, 4.25, 16),
        (AWQ | {"modules_to_not_convert": ["self_attn", "mlp.gate", "layers.0."]}, 16, 7.1875, 16),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}, "lm_head": True}, 16, 4.25, 4.25),
        (GPTQ | {"desc_act": True}, 4.25, 16, 16),
        (compressed(ignore=["lm_head", "re:.*self_attn.*", "model.layers.0"]), 16, 5, 16),
        (compressed(config_groups=BY_LAYER, format="mixed-precision"), 6.375, 6.375, 4.5),
        (NVFP4 | {"exclude_modules": ["lm_head", "model.layers.*.self_attn*"]}, 16, 4.5, 16),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, 16, 13.125, 8.25),
    ],
)
def test_the_weights_bytes_follow_the_modules_that_are_quantized(
    read, config, attention, experts, lm_head
):
    bits = 4 * (ATTENTION * attention + EXPERTS * experts) + VOCABULARY * (16 + lm_head)
    assert count_bytes(read(config, **MOE)) == pytest.approx(bits / 8)


@pytest.mark.parametrize("is_tied", [False, True])
def test_at_load_the_embedding_stays_and_the_lm_head_gets_eight_bits(read, is_tied):
    bits = 4 * (ATTENTION + EXPERTS) * 5 + VOCABULARY * (16 + 8.25)
    spec = read(**MOE, tie_word_embeddings=is_tied)
    assert count_bytes(spec, quantization="int4") == pytest.approx(bits / 8)


def test_an_mtp_layer_that_the_config_leaves_out_counts_as_floats(read):
    spec = read(NVFP4 | {"exclude_modules": ["model.layers.4*"]}, **MOE)
    spec = replace(spec, mtp_prefixes=("model.layers.4.",), mtp_layer=spec.layers[0])
    head = MtpSpec(spec.name, None, spec, ATTENTION + EXPERTS)
    assert count_bytes(spec, head=head) - count_bytes(spec) == 2 * (ATTENTION + EXPERTS)
