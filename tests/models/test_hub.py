"""Which files are downloaded, of which commit, and to where."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from specray import LLM, SamplingParams
from specray.errors import ConfigError
from tests.support.commands import run
from tests.support.in_process import InProcessServer
from tests.support.mock_hub import mock_hub
from tests.support.server import Server
from tests.support.tiny import BOS, edit_json, greedy, load_oracle, save_model, save_tokenizer

PROMPT = [BOS, *b"hi"]


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Its weights differ from `tiny`'s, and its tokenizer has h and i the other way round."""
    return save_model(tmp_path_factory.mktemp("other"), seed=1, swap="hi")


def answer(llm):
    sampling = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    return llm.generate(PROMPT, sampling)[0].token_ids


def fetched(hub):
    return {(repo, commit) for repo, commit, _ in hub.downloads}


def test_the_revision_is_the_targets_only(hub, tiny, tiny_draft, other, oracle):
    hub.push("org/target", other)
    old, draft = hub.push("org/target", tiny, "v1"), hub.push("org/draft", tiny_draft)
    llm = LLM("org/target", revision="v1", speculative_model="org/draft")
    assert answer(llm) == greedy(oracle, PROMPT, 6)
    assert fetched(hub) == {("org/target", old), ("org/draft", draft)}
    with pytest.raises(ConfigError, match="revision 'v2'"):
        LLM("org/target", revision="v2")
    with pytest.raises(ConfigError, match="is a folder"):
        LLM(tiny, revision="v1")


def test_a_branch_that_moves_during_start_up_is_not_followed(hub, tiny, other, oracle):
    settings = {"model": "org/target", "speculative_model": "org/draft", "tokenizer": "org/words"}
    first = {(repo, hub.push(repo, tiny)) for repo in settings.values()}
    hub.after_lookup = lambda repo: hub.push(repo, other)
    assert answer(LLM(**settings)) == greedy(oracle, PROMPT, 6)
    assert fetched(hub) == first
    assert not any(repo == "org/words" and "safetensors" in path for repo, _, path in hub.downloads)


def test_the_download_dir_holds_everything_and_serves_offline(
    hub, tiny, tiny_draft, oracle, tmp_path, monkeypatch
):
    hub.push("org/target", tiny, "v1")
    hub.push("org/draft", tiny_draft)
    monkeypatch.chdir(tmp_path)
    settings = {"revision": "v1", "speculative_model": "org/draft", "download_dir": Path("own")}
    LLM("org/target", **settings)
    assert len(list(tmp_path.glob("own/*/snapshots/*/model.safetensors"))) == 2
    assert not (tmp_path / "cache").exists()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.after_lookup = lambda repo: hub.downloads.add(repo)
    hub.downloads.clear()
    assert answer(LLM("org/target", **settings)) == greedy(oracle, PROMPT, 6)
    with pytest.raises(ConfigError, match="did not deliver"):
        LLM("org/target", revision="v1")
    assert not hub.downloads


def test_the_gateway_uses_the_given_tokenizer(hub, tiny, tmp_path):
    save_tokenizer(tmp_path / "words", swap="hi")
    hub.push("org/words", tmp_path / "words")
    with InProcessServer(model=tiny, tokenizer="org/words") as server:
        assert server.http.post("/tokenize", json={"prompt": "hi"}).json()["tokens"][1:] == [*b"ih"]


def test_advice_is_about_the_given_revision(hub, tiny, tmp_path):
    hub.push("org/target", tiny, "v1")
    (tmp_path / "prompts.txt").write_text("hi\n")
    flags = ["--model", "org/target", "--revision", "v1", "--max-tokens", 4]
    run("advise", tmp_path / "prompts.txt", *flags, "--output", tmp_path / "out")
    assert json.loads((tmp_path / "out.json").read_text())["config"]["revision"] == "v1"


def test_exactly_the_shards_of_the_index_are_downloaded(hub, tiny, oracle, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    shards, tensors = (
        ["mtp.safetensors", "a/b[1].safetensors"],
        load_file(folder / "model.safetensors"),
    )
    weight_map = {name: shards[i % 2] for i, name in enumerate(tensors)}
    (folder / "a").mkdir()
    for shard in shards:
        save_file(
            {name: x for name, x in tensors.items() if weight_map[name] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for spare in ("consolidated.safetensors", "a/b1.safetensors", "modeling.py"):
        (folder / spare).write_text("spare")
    hub.push("org/target", folder)
    assert answer(LLM("org/target")) == greedy(oracle, PROMPT, 6)
    paths = {path for _, _, path in hub.downloads}
    assert {path for path in paths if not path.endswith((".json", ".jinja"))} == set(shards)


@pytest.mark.parametrize("shard", ["../model/model.safetensors", "{}/model.safetensors"])
def test_an_index_cannot_name_a_file_outside_its_folder(tiny, tmp_path, shard):
    folder = shutil.copytree(tiny, tmp_path / "model")
    index = {"weight_map": {"lm_head.weight": shard.format(tiny)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ConfigError, match="outside its folder"):
        LLM(folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("config.json", {"hidden_size": "wide"}), ("generation_config.json", {"top_p": 7})],
)
def test_a_refusal_comes_before_the_weights_are_downloaded(hub, tiny, tmp_path, name, changes):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / name, **changes)
    hub.push("org/target", folder)
    with pytest.raises(ConfigError, match=min(changes)):
        LLM("org/target")
    assert "model.safetensors" not in {path for _, _, path in hub.downloads}


@pytest.mark.ray
def test_every_process_of_a_server_loads_the_commit_of_its_start(
    hub, tiny, other, tmp_path, monkeypatch
):
    first = {(repo, hub.push(repo, tiny)) for repo in ("org/target", "org/draft", "org/words")}
    hub.after_lookup = lambda repo: hub.push(repo, other)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    flags = ["--speculative-model", "org/draft", "--tokenizer", "org/words"]
    with Server(tmp_path, "org/target", *flags, "--download-dir", "own") as server:
        body = {"prompt": "hi", "temperature": 0, "max_tokens": 6, "ignore_eos": True}
        (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
        expected = greedy(load_oracle(tiny), PROMPT, 6)
        assert (
            choice["text"]
            == server.http.post("/detokenize", json={"tokens": expected}).json()["prompt"]
        )
    assert fetched(hub) == first
    assert not list(server.home.rglob("snapshots"))
