"""The families with latent attention, against transformers."""

import json
import random
from functools import cache

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from specray import LLM, SamplingParams, SpeculationParams
from specray.errors import ConfigError
from specray.models.config import parse_spec
from specray.models.loading import build_model
from specray.models.parallel import Group
from specray.models.specs.model import Source
from specray.protocol.caches import PagedCache
from specray.protocol.drafts import Draft
from specray.protocol.jobs import Sampling
from specray.synthetic.models import RandomWeights
from specray_kernels.reference import ReferenceOps
from tests.models.test_heads import check_logits as check_head_logits
from tests.support.conformance import check_ranks, check_serving
from tests.support.deepseek import GLM5, V3, V32, DeepseekMtp, Glm5Mtp
from tests.support.heads import save_random_pair
from tests.support.language import make_text, save_trained_pair
from tests.support.logits import MAX_LEN, all_logits, load_model, on_thread_ranks, tiny_spec
from tests.support.tiny import VOCAB_SIZE, edit_json, load_oracle, save_model
from tests.support.trees import random_tree
from tests.worker.test_trees import Decoding

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0}
YARN |= {"original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
VARIANTS = {
    "v3": V3 | {"rope_parameters": YARN, "rms_norm_eps": 0.01},
    "v3, no query latent": V3 | {"q_lora_rank": None, "attention_bias": True},
    "v3, rope in halves": V3
    | {"rope_interleave": False, "rope_parameters": YARN | {"mscale_all_dim": 0.7}},
    "v3.2": V32 | {"rope_parameters": YARN, "attention_bias": True, "n_shared_experts": 2},
    "glm-4.7-flash": V3 | {"model_type": "glm4_moe_lite", "mlp_layer_types": ["sparse", "dense"]},
    "glm-5": GLM5 | {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A variant's folder, which must not be changed."""
    return cache(lambda variant: save_model(tmp_path_factory.mktemp("mla"), **VARIANTS[variant]))


def read_tensors(folder):
    return {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers_on_ranks_with_equal_and_unequal_shares(saved, variant):
    check_ranks(tiny_spec(saved(variant)), [1, 2, 3, 4])


@pytest.mark.parametrize("variant", ["v3", "v3.2", "glm-5"])
def test_speculation_preemption_and_prefix_hits_change_no_bit(saved, variant):
    check_serving(saved(variant), num_ranks=2 if variant == "v3.2" else 1)


@pytest.mark.parametrize("variant", ["v3", "glm-5"])
def test_a_tree_leaves_plain_decodings_tokens_logprobs_and_cache(saved, variant):
    target = LLM(saved(variant), block_size=4, max_model_len=48, kv_cache_tokens=256)._target
    generator, accepted = random.Random(0), set()
    plain, drafted = (
        Decoding(target, i, [1, 2, 3], Sampling(logprobs=2), generator) for i in (0, 1)
    )
    while plain.step() is not None:
        pass
    while right := plain.token_ids[len(drafted.token_ids) :]:
        token_ids, parents = random_tree(generator, right[:4], 20, VOCAB_SIZE)
        accepted.add(drafted.step(Draft(1, len(drafted.token_ids), token_ids, parents=parents)))
    assert accepted >= {0, 1, 3}
    assert drafted.token_ids[:48] == plain.token_ids
    assert drafted.logprobs == plain.logprobs
    assert all(map(torch.equal, drafted.cached(47), plain.cached(47)))


def test_a_layer_caches_only_its_latent_its_rotated_key_and_any_indexers_key(saved):
    model = load_model(tiny_spec(saved("glm-5")), Group(1, 2))
    assert model.cache_specs == (PagedCache(1, 1, 36 + 8 + 14), PagedCache(1, 1, 36 + 8)) * 2


@pytest.mark.parametrize("variant", ["v3, no query latent", "glm-5"])
def test_the_spec_counts_the_parameters_of_the_attentions_matrices(saved, variant):
    layers = load_oracle(saved(variant)).model.layers
    for spec, layer in zip(tiny_spec(saved(variant)).layers, layers, strict=True):
        expected = sum(x.numel() for x in layer.self_attn.parameters() if x.ndim == 2)
        assert spec.mixer.count_parameters(48) == expected


def test_the_config_can_say_how_the_indexers_rope_pairs_values(tmp_path):
    oracle = load_oracle(save_model(tmp_path, **V32))
    as_glm = {"model_type": "glm_moe_dsa", "architectures": None}
    edit_json(tmp_path / "config.json", **as_glm, indexer_rope_interleave=False)
    check_ranks(tiny_spec(tmp_path), [1], oracle=oracle)


def test_a_head_dim_in_the_config_does_not_change_the_rope():
    raw = {"model_type": "deepseek_v3", "rope_scaling": YARN}
    specs = [parse_spec(Source("", None), raw | extra) for extra in ({}, {"head_dim": 192})]
    assert specs[0] == specs[1]


@pytest.mark.parametrize(("settings", "scale_fmt"), [(V3, None), (V32, "ue8m0")])
def test_block_fp8_whose_last_blocks_are_partial(tmp_path, settings, scale_fmt):
    """Blocks of 32 also cut through heads, through ranks' shards, and through the rotated key."""
    save_model(tmp_path, **settings | {"kv_lora_rank": 28})
    floats, stored, kept = read_tensors(tmp_path), {}, ("mlp.gate.", "weights_proj")
    for name, weight in floats.items():
        if weight.ndim == 2 and "layers" in name and not any(each in name for each in kept):
            scales = (3 * torch.rand([-(-size // 32) for size in weight.shape]) + 1) / 300
            scales = scales.log2().ceil().exp2() if scale_fmt else scales
            spread = scales.kron(torch.ones(32, 32))[: weight.shape[0], : weight.shape[1]]
            codes = (weight / spread).to(torch.float8_e4m3fn)
            stored |= {name: codes, f"{name}_scale_inv": scales}
            weight.copy_(codes.float() * spread)
    save_file(floats, tmp_path / "model.safetensors")
    oracle = load_oracle(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    save_file(floats | stored, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": scale_fmt}
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    check_ranks(tiny_spec(tmp_path), [1, 2, 3], oracle=oracle)


def test_kimi_k25_as_published_with_a_tower_and_int4_experts(tmp_path):
    save_model(tmp_path, **V3 | {"hidden_size": 64, "n_group": 1, "topk_group": 1})
    floats, stored = read_tensors(tmp_path), {}
    for name, weight in floats.items():
        if ".experts." not in name:
            stored[name] = weight
            continue
        groups = weight.unflatten(1, (-1, 32))
        scales = (groups.abs().amax(2, keepdim=True) / 7).bfloat16()
        codes = (groups / scales).round()
        groups.copy_(codes * scales)
        stored[f"{name}_packed"] = pack_to_int32(codes.flatten(1).to(torch.int8), 4).contiguous()
        stored[f"{name}_scale"] = scales[..., 0]
        stored[f"{name}_shape"] = torch.tensor(weight.shape, dtype=torch.int32)
    save_file(floats, tmp_path / "model.safetensors")
    oracle = load_oracle(tmp_path)

    stored = {f"language_model.{name}": tensor for name, tensor in stored.items()}
    for name in ("vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight"):
        stored[name] = torch.zeros(4, 4)
    (tmp_path / "model.safetensors").unlink()
    save_file(stored, tmp_path / "model.safetensors")
    int4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    scheme["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": int4}}
    text = json.loads((tmp_path / "config.json").read_text())
    text |= {"model_type": "kimi_k2", "num_nextn_predict_layers": 0, "quantization_config": scheme}
    wrapper = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(wrapper | {"text_config": text}))
    spec = tiny_spec(tmp_path)
    assert (spec.scheme.format, spec.mtp_prefixes) == ("int4", ())
    check_ranks(spec, [1, 2], 5e-3, oracle=oracle)


def test_quantized_at_load_any_number_of_ranks_gives_the_same_logits(saved):
    spec, tokens = tiny_spec(saved("v3.2")), list(range(3, 41))
    exact = all_logits(load_model(spec), tokens)
    alone, sharded = (
        on_thread_ranks(size, lambda group: all_logits(load_model(spec, group, "fp8"), tokens))[0]
        for size in (1, 3)
    )
    assert_close(sharded, alone, atol=1e-4, rtol=0)
    assert 1e-3 < (alone - exact).abs().median() < exact.std() / 4


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa"])
def test_a_layer_of_the_published_size_builds_on_the_meta_device(model_type):
    """transformers' defaults are those sizes. The first layer is dense."""
    spec = parse_spec(Source("", None), {"model_type": model_type, "num_hidden_layers": 1})
    ops = ReferenceOps("meta", torch.bfloat16)
    weights = RandomWeights(ops.device, torch.bfloat16)
    (declared,) = build_model(spec, weights, ops, Group(1, 8), MAX_LEN).cache_specs
    assert declared.head_dim == (576 if model_type == "deepseek_v3" else 576 + 128)


@pytest.mark.parametrize("kind", [DeepseekMtp, Glm5Mtp])
def test_the_mtp_layer_matches_transformers_across_rejections(tmp_path, kind):
    check_head_logits(*save_random_pair(tmp_path, kind), [1, 2])


@pytest.mark.parametrize("kind", [DeepseekMtp, Glm5Mtp])
def test_the_mtp_layer_drafts_well_and_changes_no_bit(tmp_path, kind):
    llm = LLM(**save_trained_pair(tmp_path, kind), block_size=4, max_num_batched_tokens=20)
    prompts = [make_text(i % 2, i, 3 + 2 * i) for i in range(5)]
    greedy = SamplingParams(temperature=0, max_tokens=12, logprobs=0)
    answers = llm.generate(prompts, greedy, SpeculationParams(num_tokens=3, proposers="head"))
    plain = llm.generate(prompts, greedy, SpeculationParams(enabled=False), cache_salt="cold")
    assert [(x.token_ids, x.logprobs) for x in answers] == [
        (x.token_ids, x.logprobs) for x in plain
    ]
    stats = [answer.speculation for answer in answers]
    assert sum(x.accepted_tokens for x in stats) > 0.8 * sum(x.drafted_tokens for x in stats)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ({"topk_method": "greedy"}, "topk_method 'greedy'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ({"n_group": 3}, "n_group 3"),
        ({"n_group": 256, "topk_group": 8}, "n_group 256"),
        ({"n_group": 4, "topk_group": 5}, "topk_group 5"),
        ({"n_group": 64, "topk_group": 1}, "topk_group 1"),
        ({"is_causal": False}, "is_causal"),
        ({"index_head_dim": 32}, "index_head_dim 32"),
        ({"index_topk_pattern": "SFFF"}, "the first 'full'"),
        ({"index_topk_pattern": "FS"}, "an entry for each layer"),
        ({"indexer_types": ["full", "pooled"] * 2}, "pooled"),
    ],
)
def test_what_would_run_wrongly_is_refused_from_the_config(changes, named):
    with pytest.raises(ConfigError, match=named):
        parse_spec(
            Source("", None), {"model_type": "glm_moe_dsa", "num_hidden_layers": 4} | changes
        )
