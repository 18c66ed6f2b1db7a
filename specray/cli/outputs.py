"""Where `advise` and `bench` put their results."""

from copy import copy
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from specray.errors import ConfigError

_UNLIMITED_WIDTH = 10_000
_NUM_LABEL_COLUMNS = 2


def name_reports(output: Path, prompts: Path) -> tuple[Path, Path]:
    """The JSON's path and the chart's, checked before the work that they are to hold."""
    stem = output.with_suffix("") if output.suffix in (".json", ".png") else output
    as_json, as_chart = Path(f"{stem}.json"), Path(f"{stem}.png")
    if not as_json.parent.is_dir():
        raise ConfigError(f"--output: there is no folder {as_json.parent}")
    if as_json.resolve() == prompts.resolve():
        raise ConfigError(f"--output would overwrite the prompts in {prompts}")
    return as_json, as_chart


def print_table(table: Table) -> None:
    """No cell is cut. Columns that do not fit a terminal follow below, with the labels again."""
    screen = Console()
    console = Console(highlight=False, markup=False, emoji=False)
    console.size = _UNLIMITED_WIDTH, screen.height  # a dumb terminal would ignore a width alone

    def with_columns(columns: list[Column]) -> Table:
        part = copy(table)
        part.columns = table.columns[:_NUM_LABEL_COLUMNS] + columns
        return part

    groups: list[list[Column]] = [[]]
    for column in table.columns[_NUM_LABEL_COLUMNS:]:
        width = console.measure(with_columns([*groups[-1], column])).maximum
        if groups[-1] and screen.is_terminal and width > screen.width:
            groups.append([])
        groups[-1].append(column)
    for group in groups:
        part = with_columns(group)
        part.title = table.title if group is groups[0] else None
        part.caption = table.caption if group is groups[-1] else None
        console.print(part)
