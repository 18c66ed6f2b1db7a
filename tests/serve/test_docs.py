"""Every example in the README and the docs, against the test's server and models."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from specray.api.dialects.openai.requests import ChatBody, CompletionBody
from specray.cli import app
from specray.cli.serve import read_settings
from specray.config import CommandConfig
from tests.support.commands import run
from tests.support.in_process import InProcessServer
from tests.support.marks import need

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def in_process_server(tiny, tiny_draft):
    """Greedy, since the examples give no seed, and a sampled answer can be empty."""
    settings = {"served_model_name": "tiny", "override_generation_config": {"temperature": 0}}
    with InProcessServer(model=tiny, speculative_model=tiny_draft, **settings) as running:
        yield running


def examples(language):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    found = {
        f"{page.name}:{number}": block
        for page in pages
        for number, block in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    }
    # grpcurl needs reflection, which Serve provides.
    cases = [
        pytest.param(block, id=name, marks=[pytest.mark.ray] * ("grpcurl " in block))
        for name, block in found.items()
    ]
    return pytest.mark.parametrize("example", cases)


def localise(example, server, tiny):
    example = example.replace("http://127.0.0.1:8000", server.url)
    example = example.replace("127.0.0.1:9000", server.grpc_address)
    return example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny)


@examples("python")
def test_python(example, server, tiny, capsys):
    exec(localise(example, server, tiny), {"__name__": "__main__"})
    assert capsys.readouterr().out.strip()


@examples("yaml")
def test_yaml(example):
    assert CommandConfig(**yaml.safe_load(example)).model_fields_set


@examples("sh")
def test_shell(example, server, tiny, tmp_path, monkeypatch):
    """Clients are run. What would start a server, the tests or a benchmark is only parsed."""
    for line in filter(None, localise(example, server, tiny).replace("\\\n", "").splitlines()):
        program, *arguments = shlex.split(line, comments=True)
        program = Path(program).name
        if program in ("curl", "grpcurl"):
            need(program)
            key = ["-H", f"authorization: Bearer {server.key}"] if server.key else []
            printed = subprocess.check_output([program, *key, *arguments], timeout=120)
            assert printed
            assert b'"error":' not in printed
        elif program == "specray" and arguments[0] == "serve":
            if "--config" in arguments:  # the file is the reader's own
                (tmp_path / "config.yaml").touch()
                arguments[arguments.index("--config") + 1] = str(tmp_path / "config.yaml")
            read_settings(arguments[1:])
        elif program == "specray" and arguments[0] in ("drain", "train-head", "bench", "selftest"):
            command = typer.main.get_command(app).commands[arguments[0]]
            command.make_context(arguments[0], arguments[1:])
        elif program == "specray":
            (tmp_path / "prompts.jsonl").write_text('{"prompt": "hi"}')
            monkeypatch.chdir(tmp_path)
            arguments += [] if "--address" in arguments else ["--address", server.grpc_address]
            run(*arguments, "--max-tokens", 8, input="hi\n")
        elif program == "make":
            environment = os.environ | {"MAKEFLAGS": ""}
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, env=environment)
        elif program == "python":
            assert (ROOT / f"{arguments[1].replace('.', '/')}.py").exists()
        else:
            assert program in ("export", "pytest", "docker", "kubectl", "ray", "serve")
            paths = [each for each in arguments if re.match("(cluster|deployments|k8s)/", each)]
            assert all((ROOT / path).exists() for path in paths)


def test_every_setting_and_request_field_is_documented():
    for page, models in [("configuration", [CommandConfig]), ("api", [ChatBody, CompletionBody])]:
        text = (ROOT / f"docs/{page}.md").read_text()
        assert [
            name for model in models for name in model.model_fields if f"`{name}" not in text
        ] == []
