import io
import json
import subprocess
import sys

import pytest

from specray.cli import main
from specray.config import EngineConfig
from specray.resolve import resolve
from tests.support.commands import run
from tests.support.mock_hub import mock_hub
from tests.support.tiny import GLM, save_model, save_tokenizer

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
SMALL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}


@pytest.fixture
def configs(tmp_path):
    def save(name="target", **changes):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(LLAMA_70B | changes))
        return tmp_path / name

    return save


def inspect(*arguments):
    facts = json.loads(run("inspect", *arguments, "--json").stdout)
    assert (facts["version"], facts["servable"]) == (1, True)
    return facts


def refuse(*arguments):
    """The message that `main` exits with, and what it has printed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["specray", "inspect", *map(str, arguments)])
        patch.setattr(sys, "stdout", printed := io.StringIO())
        with pytest.raises(SystemExit) as ending:
            main()
    return ending.value.code, printed.getvalue()


def test_a_config_alone_is_enough_and_ray_is_not_imported(configs):
    code = "import sys; sys.modules['ray'] = None; from specray.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", code, "inspect", configs()], text=True)
    for expected in ("llama, native", "bfloat16, about 141.1 GB", "327.7 kB a token", "2 of 80 GB"):
        assert expected in printed
    assert "Not checked  the tokenizer" in printed


def test_the_gpus_hold_the_weights_the_cache_and_room_to_work(configs):
    """Of 141.1 GB and 8,192 tokens of 41 kB for each KV head, in 90% of 23.5 or 84.8 GB.

    A rank takes about 4 GB to work in, and 2.2 GB with 64 requests.
    """
    folder = configs()
    assert inspect(folder)["gpus"]["needed"] == {"24": 9, "80": 2, "141": 2}
    assert inspect(folder, "--max-num-seqs", 64)["gpus"]["needed"]["24"] == 8
    assert inspect(folder, "--quantization", "int4")["gpus"]["needed"]["80"] == 1
    assert inspect(folder, "--max-model-len", 131072)["gpus"]["needed"]["24"] == 12
    assert inspect(folder, "--tensor-parallel-size", 4)["cache"]["bytes_per_token"] == 81920
    assert inspect(folder, "--kv-cache-dtype", "fp8")["cache"]["bytes_per_token"] == 163840
    few_heads = configs("few", num_attention_heads=4, num_key_value_heads=4, head_dim=128)
    assert inspect(few_heads)["gpus"]["needed"]["24"] is None


def test_windows_count_apart(configs):
    layer_types = ["sliding_attention"] * 60 + ["full_attention"] * 20
    windows = {"use_sliding_window": True, "sliding_window": 512, "layer_types": layer_types}
    cache = inspect(configs(model_type="qwen2", **windows))["cache"]
    assert cache["bytes_per_token"] == 20 * 4096
    assert cache["windows"] == [{"tokens": 512, "bytes_per_token": 60 * 4096}]


def test_a_draft_model_takes_room_and_must_have_the_targets_tokens(configs):
    target, draft = configs(), configs("draft", **SMALL)
    facts = inspect(target, "--speculative-model", draft, "--max-model-len", 32768)
    assert facts["speculative_model"]["kind"] == "draft model"
    assert facts["gpus"]["needed"]["24"] == 10
    assert "151936" in refuse(target, "--speculative-model", configs("qwen", vocab_size=151936))[0]
    save_tokenizer(target)
    save_tokenizer(draft, swap="ab")
    assert "token 97 is 'a'" in refuse(target, "--speculative-model", draft)[0]


def test_a_head_must_be_made_for_the_target(configs):
    target, head = configs(), {"draft_vocab_size": 32000, "num_hidden_layers": 1}
    facts = inspect(target, "--speculative-model", configs("head", **head))
    assert facts["speculative_model"]["kind"] == "eagle"
    foreign = configs("foreign", **head, vocab_size=151936)
    assert "151936 tokens" in refuse(target, "--speculative-model", foreign)[0]
    narrow = configs("narrow", **head, hidden_size=4096)
    assert "hidden size of 4096" in refuse(target, "--speculative-model", narrow)[0]


def test_an_fp8_cache_is_refused_for_latent_attention(configs):
    folder = configs(model_type="deepseek_v3", num_key_value_heads=64)
    assert inspect(folder)["native"]
    assert "caches latents" in refuse(folder, "--kv-cache-dtype", "fp8")[0]


def test_an_mtp_layer_is_reported_unless_the_weights_lack_it(configs, tmp_path):
    with_mtp = GLM | {"num_nextn_predict_layers": 1}
    assert inspect(configs(**with_mtp))["own_drafter"]["kind"] == "mtp"
    assert inspect(save_model(tmp_path / "tuned", **with_mtp))["own_drafter"] is None


@pytest.mark.parametrize(
    ("source", "tools", "reasoning"),
    [
        ("{{ messages }}", ("hermes", True), None),
        ('<think><tool_call>{"name": ', ("hermes", True), ("think", True)),
        ("ipython", ("llama3", True), None),
        ("<tool_call><function=f><parameter=p>", ("qwen3_coder", True), None),
        ("<tool_call>f<arg_key>", ("glm", True), None),
        ("<|channel|>analysis", ("harmony", True), ("harmony", True)),
        ("{{ tools }}", ("unknown", False), None),
    ],
)
def test_a_templates_formats_are_named(configs, source, tools, reasoning):
    folder = configs()
    (folder / "chat_template.jinja").write_text(source)
    found = [each and tuple(each.values()) for each in inspect(folder)["template"].values()]
    assert found == [tools, reasoning]


def test_it_says_when_tools_go_into_the_system_prompt(tiny):
    assert "in the system prompt" in run("inspect", tiny).stdout
    assert inspect(tiny, "--chat-template", "{{ tools }}{{ messages }}")["notes"] == []


def test_the_template_and_the_parsers_can_be_given_as_for_serve(configs):
    folder, given = configs(), ("--chat-template", "<think>{{ tools }}")
    assert inspect(folder)["template"] is None
    assert inspect(folder, *given)["template"]["reasoning"]["name"] == "think"
    facts = inspect(folder, *given, "--tool-call-parser", "kimi_k2", "--reasoning-parser", "none")
    assert facts["template"] == {"tools": {"name": "kimi", "parsed": True}, "reasoning": None}
    assert "must be one of" in refuse(folder, "--tool-call-parser", "kimmy")[0]


def test_of_several_templates_the_one_for_tools_is_described(configs):
    named = {"default": "{{ messages }}", "tool_use": "{{ tools }}[TOOL_CALLS]"}
    listed = [{"name": name, "template": source} for name, source in named.items()]
    (folder := configs()).joinpath("tokenizer_config.json").write_text(
        json.dumps({"chat_template": listed})
    )
    facts = inspect(folder)
    assert (facts["template"]["tools"]["name"], facts["notes"]) == ("mistral", [])


def test_a_model_of_no_family_has_one_rank_and_start_up_says_so(configs, tiny, caplog):
    folder = configs(model_type="gemma2", **SMALL | {"vocab_size": 256})
    facts = inspect(folder)
    assert (facts["family"], facts["native"]) == ("gemma2", False)
    assert "one rank only" in refuse(folder, "--tensor-parallel-size", 2)[0]
    resolve(EngineConfig(model=folder, tokenizer=tiny), has_gpu=False)
    (line,) = facts["notes"]
    assert "through transformers" in line
    assert line in caplog.messages


def test_a_refusal_is_given_as_json_too_and_holds_no_escapes(configs):
    message, printed = refuse(configs(model_type="\x1b[2J\nnew"), "--json")
    assert message.isprintable()
    assert json.loads(printed).keys() == {"version", "servable", "model", "reason"}
    assert json.loads(printed)["servable"] is False


def test_text_from_the_files_stays_text(configs):
    assert r"[red]\x1b[2J" in run("inspect", configs("[red]\x1b[2J")).stdout


def test_a_whole_model_must_have_a_tokenizer(configs, tiny):
    folder = configs()
    (folder / "model.safetensors").touch()
    assert "has no tokenizer.json" in refuse(folder)[0]
    assert inspect(folder, "--tokenizer", tiny)["template"]


def test_of_a_hub_name_no_weights_are_fetched(tiny, tmp_path):
    with mock_hub(tmp_path / "cache") as hub:
        commit = hub.push("org/target", tiny, "v1")
        facts = inspect("org/target", "--revision", "v1", "--download-dir", tmp_path / "own")
    assert (facts["revision"], facts["weights"]["format"]) == (commit, "float32")
    assert {path.suffix for path in tmp_path.glob("own/*/snapshots/*/*")} == {".json", ".jinja"}
