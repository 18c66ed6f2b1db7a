"""Command lines and config files of `vllm serve`."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from specray.cli.serve import read_settings
from specray.cli.vllm.table import RULES
from specray.cli.vllm.translation import RENAMED
from specray.config import CommandConfig, EngineConfig
from specray.errors import ConfigError
from specray.resolve import resolve
from tests.support.in_process import InProcessServer
from tests.support.tiny import edit_json


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("SPECRAY_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def read(line):
    """The settings, and the flags that are said to change nothing."""
    settings, notes = read_settings(shlex.split(line))
    return settings, [note.partition(" changes nothing here: ")[0] for note in notes]


LINES = {
    "NousResearch/Meta-Llama-3-8B-Instruct --dtype auto --api-key token-abc123": (
        {"api_key": "token-abc123"},
        [],
    ),
    """Qwen/Qwen3-8B --host 0.0.0.0 --port=8080 -tp 2 --dtype half --max-model-len 4k --seed 42
    --gpu_memory_utilization 0.85 --served-model-name qwen gpt-4o --trust-remote-code""": (
        {"host": "0.0.0.0", "port": 8080, "tensor_parallel_size": 2, "dtype": "float16"}
        | {"max_model_len": 4000, "seed": 42, "gpu_memory_utilization": 0.85}
        | {"served_model_name": ("qwen", "gpt-4o")},
        ["--trust-remote-code"],
    ),
    """Qwen/Qwen3-Coder-30B-A3B-Instruct --enable-auto-tool-choice --tool-call-parser qwen3_coder
    --max-model-len 32K --enable-expert-parallel -dp 2 --enable-prefix-caching --swap-space 16""": (
        {"tool_call_parser": "qwen3_coder", "max_model_len": 32768, "num_replicas": 2},
        ["--enable-auto-tool-choice", "--enable-expert-parallel", "--swap-space"],
    ),
    """meta-llama/Llama-3.1-8B-Instruct --no-enable-prefix-caching --speculative-config
    '{"method": "eagle3", "model": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
      "num_speculative_tokens": 3, "draft_tensor_parallel_size": 1}'""": (
        {"enable_prefix_caching": False, "proposers": ("head",), "num_speculative_tokens": 3}
        | {"speculative_model": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"},
        ["--speculative-config.draft_tensor_parallel_size"],
    ),
    """facebook/opt-6.7b --speculative_config.method ngram -sc.num_speculative_tokens=5
    --speculative-config.prompt_lookup_max 4 --disable-log-requests""": (
        {"proposers": ("lookup",), "num_speculative_tokens": 5, "log_requests": False},
        ["--speculative-config.prompt_lookup_max"],
    ),
    """Qwen/Qwen3-Next-80B-A3B-Instruct --tensor-parallel-size 4 -pp 1 --max-model-len -1
    -sc '{"method":"qwen3_next_mtp","num_speculative_tokens":2}' --no-enable-chunked-prefill""": (
        {"tensor_parallel_size": 4, "proposers": ("head",), "num_speculative_tokens": 2},
        ["--pipeline-parallel-size", "--enable-chunked-prefill"],
    ),
    """Qwen/Qwen2.5-72B-Instruct-AWQ --quantization awq --kv-cache-dtype fp8_e4m3 --enforce-eager
    --max-num-batched-tokens 8K --max-num-seqs 64 --generation-config vllm -O3""": (
        {"kv_cache_dtype": "fp8", "enforce_eager": True, "max_num_batched_tokens": 8192}
        | {"max_num_seqs": 64, "generation_config": "vllm"},
        ["--quantization", "--optimization-level"],
    ),
    """mistralai/Mistral-Small-3.2-24B-Instruct-2506 --tokenizer_mode mistral
    --config_format mistral --load_format mistral --tool-call-parser mistral
    --limit_mm_per_prompt '{"image":10}' --tensor-parallel 2""": (
        {"tool_call_parser": "mistral", "tensor_parallel_size": 2},
        ["--tokenizer-mode", "--config-format", "--load-format", "--limit-mm-per-prompt"],
    ),
    """Qwen/Qwen3-32B --enable-reasoning --reasoning-parser deepseek_r1 --max-model-len auto
    --override-generation-config '{"temperature": 0.6}' --override-generation-config.top_k 20
    --default-chat-template-kwargs '{"enable_thinking": false}'""": (
        {"reasoning_parser": "deepseek_r1"}
        | {"override_generation_config": {"temperature": 0.6, "top_k": 20}}
        | {"default_chat_template_kwargs": {"enable_thinking": False}},
        ["--enable-reasoning"],
    ),
    """Qwen/Qwen3-14B -q fp8 --speculative-config
    '{"model": "Qwen/Qwen3-0.6B", "method": "draft_model", "quantization": "fp8"}'""": (
        {"quantization": "fp8", "speculative_quantization": "fp8", "proposers": ("draft",)}
        | {"speculative_model": "Qwen/Qwen3-0.6B"},
        [],
    ),
    """openai/gpt-oss-20b --async-scheduling --cudagraph-capture-sizes 1 2 4 -cc.mode=3
    --otlp-traces-endpoint grpc://localhost:4317 --enable-log-requests --allowed-origins '["*"]'
    --allowed-methods '["*"]' --ssl-certfile a.pem --ssl-keyfile b.pem --shutdown-timeout 30""": (
        {"otlp_traces_endpoint": "grpc://localhost:4317", "allowed_origins": ("*",)}
        | {"ssl_certfile": "a.pem", "ssl_keyfile": "b.pem", "drain_timeout_s": 30},
        [
            *("--async-scheduling", "--cudagraph-capture-sizes"),
            *("--allowed-methods", "--compilation-config"),
        ],
    ),
    "facebook/opt-6.7b --speculative-model [ngram] --num-speculative-tokens 5 --no-enable-lora": (
        {"proposers": ("lookup",), "num_speculative_tokens": 5},
        ["--enable-lora"],
    ),
    """zai-org/GLM-4.5-Air -sc '{"method": "mtp", "model": "zai-org/GLM-4.5-Air"}'
    --structured-outputs-config.reasoning_parser glm45""": (
        {"proposers": ("head",), "reasoning_parser": "glm45"},
        [],
    ),
}


@pytest.mark.parametrize("line", LINES, ids=[line.split()[0] for line in LINES])
def test_a_line_of_vllm_gives_these_settings_and_no_others(line):
    settings, idle_flags = LINES[line]
    assert read(line) == (CommandConfig(model=line.split()[0], **settings), idle_flags)


@pytest.mark.parametrize(
    "line",
    [
        "--model m --served-model-name a --api-key k",
        "--served-model-name a --api-key=k --model=m",
        "--api-key k --served-model-name a m",
        "--served-model-name a --api-key k m",
        "--served-model-name a --api-key k --trust-remote-code m",
        "--served-model-name a --api-key k --swap-space 4 m",
        "--served-model-name a --api-key k --port 8000 -- m",
    ],
)
def test_the_model_may_stand_anywhere(line):
    assert read(line)[0] == CommandConfig(model="m", served_model_name="a", api_key="k")


@pytest.mark.parametrize("key", ["-a_b", "--a_b", "a_b.c=d", "123"])
def test_a_key_is_taken_as_it_is(key):
    assert read(f"m --api-key {key}")[0].api_key.get_secret_value() == key


def test_naming_the_format_that_a_checkpoint_has_changes_nothing(tiny, tmp_path, caplog):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    resolved, _ = resolve(EngineConfig(model=folder, quantization="fp8"), has_gpu=False)
    assert resolved.target.quantization is None
    assert "quantization changes nothing here" in caplog.text


def test_the_key_in_vllms_variable_is_the_last_resort(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert read("m")[0].api_key.get_secret_value() == "theirs"
    monkeypatch.setenv("SPECRAY_API_KEY", "ours")
    assert read("m")[0].api_key.get_secret_value() == "ours"


def test_a_server_from_such_a_line_answers_to_each_name_with_its_defaults(tiny):
    settings, _ = read(
        f"{tiny} --served-model-name a b --no-enable-prefix-caching --block-size 4 "
        "--override-generation-config.max_new_tokens 3"
    )
    with InProcessServer(**settings.model_dump(exclude_unset=True)) as server:
        listed = server.http.get("/v1/models").json()["data"]
        body = {"prompt": "the same prompt", "ignore_eos": True}
        a, b, c = (server.http.post("/v1/completions", json=body | {"model": m}) for m in "abc")
    assert [model["id"] for model in listed] == ["a", "b"]
    assert (a.status_code, b.status_code, c.status_code) == (200, 200, 404)
    usage = b.json()["usage"]
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (3, 0)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("-pp 2", "--pipeline-parallel-size is not supported: .* use --tensor-parallel-size"),
        ("--enable-lora --lora-modules a=b c=d", "--enable-lora is not supported: .* merge"),
        ("--cpu-offload-gb 0.5", "--cpu-offload-gb is not supported"),
        ("--load-format dummy", "--load-format is not supported"),
        ("--hf-overrides.rope_parameters.factor 4", "--hf-overrides is not supported: .* edit"),
        ("--tokenizer-revision v2 --revision v1", "--tokenizer-revision is not supported"),
        ("--hf-token SECRET", "--hf-token is not supported: .*HF_TOKEN"),
        ("--api-key SECRET SECRET2", "--api-key takes one key"),
        ("--api-key SECRET -SECRET2", "--api-key takes one key"),
        ("--api-kee=SECRET", "--api-kee is not supported; did you mean --api-key"),
        ("--quantization bitsandbytes", "quantization: .*not 'bitsandbytes'"),
        ("--kv-cache-dtype fp8_e5m2", "kv_cache_dtype: .*not 'fp8_e5m2'"),
        ("--max-model-len 4x", "max_model_len: .*not '4x'"),
        ("-sc.method eagle", "--speculative-config.method 'eagle' is not supported; use .*eagle3"),
        ("-sc.rejection_sample_method synthetic", "rejection_sample_method is not supported"),
        ("-sc.colour red", "--speculative-config.colour is not supported"),
        ("-sc '{method: ngram}'", "--speculative-config must be JSON"),
        ("-sc '[1]'", "--speculative-config must be a JSON object"),
        ("-sc.method ngram --proposers draft", "--proposers and --spec.*method disagree"),
        ("--override-generation-config '{'", "override_generation_config: must be JSON"),
        ("--config.a b", "--config.a is not supported"),
        ("--model other", "give one model, not 2"),
        ("--port", "--port: expected one argument"),
        ("--max-num 4", "ambiguous option: --max-num"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flags, named):
    with pytest.raises(ConfigError, match=named) as refusal:
        read(f"m {flags}")
    assert "SECRET" not in str(refusal.value)


def test_no_flag_of_the_table_is_dropped_in_silence():
    for name, rule in RULES.items():
        flag, dot, key = name.partition(".")
        flag = f"--{flag.replace('_', '-')}{dot}{key}"
        line = f"m {flag} {'7' if rule.takes or key else ''}"
        if rule.harmless is None:
            assert read(line) == (CommandConfig(model="m"), [flag])
        else:
            with pytest.raises(ConfigError, match=f"^{flag} is not supported: "):
                read(line)
    assert not (RULES.keys() | RENAMED.keys()) & CommandConfig.model_fields.keys()


FILE = """\
model: meta-llama/Llama-3.1-8B-Instruct
host: "127.0.0.1"
port: 6379
uvicorn-log-level: "info"
max-model-len: 8k
served-model-name: [llama, default]
api-key: [k]
no-enable-prefix-caching: true
disable-log-requests: true
enable-lora: false
speculative-config:
  method: ngram
  num_speculative_tokens: 4
override-generation-config.temperature: 0
"""


def test_a_file_of_vllm_follows_the_same_table(tmp_path):
    (tmp_path / "a.yaml").write_text(FILE)
    expected = CommandConfig(
        model="meta-llama/Llama-3.1-8B-Instruct",
        port=6379,
        max_model_len=8000,
        served_model_name=("llama", "default"),
        api_key="k",
        enable_prefix_caching=False,
        log_requests=False,
        proposers=("lookup",),
        num_speculative_tokens=4,
        override_generation_config={"temperature": 0},
    )
    assert read(f"--config {tmp_path}/a.yaml") == (
        expected,
        ["--uvicorn-log-level", "--enable-lora"],
    )
    (tmp_path / "a.yaml").write_text("pipeline-parallel-size: 2")
    with pytest.raises(ConfigError, match="--pipeline-parallel-size is not supported"):
        read(f"--config {tmp_path}/a.yaml")


def test_flags_override_a_file_under_any_of_their_names(tmp_path):
    (tmp_path / "a.yaml").write_text(FILE)
    flags = "--enable-prefix-caching --enable-log-requests -sc.model d --served-model-name a b c"
    settings, _ = read(f"--config={tmp_path}/a.yaml {flags}")
    assert (settings.enable_prefix_caching, settings.log_requests) == (True, True)
    assert (settings.speculative_model, settings.proposers) == ("d", None)
    assert settings.model_names == ("a", "b", "c")


@pytest.mark.parametrize("flag", ["--served-model-name", "--api-key"])
def test_a_model_after_one_name_or_key_overrides_the_files(tmp_path, flag):
    (tmp_path / "a.yaml").write_text("model: org/file")
    assert read(f"{flag} a org/given --config {tmp_path}/a.yaml")[0].model == "org/given"


def test_a_second_key_is_not_taken_for_the_model(tmp_path):
    (tmp_path / "a.yaml").write_text("model: org/file")
    with pytest.raises(ConfigError, match="takes one key"):
        read(f"--api-key a b --config {tmp_path}/a.yaml")


def test_reading_again_sees_the_changed_file_and_prints_nothing(tmp_path, capsys):
    arguments = ["m", "--config", str(tmp_path / "a.yaml"), "--trust-remote-code"]
    for length in (2, 5):
        (tmp_path / "a.yaml").write_text(f"num_speculative_tokens: {length}")
        assert read_settings(arguments)[0].num_speculative_tokens == length
    assert capsys.readouterr() == ("", "")


def test_the_flags_that_the_page_names_exist():
    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    known = {*RULES, *RENAMED, *CommandConfig.model_fields}
    known |= {"config", "speculative_config", "disable_log_requests"}
    named = {name.replace("-", "_") for name in re.findall(r"`--(?:no-)?+([\w-]+)", page)}
    assert named
    assert named <= known
