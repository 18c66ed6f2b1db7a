from pathlib import Path

from specray.errors import ConfigError


def name_reports(output: Path, prompts: Path) -> tuple[Path, Path]:
    """The JSON's path and the chart's, checked before the work that they are to hold."""
    stem = output.with_suffix("") if output.suffix in (".json", ".png") else output
    as_json, as_chart = Path(f"{stem}.json"), Path(f"{stem}.png")
    if not as_json.parent.is_dir():
        raise ConfigError(f"--output: there is no folder {as_json.parent}")
    if as_json.resolve() == prompts.resolve():
        raise ConfigError(f"--output would overwrite the prompts in {prompts}")
    return as_json, as_chart
