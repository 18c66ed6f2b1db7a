"""TLS on both protocols: the files that are taken and refused, and the clients."""

import asyncio
import codecs
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import httpx
import pytest
import trustme
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat
from ray.serve.schema import ServeDeploySchema

from specray import AsyncClient, Client, SamplingParams
from specray.api.proto.inference_pb2 import DetokenizeResponse
from specray.config import CommandConfig
from specray.errors import ConfigError, UnavailableError
from specray.serve import proxy, ray_compat
from specray.serve.ports import check_ports, describe_ports
from specray.serve.tls import load_certificate
from tests.support.server import Server


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Files' contents. The certificate comes with that of an intermediate authority."""
    root = trustme.CA()
    issued = root.create_child_ca().issue_cert("127.0.0.1")
    ca_file = tmp_path_factory.mktemp("ca") / "ca.pem"
    root.cert_pem.write_to_path(ca_file)
    return SimpleNamespace(
        root=root,
        ca_file=ca_file,
        cert=b"".join(each.bytes() for each in issued.cert_chain_pems),
        key=issued.private_key_pem.bytes(),
    )


def reencode(key, encoding=Encoding.PEM, form=PrivateFormat.PKCS8, password=None):
    protection = (
        serialization.BestAvailableEncryption(password)
        if password
        else serialization.NoEncryption()
    )
    return serialization.load_pem_private_key(key, None).private_bytes(encoding, form, protection)


def issue_rsa(pem):
    issued = pem.root.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
    return issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()


def write(folder, cert, key):
    (folder / "cert.pem").write_bytes(cert)
    if key is not None:
        (folder / "key.pem").write_bytes(key)
    return str(folder / "cert.pem"), None if key is None else str(folder / "key.pem")


@contextlib.contextmanager
def grpc_server(certificate):
    """Its Detokenize always gives "hi"."""
    reply = DetokenizeResponse(text="hi").SerializeToString()
    methods = {"Detokenize": grpc.unary_unary_rpc_method_handler(lambda *_: reply)}
    handler = grpc.method_handlers_generic_handler("specray.v1.Inference", methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_secure_port("127.0.0.1:0", certificate.grpc_credentials())
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0)


GOOD = {
    "two files": lambda p: (p.cert, p.key),
    "the key last": lambda p: (p.cert + p.key, None),
    "the key first": lambda p: (p.key + p.cert, None),
    "PKCS 8": lambda p: (p.cert, reencode(p.key)),
    "RSA": issue_rsa,
    "CRLF": lambda p: (p.cert.replace(b"\n", b"\r\n"), p.key.replace(b"\n", b"\r\n")),
    "a byte order mark": lambda p: (codecs.BOM_UTF8 + p.cert, codecs.BOM_UTF8 + p.key),
    "remarks": lambda p: ("Bag Attributes\n  friendlyName: é\n".encode() + p.cert + p.key, None),
    "no last newline": lambda p: (p.cert.strip(), p.key.strip()),
}
BAD = {
    "empty": (lambda p: (b"", p.key), "cert.pem holds no valid certificate"),
    "swapped": (lambda p: (p.key, p.cert), "cert.pem holds no valid certificate"),
    "cut short": (lambda p: (p.cert[:300], p.key), "cert.pem holds no valid certificate"),
    "no key": (lambda p: (p.cert, None), "cert.pem holds no valid private key.*ssl_keyfile"),
    "DER": (lambda p: (p.cert, reencode(p.key, Encoding.DER)), "key.pem holds no valid private"),
    "another key": (lambda p: (p.cert, p.root.private_key_pem.bytes()), "does not match"),
    "another kind of key": (lambda p: (p.cert, issue_rsa(p)[1]), "does not match"),
    "encrypted": (lambda p: (p.cert, reencode(p.key, password=b"x")), "key.pem is encrypted"),
}


@pytest.mark.parametrize("name", GOOD)
def test_usual_files_serve_grpc_too(pem, tmp_path, name):
    certificate = load_certificate(*write(tmp_path, *GOOD[name](pem)))
    with grpc_server(certificate) as address, Client(address, tls=pem.ca_file) as client:
        assert client.detokenize([1]) == "hi"


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_refused_with_the_cause(pem, tmp_path, name):
    contents, cause = BAD[name]
    certfile, keyfile = write(tmp_path, *contents(pem))
    with pytest.raises(ConfigError, match=cause):
        check_ports(CommandConfig(ssl_certfile=certfile, ssl_keyfile=keyfile))


def test_missing_files_are_refused(pem, tmp_path):
    certfile, keyfile = write(tmp_path, pem.cert, pem.key)
    for files, cause in [
        ((None, keyfile), "ssl_keyfile needs ssl_certfile"),
        ((f"{certfile}x", keyfile), "ssl_certfile.*No such file.*cert.pemx"),
        ((certfile, str(tmp_path)), "ssl_keyfile.*Is a directory"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            load_certificate(*files)


def test_a_client_trusts_only_the_systems_authorities_or_the_given_ones(pem, tmp_path, monkeypatch):
    async def ask(address, tls):
        async with AsyncClient(address, tls=tls) as client:
            return await client.detokenize([1])

    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    with grpc_server(load_certificate(*write(tmp_path, pem.cert, pem.key))) as address:
        (tmp_path / "marked.pem").write_bytes(codecs.BOM_UTF8 + pem.ca_file.read_bytes())
        for tls in (str(pem.ca_file), tmp_path / "marked.pem"):
            assert asyncio.run(ask(address, tls)) == "hi"
        for tls in (False, True, tmp_path / "other.pem"):
            with pytest.raises(UnavailableError):
                asyncio.run(ask(address, tls))
        monkeypatch.setenv("SSL_CERT_FILE", str(pem.ca_file))
        assert asyncio.run(ask(address, True)) == "hi"


@pytest.mark.parametrize("path", ["", "missing.pem", __file__])
def test_a_client_refuses_a_file_without_certificates(path):
    with pytest.raises(ConfigError, match="cannot read PEM certificates"):
        Client(tls=path)


def test_a_proxy_warns_of_grpc_in_plain_text_beside_https(monkeypatch, caplog):
    for name in ("cancel_abandoned_streams", "wrap_http_requests"):
        monkeypatch.setattr(ray_compat, name, Mock())
    monkeypatch.setattr(ray_compat, "http_tls_files", lambda: ("cert.pem", "key.pem"))
    proxy.add_servicers(Mock(), Mock(service_handler_factory=Mock(__self__=Mock())))
    assert proxy.PREPARE_VARIABLE in caplog.text


def test_the_serve_configs_and_the_docs_example_prepare_the_proxy():
    root = Path(__file__).parents[2]
    (example,) = re.findall(r"```yml\n(.*?)```", (root / "docs/deploy.md").read_text(), re.S)
    configs = [path.read_text() for path in root.glob("deployments/[cg]pu*.yaml")]
    assert len(configs) == 3
    for text in [example, *configs]:
        config = ServeDeploySchema(**{"applications": []} | yaml.safe_load(text))
        variables = config.controller_options.runtime_env["env_vars"]
        assert variables[proxy.PREPARE_VARIABLE] == proxy.PREPARE


def test_the_ready_message_gives_the_scheme():
    assert describe_ports(CommandConfig(host="::1", ssl_certfile="a")).splitlines() == [
        "  Page        https://[::1]:8000/",
        "  OpenAI API  https://[::1]:8000/v1",
        "  gRPC        [::1]:9000 (TLS)",
    ]
    assert "http://127.0.0.1:8000/v1" in describe_ports(CommandConfig())


@pytest.mark.ray
def test_both_ports_speak_tls_and_nothing_else(pem, tiny, plain, tmp_path):
    write(tmp_path, pem.cert + pem.key, None)
    sampling = {"seed": 1, "max_tokens": 8}
    (expected,) = plain("hi", SamplingParams(**sampling))
    with Server(tmp_path, tiny, "--ssl-certfile=cert.pem", ca_file=pem.ca_file) as server:
        reply = server.http.post("/v1/completions", json={"prompt": "hi", **sampling})
        assert reply.json()["choices"][0]["text"] == expected.text
        with Client(server.grpc_address, tls=pem.ca_file) as client:
            assert client.generate("hi", SamplingParams(**sampling))[0].text == expected.text
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url.replace('https', 'http')}/health")
        with Client(server.grpc_address) as client, pytest.raises(UnavailableError):
            client.status()
