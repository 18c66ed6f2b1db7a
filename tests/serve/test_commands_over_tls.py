"""`chat`, `advise` and `bench`, against the server behind a proxy that ends TLS."""

import asyncio
import contextlib
import ssl
import threading

import pytest
import trustme

from specray.errors import SpecrayError
from tests.advise.test_advice import run as run_advise
from tests.support.commands import run, run_bench


async def copy(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while chunk := await reader.read(65536):
            writer.write(chunk)


@pytest.fixture
def secured(server, tmp_path, monkeypatch):
    """The server's two URLs with TLS, from an authority that SSL_CERT_FILE names."""
    authority, loop = trustme.CA(), asyncio.new_event_loop()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    listeners = []

    def listen(address, protocol):
        async def forward(reader, writer):
            back = await asyncio.open_connection("127.0.0.1", int(address.rpartition(":")[2]))
            await asyncio.gather(copy(reader, back[1]), copy(back[0], writer))

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.set_alpn_protocols([protocol])
        authority.issue_cert("127.0.0.1").configure_cert(context)
        starting = asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
        listeners.append(loop.run_until_complete(starting))
        return f"127.0.0.1:{listeners[-1].sockets[0].getsockname()[1]}"

    urls = (
        f"grpcs://{listen(server.grpc_address, 'h2')}",
        f"https://{listen(server.url, 'http/1.1')}",
    )
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        done = asyncio.Event()
        thread = threading.Thread(target=lambda: runner.run(done.wait()))
        thread.start()
        yield urls
        loop.call_soon_threadsafe(done.set)
        thread.join()
        for listener in listeners:
            listener.close()


def test_chat(secured):
    shown = run(
        "chat", "--address", secured[0], "--max-tokens", 3, "--temperature", 0, input="hi\n"
    )
    assert "[3 tokens" in shown.stdout


def test_advise(secured, tmp_path):
    _, report = run_advise(tmp_path, "--address", secured[0], "--max-tokens", 4)
    assert report["model"] == "tiny"


def test_bench_on_both_protocols(secured, tmp_path):
    arms = [f'--arm={url} {{"ignore_eos": true}}' for url in secured]
    runs = run_bench(tmp_path, "hi", *arms, "--repeats", 1, "--max-tokens", 4)["runs"]
    assert [(each["arm"], each["readings"][0]["tokens"]) for each in runs] == [
        (url, 4) for url in secured
    ]


@pytest.mark.parametrize("protocol", [0, 1], ids=["grpcs", "https"])
def test_a_certificate_from_another_authority_is_refused(secured, tmp_path, protocol):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    with pytest.raises(SpecrayError, match="CERTIFICATE_VERIFY_FAILED"):
        run_bench(tmp_path, "hi", "--arm", secured[protocol])
