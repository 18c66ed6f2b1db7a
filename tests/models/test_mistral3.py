"""Mistral 3 against transformers: the wrapper, and Ministral 3's scaled queries."""

import json

import pytest

from tests.support.conformance import check_ranks, check_serving
from tests.support.logits import tiny_spec
from tests.support.tiny import save_model
from tests.support.wrappers import wrap

ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "mscale": 1.0}
ROPE |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
MINISTRAL = {"model_type": "ministral3", "rope_parameters": ROPE}
VISION = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2, "image_size": 4}


@pytest.mark.parametrize("beta", [0.5, 0.0])
def test_logits_match_transformers_on_one_to_three_ranks(tmp_path, beta):
    settings = MINISTRAL | {"rope_parameters": ROPE | {"llama_4_scaling_beta": beta}}
    check_ranks(tiny_spec(save_model(tmp_path, **settings)), [1, 2, 3])


def test_speculation_preemption_and_prefix_hits_change_no_bit(tmp_path):
    check_serving(save_model(tmp_path, **MINISTRAL))


@pytest.mark.parametrize(
    ("settings", "inside", "outside"),
    [
        ({"model_type": "mistral"}, None, None),
        (MINISTRAL, True, None),
        (MINISTRAL, None, False),
        ({"model_type": "mistral"}, False, True),
    ],
    ids=["Mistral Small 3.1", "Ministral 3B", "Ministral 8B", "Mistral Small 3.1, saved again"],
)
def test_a_wrapper_is_served_as_text_wherever_it_says_what_is_tied(
    tmp_path, settings, inside, outside
):
    """The wrapper's default is to tie, and transformers writes that even beside an LM head."""
    save_model(tmp_path, **settings, tie_word_embeddings=bool(inside))
    oracle = wrap(tmp_path, "mistral3", VISION)
    config = json.loads((tmp_path / "config.json").read_text())
    for part, value in [(config["text_config"], inside), (config, outside)]:
        del part["tie_word_embeddings"]
        part |= {} if value is None else {"tie_word_embeddings": value}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_ranks(tiny_spec(tmp_path), [1, 2], oracle=oracle)
