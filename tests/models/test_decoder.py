"""Logits against transformers'."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from specray.config import DEFAULT_DRAFT_MODEL
from specray.models.checkpoint import Checkpoint
from specray.models.decoder import Decoder
from specray.models.loader import ShardLoader
from specray.models.parallel import Group
from specray.worker.loading import load_runner
from specray.worker.runner import Runner
from specray_kernels.reference import ReferenceOps
from tests.support.logits import all_logits, settings_for
from tests.support.ranks import on_ranks
from tests.support.tiny import GLM, QWEN3_MOE, load_oracle, save_model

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
    "glm-4.5, teams of experts": GLM | {"n_group": 4, "topk_group": 2, "use_qk_norm": False},
}


def check_ranks(name, sizes, tolerance):
    settings = settings_for(name)
    vocab_size = settings.model.vocab_size
    tokens = torch.randint(vocab_size, (38,), generator=torch.Generator().manual_seed(0)).tolist()
    expected = load_oracle(name)(torch.tensor([tokens])).logits[0, :, :vocab_size]

    def run(group):
        return all_logits(load_runner(settings, group, 2), tokens)

    for size in sizes:
        for logits in on_ranks(size, run):
            assert_close(logits, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches_transformers_on_one_to_four_ranks(tmp_path, variant):
    check_ranks(save_model(tmp_path, **VARIANTS[variant]), [1, 2, 3, 4], 1e-4)


@pytest.mark.hub
def test_the_135m_matches_transformers_on_one_to_three_ranks():
    check_ranks(DEFAULT_DRAFT_MODEL, [1, 2, 3], 1e-3)


@pytest.mark.parametrize("variant", ["llama3", "mistral", "qwen3", "glm-4.5"])
def test_the_reference_ops_match_transformers(tmp_path, variant):
    settings, tokens = settings_for(save_model(tmp_path, **VARIANTS[variant])), list(range(38))
    model = Decoder(ShardLoader(settings.model, Checkpoint(tmp_path), ReferenceOps(), Group(), 64))
    expected = load_oracle(tmp_path)(torch.tensor([tokens])).logits[0, :, : model.spec.vocab_size]
    assert_close(all_logits(Runner(model, settings), tokens), expected, atol=1e-4, rtol=0)


def test_a_checkpoint_in_several_files_loads(tmp_path, oracle):
    save_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    oracle.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    check_ranks(str(tmp_path), [1], 1e-4)


def test_a_rank_reads_only_its_shard(tiny):
    class Counting(Checkpoint):
        num_read = 0

        def read(self, *arguments):
            tensor = super().read(*arguments)
            self.num_read += tensor.numel() * (tensor.ndim == 2)
            return tensor

    spec, weights = replace(settings_for(tiny).model, vocab_size=256), Counting(Path(tiny))
    Decoder(ShardLoader(spec, weights, ReferenceOps(), Group(1, 2), 64))
    whole = sum(each.numel() for each in load_oracle(tiny).parameters() if each.ndim == 2)
    assert weights.num_read == whole // 2 == spec.num_parameters // 2


@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(9, 3), (64, 8), (28, 4), (6, 1), (5, 5)])
def test_every_head_is_on_one_rank_together_with_its_kv_head(num_heads, num_kv_heads):
    for size in range(1, num_heads + 1):
        shares = [Group(rank, size).share_heads(num_heads, num_kv_heads) for rank in range(size)]
        assert [head for heads, _ in shares for head in heads] == list(range(num_heads))
        for heads, kv_heads in shares:
            assert {head * num_kv_heads // num_heads for head in heads} == set(kv_heads) != set()
