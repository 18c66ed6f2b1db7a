from importlib.metadata import version
from typing import Annotated

import typer


def _show(wanted: bool) -> None:
    if wanted:
        typer.echo(f"specray {version('specray')}")
        raise typer.Exit


VersionFlag = Annotated[
    bool, typer.Option("--version", callback=_show, is_eager=True, help="Print the version.")
]
