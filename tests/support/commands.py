import json

from typer.testing import CliRunner

from specray.cli import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_bench(folder, prompts, *flags):
    (folder / "prompts.txt").write_text(prompts)
    result = run("bench", folder / "prompts.txt", "--output", folder / "out", *flags)
    assert result.exit_code == 0, result.output
    assert (folder / "out.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((folder / "out.json").read_text())
