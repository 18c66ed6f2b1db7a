import json

from typer.testing import CliRunner

from specray.cli import app


def run(*arguments, input=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def run_bench(folder, prompts, *flags):
    (folder / "prompts.txt").write_text(prompts)
    run("bench", folder / "prompts.txt", "--output", folder / "out", *flags)
    assert (folder / "out.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((folder / "out.json").read_text())
