from specray import SamplingParams
from tests.support.commands import run


def test_chat_shows_the_answer_and_its_figures(server, plain):
    flags = ["--address", server.grpc_address, "--max-tokens", 20, "--temperature", 0]
    shown = run("chat", *flags, input="hi\n\nmore\n").stdout
    (expected,) = plain(
        [{"role": "user", "content": "hi"}], SamplingParams(temperature=0, max_tokens=20)
    )
    assert [c for c in expected.text if c.isalnum()] == [
        c for c in shown.split("\n[")[0] if c.isalnum()
    ]
    assert shown.count("tokens/s") == shown.count("tokens per step") == 2


def test_chat_colours_drafted_tokens(server, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    flags = ["--address", server.grpc_address, "--max-tokens", 60, "--seed", 0, "--show-drafts"]
    assert run("chat", *flags, input="hi\n").stdout.count("\x1b[32m") > 3
