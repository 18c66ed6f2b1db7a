"""The server's two public ports."""

import contextlib
import socket

from specray.config import CommandConfig
from specray.errors import ConfigError
from specray.serve.tls import load_certificate


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def base_url(config: CommandConfig) -> str:
    return f"{'https' if config.ssl_certfile else 'http'}://{address(config.host, config.port)}"


def describe_ports(config: CommandConfig) -> str:
    """Indented lines, for the message that the server is ready."""
    note = " (TLS)" if config.ssl_certfile else ""
    return (
        f"  Page        {base_url(config)}/\n"
        f"  OpenAI API  {base_url(config)}/v1\n"
        f"  gRPC        {address(config.host, config.grpc_port)}{note}"
    )


def check_ports(config: CommandConfig) -> None:
    load_certificate(config.ssl_certfile, config.ssl_keyfile)
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    with contextlib.ExitStack() as stack:
        for flag, port in [("--port", config.port), ("--grpc-port", config.grpc_port)]:
            try:
                stack.enter_context(socket.create_server((config.host, port), family=family))
            except OSError as error:
                raise ConfigError(
                    f"cannot listen on {address(config.host, port)}; choose another {flag} or "
                    f"--host: {error.strerror}"
                ) from None
