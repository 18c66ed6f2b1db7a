"""A gRPC server's address, as the commands take it."""

from typing import NamedTuple


class Address(NamedTuple):
    target: str  # HOST:PORT
    tls: bool


def parse_address(text: str) -> Address:
    """HOST:PORT and grpc://HOST:PORT are plain text. grpcs://HOST:PORT is TLS."""
    target = text.removeprefix("grpcs://").removeprefix("grpc://").rstrip("/")
    return Address(target, tls=text.startswith("grpcs://"))
