"""The `specray` command."""

import io
import sys

import typer

from specray.cli.advise import advise
from specray.cli.bench import bench
from specray.cli.chat import chat
from specray.cli.drain import drain
from specray.cli.inspect import inspect
from specray.cli.selftest import selftest
from specray.cli.serve import ServeCommand, serve
from specray.cli.train_head import train_head
from specray.cli.version import VersionFlag
from specray.errors import ConfigError, SpecrayError
from specray.printable import printable

app = typer.Typer(
    help="Serve language models faster, without changing what they say.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=ServeCommand)(serve)
app.command()(inspect)
app.command()(selftest)
app.command()(chat)
app.command()(advise)
app.command()(bench)
app.command()(train_head)
app.command()(drain)


@app.callback()
def _options(version: VersionFlag = False) -> None:
    """Holds the flags that stand before a command."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model says more than an ASCII locale can show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="specray")
    except ConfigError as error:  # it may quote a model's files
        sys.exit(f"specray: {printable(str(error))}")
    except SpecrayError as error:
        sys.exit(f"specray: {error}")
