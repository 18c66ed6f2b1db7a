import io
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from cluster.local import free_ports
from specray.cli import main
from specray.config import CommandConfig, read_config_file
from specray.errors import ConfigError
from specray.validation import parse
from tests.support.commands import run


def refusal(*arguments):
    """What `main` hands to `sys.exit`, which prints a text and exits with 1."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["specray", *map(str, arguments)])
        patch.setattr(sys, "stdin", io.StringIO("hi\n"))
        patch.setattr(sys, "stdout", io.StringIO())
        # A setting that is wrongly accepted must not start Ray in this process.
        patch.setattr("specray.serve.local.prepare_environment", lambda: pytest.fail("accepted"))
        with pytest.raises(SystemExit) as ending:
            main()
    (line,) = ending.value.code.splitlines()
    return line


def test_a_refusal_is_one_line_on_stderr_and_status_1():
    command = [sys.executable, "-m", "specray", "serve", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line.startswith("specray: port")) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--tensor-parallel-size", "0"], "tensor_parallel_size: Input should be greater"),
        (["--num-speculative-tokens", "many"], "must be 'auto' or 0 to 32, not 'many'"),
        (["--proposers", "draft,oracle"], "not 'oracle'"),
        (["x", "--proposers", "draft"], "needs a speculative_model"),
        (["--max-model-len", "64", "--kv-cache-tokens", "32"], "must not exceed kv_cache_tokens"),
        (["x", "-pp", "2"], "--pipeline-parallel-size is not supported"),
        (["--config", "nowhere.yaml"], "cannot read nowhere.yaml"),
    ],
)
def test_a_bad_flag_gets_one_line(arguments, named):
    assert named in refusal("serve", *arguments)


@pytest.mark.parametrize("arguments", [["--version"], ["serve", "x", "--version"]])
def test_the_version_is_the_packages(arguments):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run(*arguments).output == f"specray {project['version']}\n"


@pytest.mark.parametrize("flag", ["--help", "-h", "--help=all"])
def test_help_wins_over_other_flags(flag):
    assert "--max-model-len" in run("serve", "-pp", 2, flag).output


def test_a_flag_that_changes_nothing_gets_one_line(tiny, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that it goes no further
        refusal("serve", tiny, "--trust_remote_code", "--port", taken.getsockname()[1])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("--trust-remote-code changes nothing here: ")


def test_a_port_in_use_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = ["--port", *free_ports(1), "--grpc-port", taken.getsockname()[1]]
        assert "choose another --grpc-port" in refusal("serve", tiny, *ports)


def test_chat_without_a_server_says_so():
    assert "UNAVAILABLE" in refusal("chat", "--address", f"127.0.0.1:{free_ports(1)[0]}")


def test_flags_override_the_file(tmp_path):
    (tmp_path / "a.yaml").write_text("max_model_len: 64\nkv_cache_tokens: 128\n")
    assert "(32)" in refusal("serve", "--config", tmp_path / "a.yaml", "--kv-cache-tokens", 32)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "model: modèle\r\n\r\nmax-num-seqs: '8'\r\nproposers: none\r\n"
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    config = parse(CommandConfig, read_config_file(tmp_path / "a.yaml"), ConfigError)
    assert (config.model, config.max_num_seqs, config.proposers) == ("modèle", 8, ())


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("port: 1\nhost: [", "line 2"),
        ("- port", "key: value"),
        ("grpc-port: 1\ngrpc_port: 2", "line 2: grpc_port is set twice"),
        ("max_model_length: 9", "did you mean max_model_len"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, named):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=named):
        parse(CommandConfig, read_config_file(tmp_path / "a.yaml"), ConfigError)


def test_only_the_default_model_brings_the_default_draft():
    assert CommandConfig().speculative_model.endswith("135M-Instruct")
    assert CommandConfig(model="x").speculative_model is None
