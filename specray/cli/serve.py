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

    The list has a line for each of vLLM's flags that changes nothing. Nothing is printed or kept.
    """
    flags = read_arguments(arguments)
    path = flags.pop("config", None)
    in_file = nest(read_config_file(Path(path))) if path else {}
    if "model" not in flags and "model" not in in_file:
        # A flag that takes several values has then also taken the model that follows it.
        for name in ("served_model_name", "api_key"):
            if "model" not in flags and len(flags.get(name, ())) > 1:
                flags["model"] = flags[name].pop()
    from_file, file_notes = translate({k: v for k, v in in_file.items() if k not in flags})
    from_flags, flag_notes = translate(flags)
    # A server that had its key from vLLM's variable must not come up open.
    key = os.environ.get(KEY_VARIABLE) or os.environ.get("VLLM_API_KEY") or None
    settings = parse(CommandConfig, {"api_key": key} | from_file | from_flags, ConfigError)
    return settings, file_notes + flag_notes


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
