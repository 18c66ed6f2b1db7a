"""Gemma 3 and 4 against transformers."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText

from specray.config import EngineConfig
from specray.errors import ConfigError
from specray.models.config import parse_spec
from specray.models.specs.model import Source
from specray.resolve import resolve
from specray_kernels.reference import ReferenceOps
from tests.support.conformance import check_ranks, check_serving
from tests.support.gemma import (
    GEMMA3,
    LIKE_12B,
    LIKE_26B,
    LIKE_31B,
    LIKE_E2B,
    save_gemma,
    with_rope,
)
from tests.support.heads import hidden_states
from tests.support.logits import Chunk, all_logits, allocate, load_model, make_pass, tiny_spec
from tests.support.tiny import edit_tensors, load_oracle

VARIANTS = {
    "gemma 3": GEMMA3,
    "gemma 3, untied and capped": GEMMA3
    | {"tie_word_embeddings": False, "final_logit_softcapping": 3.0, "attention_bias": True},
    "12B": LIKE_12B,
    "31B": LIKE_31B | {"attention_bias": True},
    "26B-A4B": LIKE_26B,
    "E2B": LIKE_E2B,
    "everything at once": LIKE_26B | LIKE_E2B | {"attention_bias": True, "rms_norm_eps": 0.1},
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def e2b(tmp_path_factory):
    return save_gemma(tmp_path_factory.mktemp("e2b"), **LIKE_E2B)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_on_one_to_three_ranks_and_the_count_of_parameters(tmp_path, variant):
    spec = tiny_spec(save_gemma(tmp_path, **VARIANTS[variant]))
    oracle = load_oracle(tmp_path)
    check_ranks(spec, [1, 2, 3], oracle=oracle)
    matrices = (x for name, x in oracle.named_parameters() if x.ndim > 1 and "router" not in name)
    assert replace(spec, vocab_size=256).num_parameters == sum(x.numel() for x in matrices)


@pytest.mark.parametrize(("variant", "num_ranks"), [("gemma 3", 1), ("26B-A4B", 2), ("E2B", 1)])
def test_speculation_preemption_and_prefix_hits_change_no_bit(tmp_path, variant, num_ranks):
    check_serving(save_gemma(tmp_path, **VARIANTS[variant]), num_ranks=num_ranks)


def test_in_bfloat16_the_scales_of_embeddings_are_rounded(tmp_path):
    spec = tiny_spec(save_gemma(tmp_path, **LIKE_E2B, dtype=torch.bfloat16))
    oracle = load_oracle(tmp_path)
    for table in (oracle.model.embed_tokens, oracle.model.embed_tokens_per_layer):
        table.embed_scale = table.embed_scale.bfloat16()
    check_ranks(spec, [1], oracle=oracle)


def test_float16_activations_are_refused_and_bfloat16_ones_work(e2b):
    spec, tokens = tiny_spec(e2b), list(range(30))
    with pytest.raises(ConfigError, match="overflow in float16; use --dtype bfloat16"):
        resolve(EngineConfig(model=str(e2b), dtype="float16"), has_gpu=True)
    assert resolve(EngineConfig(model=str(e2b)), has_gpu=True)[0].target.dtype == "bfloat16"
    model = load_model(spec, ops=ReferenceOps("cpu", torch.bfloat16))
    expected = load_oracle(e2b)(torch.tensor([tokens])).logits[0, :, : spec.vocab_size]
    assert (all_logits(model, tokens) - expected).abs().mean() < 0.05


@pytest.mark.parametrize(
    ("settings", "wrapper", "prefix"),
    [
        (GEMMA3, {"model_type": "gemma3", "mm_tokens_per_image": 4}, "language_model.model."),
        (LIKE_26B, {"model_type": "gemma4", "audio_config": TOWER}, "model.language_model."),
    ],
)
def test_a_wrapper_with_towers_is_served_as_text(tmp_path, settings, wrapper, prefix):
    text = load_oracle(save_gemma(tmp_path, **settings))
    config = AutoConfig.for_model(text_config=text.config, vision_config=TOWER, **wrapper)
    whole = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    stored = (tmp_path / "model.safetensors").read_bytes()
    assert f'"{prefix}norm.weight"'.encode() in stored
    assert b"vision_tower" in stored
    check_ranks(tiny_spec(tmp_path), [1, 2], oracle=whole)


def test_experts_may_be_stored_one_by_one(tmp_path):
    """Quantizers store them so."""

    def unstack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            prefix, _, kind = name.rpartition(".")
            parts = kind.removesuffix("_proj").split("_")
            for index, expert in enumerate(tensors.pop(name)):
                for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                    tensors[f"{prefix}.{index}.{part}_proj.weight"] = weight
        return tensors

    oracle = load_oracle(save_gemma(tmp_path, **LIKE_26B))
    edit_tensors(tmp_path, unstack)
    check_ranks(tiny_spec(tmp_path), [2], oracle=oracle)


def test_layers_that_share_kv_may_keep_their_unused_weights(tmp_path):
    def add_unused(tensors):
        return tensors | {
            f"model.layers.{shared}.self_attn.{x}.weight": -tensors[
                f"model.layers.{own}.self_attn.{x}.weight"
            ]
            for own, shared in [(3, 4), (2, 5)]
            for x in ("k_proj", "v_proj", "k_norm")
        }

    save_gemma(tmp_path, **LIKE_E2B)
    edit_tensors(tmp_path, add_unused)
    check_ranks(tiny_spec(tmp_path), [2])


def test_taps_are_the_inputs_of_layers(e2b):
    model, tokens = load_model(tiny_spec(e2b)), list(range(12))
    token_ids, raggeds = make_pass(model.cache_specs, [Chunk(tokens, 0)])
    states = model.forward(token_ids, allocate(model.cache_specs), raggeds, tuple(range(7)))
    expected = hidden_states(load_oracle(e2b), torch.tensor([tokens]))
    assert_close(
        torch.stack([*states.tapped, states.normed]), torch.cat(expected), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("taps", [(), (3, 0), (4,)])
@pytest.mark.parametrize("rows", [[], [8], [8, 11, 12], [12, 0, *[0] * 11]])
def test_asking_for_some_rows_changes_neither_them_nor_taps_nor_caches(e2b, taps, rows):
    model, rows = load_model(tiny_spec(e2b)), torch.tensor(rows, dtype=torch.int32)
    chunks = [Chunk(list(range(9)), 0), Chunk([4, 5, 6, 7], 0, 1, parents=(-1, -1))]
    token_ids, raggeds = make_pass(model.cache_specs, chunks)
    caches, other_caches = allocate(model.cache_specs), allocate(model.cache_specs)
    whole = model.forward(token_ids, caches, raggeds, taps)
    expected = whole._replace(last=whole.last[rows], normed=whole.normed[rows])
    states = model.forward(token_ids, other_caches, raggeds, taps, rows)
    assert_close((states, other_caches), (expected, caches), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ({"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"sliding_window": 0}, "sliding_window must be positive"),
        ({"num_kv_shared_layers": 6}, "num_kv_shared_layers 6"),
        ({"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input 200"),
        ({"enable_moe_block": True}, "needs num_experts"),
        ({"num_attention_heads": 3}, "cannot share 2 KV heads"),
        (with_rope(rope_type="dynamic", factor=2.0, rope_theta=1e6), "rope_type 'dynamic'"),
        (
            with_rope(rope_type="linear", factor=2.0, rope_theta=1e6, partial_rotary_factor=0.5),
            "does not fit a head_dim of 16",
        ),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(e2b, changes, named):
    raw = json.loads(Path(e2b, "config.json").read_text())
    with pytest.raises(ConfigError, match=named):
        parse_spec(Source("gemma", None), raw | changes)
