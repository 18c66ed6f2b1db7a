"""MiniMax-M2 against transformers."""

import json

import pytest

from specray.errors import ConfigError
from tests.support.conformance import check_ranks, check_serving
from tests.support.logits import tiny_spec
from tests.support.requantize import store_as_fp8
from tests.support.tiny import edit_json, save_model

SETTINGS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 20}
SETTINGS |= {"model_type": "minimax_m2", "head_dim": 16, "rotary_dim": 8}


def test_logits_match_transformers_also_where_ranks_share_a_kv_head(tmp_path):
    save_model(tmp_path, **SETTINGS)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=5e6)  # as published
    spec = tiny_spec(tmp_path)
    assert len(spec.layers[0].mixer.rope.frequencies) == 4
    check_ranks(spec, [1, 2, 3, 4])


def test_block_fp8(tmp_path):
    save_model(tmp_path, **SETTINGS)
    oracle = store_as_fp8(tmp_path, ("_proj", "w1", "w2", "w3"))
    check_ranks(tiny_spec(tmp_path), [1, 3], oracle=oracle)


def test_speculation_preemption_and_prefix_hits_change_no_bit(tmp_path):
    check_serving(save_model(tmp_path, **SETTINGS), num_ranks=2)


@pytest.mark.parametrize(
    "change",
    [
        {"attn_type_list": [0, 1]},
        {"qk_norm_type": "per_head"},
        {"scoring_func": "softmax"},
        {"shared_intermediate_size": 64},
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS | change))
    with pytest.raises(ConfigError, match=min(change)):
        tiny_spec(tmp_path)
