"""Logits against transformers'."""

import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from specray.config import DEFAULT_DRAFT_MODEL
from specray.models import hub
from specray.models.checkpoint import Checkpoint
from specray.models.config import read_spec
from specray.models.loading import build_model
from specray.models.parallel import Group
from specray.models.specs.heads import MtpSpec
from specray.protocol.caches import PagedCache
from specray_kernels.reference import ReferenceOps
from tests.support.conformance import check_ranks, check_serving
from tests.support.logits import (
    Chunk,
    allocate,
    load_model,
    make_pass,
    tiny_spec,
)
from tests.support.ranks import on_ranks as on_gloo_ranks
from tests.support.tiny import GLM, QWEN3_MOE, save_model

SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
VARIANTS = {
    "llama2": {"num_key_value_heads": 6, "dtype": torch.float16},
    "llama3": {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "dtype": torch.bfloat16},
    "llama, linear rope and biases": {
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "llama, one KV head": {"num_key_value_heads": 1},
    "mistral": {"model_type": "mistral", "sliding_window": 7, "num_key_value_heads": 3},
    "qwen2": {"model_type": "qwen2", "rope_parameters": {"rope_type": "yarn", **SCALED}},
    "qwen2, one sliding layer": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "qwen3 experts": QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3 experts, a dense layer": QWEN3_MOE | {"decoder_sparse_step": 2},
    "glm-4.5": GLM,
    "glm-4.5, expert groups": GLM | {"n_group": 4, "topk_group": 2, "use_qk_norm": False},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches_transformers_on_one_to_four_ranks(tmp_path, variant):
    check_ranks(tiny_spec(save_model(tmp_path, **VARIANTS[variant])), [1, 2, 3, 4])


@pytest.mark.parametrize("variant", ["qwen2, one sliding layer", "glm-4.5"])
def test_speculation_preemption_and_prefix_hits_change_no_bit(tmp_path, variant):
    check_serving(save_model(tmp_path, **VARIANTS[variant]), num_ranks=2)


def test_ranks_that_talk_over_gloo_match_transformers(tiny):
    check_ranks(tiny_spec(tiny), [2, 3, 4], on_ranks=on_gloo_ranks)


@pytest.mark.hub
def test_the_135m_matches_transformers_on_one_to_three_ranks():
    spec = read_spec(DEFAULT_DRAFT_MODEL, hub.fetch_metadata(DEFAULT_DRAFT_MODEL))
    check_ranks(spec, [1, 2, 3], 1e-3)


@pytest.mark.parametrize("variant", ["llama3", "mistral", "qwen3", "glm-4.5"])
def test_the_reference_ops_match_transformers(tmp_path, variant):
    check_ranks(tiny_spec(save_model(tmp_path, **VARIANTS[variant])), [1], ops=ReferenceOps())


def test_each_layer_declares_its_own_cache_for_this_ranks_kv_heads(tmp_path):
    spec = tiny_spec(save_model(tmp_path, **VARIANTS["qwen2, one sliding layer"]))
    expected = PagedCache(2, 1, 8), PagedCache(2, 1, 8, window=5)
    assert load_model(spec, Group(1, 2)).cache_specs == expected


@pytest.mark.parametrize("taps", [(), (1, 0), (2,)])
@pytest.mark.parametrize("rows", [[], [2, 6]])
def test_asking_for_some_rows_changes_neither_them_nor_taps_nor_caches(tiny, taps, rows):
    model, rows = load_model(tiny_spec(tiny)), torch.tensor(rows, dtype=torch.int32)
    token_ids, raggeds = make_pass(model.cache_specs, [Chunk([1, 2, 3], 0), Chunk([4] * 4, 0, 1)])
    caches, other_caches = allocate(model.cache_specs), allocate(model.cache_specs)
    whole = model.forward(token_ids, caches, raggeds, taps)
    expected = whole._replace(last=whole.last[rows], normed=whole.normed[rows])
    states = model.forward(token_ids, other_caches, raggeds, taps, rows)
    assert_close((states, other_caches), (expected, caches), atol=0, rtol=0, equal_nan=True)


def test_specs_unpickle_without_torch_or_transformers(tmp_path):
    spec = tiny_spec(save_model(tmp_path, **GLM))
    program = (
        "import pickle, sys; sys.modules.update(torch=None, transformers=None);"
        "print(pickle.load(sys.stdin.buffer).model.num_parameters)"
    )
    pickled = pickle.dumps(MtpSpec(spec.name, None, spec, 0))
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickled)
    assert int(printed) == spec.num_parameters


def test_a_checkpoint_in_several_files_loads(tmp_path, oracle):
    save_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    oracle.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    check_ranks(tiny_spec(tmp_path), [1])


def test_a_rank_reads_only_its_shard(tiny, oracle):
    class Counting(Checkpoint):
        num_read = 0

        def read(self, *arguments):
            tensor = super().read(*arguments)
            self.num_read += tensor.numel() * (tensor.ndim == 2)
            return tensor

    spec, weights = replace(tiny_spec(tiny), vocab_size=256), Counting(Path(tiny))
    build_model(spec, weights, ReferenceOps(), Group(1, 2), 64)
    whole = sum(each.numel() for each in oracle.parameters() if each.ndim == 2)
    assert weights.num_read == whole // 2 == spec.num_parameters // 2


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(9, 3), (64, 8), (28, 4), (6, 1), (5, 5)])
def test_every_query_head_is_on_one_rank_with_its_kv_head(num_heads, num_kv_heads):
    for size in range(1, num_heads + 1):
        shares = [Group(rank, size).share_heads(num_heads, num_kv_heads) for rank in range(size)]
        assert [head for heads, _ in shares for head in heads] == list(range(num_heads))
        for heads, kv_heads in shares:
            assert {head * num_kv_heads // num_heads for head in heads} == set(kv_heads) != set()
