"""Which tensors a checkpoint's names stand for, and what it costs to find them."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from specray.models import tensor_files
from specray.models.checkpoint import Checkpoint
from specray.models.tensor_files import peek_names
from tests.support.conformance import check_ranks
from tests.support.logits import load_model, on_thread_ranks, tiny_spec
from tests.support.tiny import edit_json, edit_tensors

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def differ_in_one_row(tensors):
    head = tensors[TABLE].clone()
    head[200] += 1  # only the last rank has this row
    return tensors | {HEAD: head}


@pytest.mark.parametrize(
    ("edit", "is_one_matrix"),
    [
        (differ_in_one_row, False),
        (lambda tensors: tensors | {HEAD: tensors[TABLE].clone()}, True),
        (lambda tensors: {name: x for name, x in tensors.items() if name != TABLE}, True),
    ],
    ids=["different", "a copy", "alone"],
)
def test_a_tied_model_that_stores_an_lm_head(tiny, tmp_path, edit, is_one_matrix):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, edit)
    spec = tiny_spec(folder)
    check_ranks(spec, (1, 3))
    for model in on_thread_ranks(2, lambda group: load_model(spec, group)):
        assert (model.lm_head is model._embedding) == is_one_matrix


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3", "gemma4", "mistral3", "kimi_k25"])
def test_a_wrappers_tensors_get_the_text_models_names(tmp_path, model_type):
    small = {"text_config": {"num_hidden_layers": 1}, "vision_config": {"num_hidden_layers": 1}}
    if model_type == "mistral3":
        small["vision_config"]["model_type"] = "pixtral"
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **small))
    expected = {HEAD, *model.model.language_model.state_dict(prefix="model.")}
    for names in model.state_dict(), revert_weight_conversion(model, model.state_dict()):
        save_file({name: torch.zeros(1) for name in names}, tmp_path / "model.safetensors")
        assert set(peek_names(tmp_path)) == expected


def test_a_file_is_opened_again_only_after_much_has_been_read(tmp_path, monkeypatch):
    opened, open_file = [], tensor_files.safe_open
    monkeypatch.setattr(
        tensor_files, "safe_open", lambda *a, **k: opened.append(a) or open_file(*a, **k)
    )

    def count_openings(num_tensors, size):
        tensors = {str(i): torch.full((size,), float(i)) for i in range(num_tensors)}
        (folder := tmp_path / str(size)).mkdir()
        save_file(tensors, folder / "model.safetensors")
        weights = Checkpoint(folder, "float32")
        opened.clear()
        found = {name: weights.read(name, (size,)) for name in tensors}
        assert all(found[name].equal(tensors[name]) for name in tensors)
        return len(opened)

    assert count_openings(1000, 16) == 1
    assert count_openings(3, 1 << 18) == 3  # so that the pages of the earlier ones are let go
