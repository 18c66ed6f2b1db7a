"""Checkpoints in each published format, against transformers on the widened weights."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specray.errors import ConfigError
from specray.models.checkpoint import Checkpoint
from specray.models.schemes import read_scheme
from specray_kernels import select_ops
from specray_kernels.quantized import Quantized, join
from tests.support import published
from tests.support.conformance import check_ranks
from tests.support.logits import load_model, tiny_spec
from tests.support.tiny import QWEN3_MOE, edit_json, edit_tensors, load_oracle, save_model

# A dense layer and one with experts. Three ranks split every matrix inside a group.
SIZES = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 160, "moe_intermediate_size": 64}
MODEL = QWEN3_MOE | SIZES | {"num_experts": 4, "mlp_only_layers": [0]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


def modelopt(algorithm, **others):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **others}}


def modelopt_blocks(outputs, inputs):
    stored, weight = published.fp8(outputs, inputs, (128, 128))
    return stored | {"weight_scale": stored["weight_scale"][:, None, :, None]}, weight


FORMATS = {  # the kernels' format, the writer and the config
    "ModelOpt NVFP4": ("nvfp4", published.modelopt_nvfp4, modelopt("NVFP4", group_size=16)),
    "ModelOpt FP8": ("fp8", published.fp8, modelopt("FP8", kv_cache_quant_algo="FP8")),
    "ModelOpt FP8 by block": ("fp8", modelopt_blocks, modelopt("fp8_pb_wo")),
    "ModelOpt MXFP8": (
        "fp8",
        partial(published.fp8, tile=(1, 32), dtype=torch.uint8),
        modelopt("MXFP8"),
    ),
    "compressed NVFP4": (
        "nvfp4",
        published.compressed_nvfp4,
        compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16),
    ),
    "compressed MXFP4": (
        "mxfp4",
        published.compressed_mxfp4,
        compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32),
    ),
    "compressed actorder": (
        "int4",
        published.compressed_actorder,
        compressed("pack-quantized", num_bits=4, group_size=32, actorder="group"),
    ),
    "Ministral's FP8": (
        "fp8",
        partial(
            published.fp8, name="weight_scale_inv", dtype=torch.bfloat16, spare="activation_scale"
        ),
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "FP8 with E8M0 scales": (
        "fp8",
        partial(published.fp8, tile=(64, 64), name="weight_scale_inv", dtype=torch.float8_e8m0fnu),
        {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [64, 64]},
    ),
    "AWQ": ("int4", published.awq, AWQ),
    "GPTQ": ("int4", published.gptq, GPTQ),
    "GPTQ v2 by channel": (
        "int4",
        partial(published.gptq, version=2, group_size=-1),
        GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1},
    ),
    "GPTQ 8 bits": ("int8", partial(published.gptq, bits=8), GPTQ | {"bits": 8}),
    "GPTQ desc_act": (
        "int4",
        partial(published.gptq, group_size=64, desc_act=True),
        GPTQ | {"desc_act": True, "group_size": 64},
    ),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("floats"), **MODEL)


@pytest.fixture
def folder(original, tmp_path):
    torch.manual_seed(0)
    return shutil.copytree(original, tmp_path / "model")


def publish(folder, config, choose_writer):
    """Returns transformers' model with the widened weights."""
    stored, widened = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if writer := choose_writer(module):
            tensors, widened[name] = writer(*weight.shape)
            stored |= {f"{module}.{end}": x for end, x in tensors.items()}
    edit_tensors(folder, lambda tensors: tensors | widened)
    oracle = load_oracle(folder)
    edit_tensors(folder, lambda tensors: {x: tensors[x] for x in tensors.keys() - widened} | stored)
    if "producer" in config:
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        edit_json(folder / "config.json", quantization_config=config)
    return oracle


def projections(writer):
    return lambda module: module.endswith("_proj") and writer


def check(folder, oracle):
    """Returns how many of a rank's matrices reached the kernels in each format."""
    ops, formats = select_ops(torch.device("cpu"), torch.float32, 1), []
    pack = ops.pack

    def record(weight, bias=None):
        formats.append(weight.grouping.format if isinstance(weight, Quantized) else None)
        return pack(weight, bias)

    ops.pack = record
    check_ranks(tiny_spec(folder), (1, 2, 3), 5e-3, ops, oracle=oracle)
    return {format: formats.count(format) / 6 for format in formats}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_widened_models_logits_and_stays_packed(folder, name):
    format, writer, config = FORMATS[name]
    oracle = publish(folder, config, projections(writer))
    # The embedding, the router and the LM head are floats.
    assert check(folder, oracle) == {format: 8, None: 3}


def test_mixed_precision_with_a_quantized_lm_head_and_scales_for_the_kv_cache(folder):
    def choose_writer(module):
        if module == "lm_head" or ".experts." in module:
            return published.modelopt_nvfp4
        return module.endswith("_proj") and "layers.0.self_attn" in module and published.fp8

    algorithms = {"lm_head": "W4A16_NVFP4", "model.layers.1.mlp.experts": "NVFP4"}
    algorithms["model.layers.0.self_attn"] = "FP8"
    layers = {name: {"quant_algo": each} for name, each in algorithms.items()}
    oracle = publish(folder, modelopt("MIXED_PRECISION", quantized_layers=layers), choose_writer)
    scales = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.rand(()) for x in "kv"}
    edit_tensors(folder, lambda tensors: tensors | scales)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert check(folder, oracle) == {"nvfp4": 3, "fp8": 2, None: 6}


def test_gptq_with_other_bits_and_groups_for_some_modules(folder):
    def choose_writer(module):
        changes = {"bits": 8, "group_size": 16} if ".layers.1." in module else {}
        return module.endswith("_proj") and partial(published.gptq, **changes)

    config = GPTQ | {"dynamic": {r"+:.*\.1\..*": {"bits": 8, "group_size": 16}}}
    assert check(folder, publish(folder, config, choose_writer)) == {"int4": 4, "int8": 4, None: 3}


@pytest.mark.parametrize("tile", [(32, 32), None], ids=["by block", "by half"])
def test_stacks_of_fp8_experts(folder, tile):
    writer = partial(published.fp8, tile=tile, name="weight_scale_inv", spare="activation_scale")
    config = {"quant_method": "fp8", "weight_block_size": tile}
    oracle = publish(folder, config, lambda module: ".experts." in module and writer)

    def stack(tensors):
        def take(end, *parts):
            names = [[f"{experts}.{i}.{x}_proj.{end}" for x in parts] for i in range(4)]
            return torch.stack([torch.vstack([tensors.pop(x) for x in each]) for each in names])

        experts = "model.layers.1.mlp.experts"
        for name, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            tensors[f"{experts}.{name}"] = take("weight", *parts)
            tensors[f"{experts}.{name}_scale_inv"] = take("weight_scale_inv", *parts)
            tensors[f"{experts}.{name}_activation_scale"] = take("activation_scale", *parts)
        return tensors

    edit_tensors(folder, stack)
    assert check(folder, oracle) == {"fp8": 2, None: 9}


def open_tensors(folder, tensors, config):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    return Checkpoint(folder, "float32", config and read_scheme(config.get("quantization", config)))


PARTS = [(range(48), range(192)), (range(3, 21), range(37, 101)), (range(47, 48), range(191, 192))]


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_and_columns_of_a_matrix(tmp_path, name):
    _, writer, config = FORMATS[name]
    stored, weight = writer(48, 192)
    weights = open_tensors(tmp_path, {f"x.{end}": x for end, x in stored.items()}, config)
    for rows, columns in PARTS:
        part = weights.matrix("x", (48, 192), rows, columns)
        assert_close(part.dequantize(), weight[rows][:, columns], atol=0, rtol=1e-6)


def test_any_rows_and_columns_of_gpt_oss_experts(tmp_path):
    blocks, scales = (
        published.random_bytes(3, 48, 6, 16),
        torch.randint(110, 130, (3, 48, 6)).byte(),
    )
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[2].T
    tensors = {"x_blocks": blocks, "x_scales": scales}
    weights = open_tensors(tmp_path, tensors, {"quant_method": "mxfp4"})
    for rows, columns in PARTS:
        part = weights.expert("x", 2, (3, 48, 192), True, rows, columns)
        assert part.dequantize().equal(expected[rows][:, columns])


def test_a_stack_of_fp8_experts_with_the_inputs_first(tmp_path):
    stored, weight = published.fp8(48, 192, (32, 64))
    tensors = {"x": stored["weight"].T[None], "x_scale_inv": stored["weight_scale"].T[None]}
    weights = open_tensors(
        tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [32, 64]}
    )
    for rows, columns in PARTS:
        part = weights.expert("x", 0, (1, 48, 192), True, rows, columns)
        assert part.dequantize().equal(weight[rows][:, columns])


def test_a_ranks_share_of_scattered_groups_is_not_filled_up_to_their_whole_size(tmp_path):
    stored, _ = published.gptq(8, 4096, group_size=128, desc_act=True)
    tensors = {f"x.{end}": x for end, x in stored.items()}
    weights = open_tensors(tmp_path, tensors, GPTQ | {"group_size": 128})
    whole, quarter = (weights.matrix("x", (8, 4096), range(8), range(n)) for n in (4096, 1024))
    assert whole.num_inputs == 4096
    assert quarter.num_inputs < 2048


def test_large_experts_that_cannot_stay_packed_are_widened_with_a_warning(tmp_path):
    stored, weight = published.gptq(1024, 1024, desc_act=True)
    tensors = {f"{x}.{end}": each.clone() for x in "ab" for end, each in stored.items()}
    tensors["b.g_idx"] = tensors["b.g_idx"].flip(0)
    weights = open_tensors(tmp_path, tensors, GPTQ)
    experts = [weights.matrix(x, (1024, 1024), range(1024), range(1024)) for x in "ab"]
    with pytest.warns(UserWarning, match="desc_act.* held as floats"):
        assert join(experts, torch.stack)[0].equal(weight)


@pytest.mark.parametrize(
    ("name", "end", "change", "named"),
    [
        ("AWQ", "scales", lambda x: x[1:], r"scales .* does not imply"),
        ("AWQ", "qzeros", lambda x: x[:, 1:], r"qzeros .* implies"),
        ("GPTQ", "qweight", lambda x: x[1:], r"qweight .* implies"),
        ("GPTQ", "g_idx", lambda x: x + 1, r"g_idx .* no scale"),
        ("GPTQ", "bias", lambda x: x + 1, r"does not account for.*up_proj.bias"),
        ("ModelOpt NVFP4", "weight_scale_2", lambda x: x.repeat(2), "one finite number"),
        ("compressed NVFP4", "weight_global_scale", lambda x: 0 * x, "must not be 0"),
    ],
)
def test_tensors_that_do_not_fit_their_format(folder, name, end, change, named):
    _, writer, config = FORMATS[name]
    publish(folder, config, lambda module: module.startswith("model.layers.0.mlp") and writer)
    changed = f"model.layers.0.mlp.up_proj.{end}"
    edit_tensors(folder, lambda tensors: tensors | {changed: change(tensors[changed])})
    with pytest.raises(ConfigError, match=named):
        load_model(tiny_spec(folder))


def test_quantized_tensors_that_no_config_declares(folder):
    publish(folder, {}, projections(published.gptq))
    with pytest.raises(ConfigError, match=r"GPTQ or AWQ, but config.json has no quantization_"):
        load_model(tiny_spec(folder))
