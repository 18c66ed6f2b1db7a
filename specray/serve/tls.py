"""The certificate and key that both protocols use."""

import codecs
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc

from specray.errors import ConfigError


class Certificate(NamedTuple):
    """Absolute paths, since Serve's proxy may run in another folder."""

    certfile: str
    keyfile: str

    def grpc_credentials(self) -> grpc.ServerCredentials:
        # Python's TLS library skips a byte order mark, and gRPC's does not.
        chain, key = (Path(name).read_bytes().removeprefix(codecs.BOM_UTF8) for name in self)
        return grpc.ssl_server_credentials([(key, chain)])


def load_certificate(certfile: str | None, keyfile: str | None) -> Certificate | None:
    """None if neither file is given. Files that a server could not use are refused."""
    if certfile is None:
        if keyfile is not None:
            raise ConfigError("ssl_keyfile needs ssl_certfile")
        return None
    certificate = Certificate(
        _locate("ssl_certfile", certfile), _locate("ssl_keyfile", keyfile or certfile)
    )
    _check(certificate)
    return certificate


def _locate(setting: str, name: str) -> str:
    try:
        path = Path(name).expanduser().absolute()
        path.open("rb").close()
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"cannot read {setting}: {error}") from None
    return str(path)


def _check(certificate: Certificate) -> None:
    certfile, keyfile = certificate

    def refuse_password() -> NoReturn:
        raise ConfigError(f"the key in {keyfile} is encrypted; `openssl pkey` can decrypt it")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Apart from the key, since OpenSSL gives the same error for a fault in either file.
        context.load_verify_locations(certfile)
    except ssl.SSLError:
        raise ConfigError(f"{certfile} holds no valid certificate in PEM form") from None
    try:
        context.load_cert_chain(certfile, keyfile, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            cause = f"the key in {keyfile} does not match the first certificate in {certfile}"
        elif error.reason in (None, "PEM_LIB"):
            cause = f"{keyfile} holds no valid private key in PEM form; give one as ssl_keyfile"
        else:
            cause = f"cannot serve TLS with {certfile} and {keyfile}: {error.reason}"
        raise ConfigError(cause) from None
