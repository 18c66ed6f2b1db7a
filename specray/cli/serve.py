import os
import queue
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from specray.api.access import KEY_VARIABLE
from specray.cli.flags import with_flags
from specray.cli.version import VersionFlag
from specray.cli.vllm.arguments import nest, read_arguments
from specray.cli.vllm.translation import translate
from specray.config import CommandConfig, read_config_file
from specray.errors import ConfigError
from specray.validation import parse

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Terminated(KeyboardInterrupt):
    """Unlike Ctrl-C, SIGTERM lets the running requests end."""


class ServeCommand(TyperCommand):
    """Typer only writes the help and the version. `read_settings` reads the rest."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        names = [word.partition("=")[0] for word in args]
        own = ["--help"] if {"--help", "-h"} & set(names) else ["--version"] * ("--version" in args)
        super().parse_args(ctx, own)
        ctx.args = args
        return args


def read_settings(arguments: Sequence[str]) -> tuple[CommandConfig, list[str]]:
    """From the words after `serve`, and from their config file as it is now.

    The list has notes for the user, such as on a flag that changes nothing. Nothing is printed.
    """
    flags = read_arguments(arguments)
    path = flags.pop("config", None)
    in_file = nest(read_config_file(Path(path))) if path else {}
    notes = [] if "model" in flags else _recover_model(flags, "model" in in_file)
    from_file, file_notes = translate({k: v for k, v in in_file.items() if k not in flags})
    from_flags, flag_notes = translate(flags)
    # A server that had its key from vLLM's variable must not come up open.
    key = os.environ.get(KEY_VARIABLE) or os.environ.get("VLLM_API_KEY") or None
    settings = parse(CommandConfig, {"api_key": key} | from_file | from_flags, ConfigError)
    return settings, notes + file_notes + flag_notes


def _recover_model(flags: dict[str, Any], is_in_file: bool) -> list[str]:
    """A flag that takes several values has also taken a model that follows it."""
    names, keys = flags.get("served_model_name", ()), flags.get("api_key", ())
    if len(names) == 2 or (len(names) > 2 and not is_in_file):
        flags["model"] = names.pop()
        return [
            f"The model is {flags['model']}, not the file's. For two names, add --model."
        ] * is_in_file
    # A second key must not be looked up on the hub.
    if len(keys) == 2 and (not is_in_file or "/" in keys[1] or Path(keys[1]).is_dir()):
        flags["model"] = keys.pop()
    return []


@with_flags(CommandConfig)
def serve(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(help="A hub name or a folder. Default: SmolLM2-1.7B, drafted by the 135M."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of these settings. Flags override it.")
    ] = None,
    version: VersionFlag = False,
    **flags: str | None,
) -> None:
    """Serve a model over gRPC and the OpenAI API. The flags of `vllm serve` work too."""
    settings, notes = read_settings(context.args)
    for note in notes:
        typer.echo(note, err=True)

    from specray.serve import logs
    from specray.serve.local import prepare_environment
    from specray.serve.ports import check_ports, describe_ports

    if not settings.ray_address:
        check_ports(settings)  # before the imports below, which take seconds
        prepare_environment()
    reloads: queue.SimpleQueue[int] = queue.SimpleQueue()  # unlike an Event, safe in a handler
    signal.signal(signal.SIGUSR1, lambda number, frame: reloads.put(number))
    logs.forward_unchanged()
    logs.configure("command", settings.log_format)
    from specray.serve.drain import drain_gateways
    from specray.serve.launch import launch
    from specray.serve.reload import Reloader

    def report(line: str) -> None:
        _catch_signals()  # again at each stage, since Ray sets a handler of its own as it starts
        typer.echo(line)

    try:
        with launch(settings, report):
            report(
                f"Serving {settings.model_names[0]}\n"
                f"{describe_ports(settings)}\n"
                "Ready. Ctrl-C stops it."
            )
            try:
                Reloader(settings, lambda: read_settings(context.args)[0]).run(reloads)
            except _Terminated:
                report("Waiting for the running requests. Another signal stops at once.")
                drain_gateways(settings.drain_timeout_s)
                raise
    except KeyboardInterrupt:
        typer.echo("Stopped.")


def _catch_signals() -> None:
    def interrupt(number: int, frame: object) -> None:
        raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
            signal.signal(number, interrupt)
