import os
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from specray.api.access import KEY_VARIABLE
from specray.cli.flags import drop_unset, with_flags
from specray.config import CommandConfig, read_config_file
from specray.errors import ConfigError
from specray.validation import parse

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Terminated(KeyboardInterrupt):
    """Unlike Ctrl-C, SIGTERM lets the running requests end."""


@with_flags(CommandConfig)
def serve(
    model: Annotated[
        str | None,
        typer.Argument(help="A hub name or a folder. Default: SmolLM2-1.7B, drafted by the 135M."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of these settings. Flags override it.")
    ] = None,
    **flags: str | None,
) -> None:
    """Serve a model over gRPC and the OpenAI API."""
    from_environment = {"api_key": os.environ.get(KEY_VARIABLE) or None}
    given = drop_unset({"model": model, **flags})
    settings = parse(
        CommandConfig,
        from_environment | (read_config_file(config) if config else {}) | given,
        ConfigError,
    )

    from specray.serve.local import prepare_environment
    from specray.serve.ports import address, check_ports

    if not settings.ray_address:
        check_ports(settings)  # before the imports below, which take seconds
        prepare_environment()
    from specray.serve.drain import drain_gateways
    from specray.serve.launch import launch

    def report(line: str) -> None:
        _catch_signals()  # again at each stage, since Ray sets a handler of its own as it starts
        typer.echo(line)

    try:
        with launch(settings, report):
            report(
                f"Serving {settings.model_names[0]}\n"
                f"  OpenAI API  http://{address(settings.host, settings.port)}/v1\n"
                f"  gRPC        {address(settings.host, settings.grpc_port)}\n"
                "Ready. Ctrl-C stops it."
            )
            try:
                threading.Event().wait()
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
