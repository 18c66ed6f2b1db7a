"""The server's two public ports."""

import contextlib
import socket

from specray.config import CommandConfig
from specray.errors import ConfigError


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_ports(config: CommandConfig) -> None:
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
