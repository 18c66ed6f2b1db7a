"""The command, against a server that knows only OpenAI's fields."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specray.errors import ConfigError, SpecrayError
from tests.support.commands import run, run_bench


class Strict(BaseHTTPRequestHandler):
    """Its chunks hold three tokens each, and it refuses the prompt "no"."""

    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, '{"data": [{"id": "m"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Authorization"]
        self.server.keys.add((body["model"], key))
        if body["messages"][0]["content"] == "quote the key":
            return self.reply(401, f"wrong key: {key}")
        if (
            body.keys() & {"cache_salt", "api_key", "api_key_env"}
            or body["messages"][0]["content"] == "no"
        ):
            return self.reply(400, "unknown field")
        self.server.seen.append((body["model"], body["messages"][0]["content"]))
        deltas = [{"role": "assistant"}, *[{"content": "a\u2028b c"}] * 4]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks.append({"choices": [], "usage": {"completion_tokens": 12, "prompt_tokens": 5}})
        lines = [*(json.dumps(chunk, ensure_ascii=False) for chunk in chunks), "[DONE]"]
        return self.reply(200, "".join(f"data: {line}\n\n" for line in lines))

    def reply(self, code, text):
        self.send_response(code)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def strict():
    with ThreadingHTTPServer(("127.0.0.1", 0), Strict) as server:
        server.keys = set()
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_arms_take_turns_and_every_token_of_a_chunk_counts(strict, tmp_path):
    arms = "--arm", f"a={strict.url}", "--arm", f'b={strict.url} {{"model": "other"}}'
    runs = run_bench(tmp_path, "one\n", *arms, "--repeats", 2)["runs"]
    assert [model for model, prompt in strict.seen if prompt == "one"] == [
        "m",
        "other",
        "other",
        "m",
    ]
    assert [reading["tokens"] for run in runs for reading in run["readings"]] == [12] * 4


def test_failed_requests_are_reported_after_the_report_is_written(strict, tmp_path):
    with pytest.raises(SpecrayError, match=r"1 request.* failed.* 400"):
        run_bench(tmp_path, "one\nno\n", "--arm", strict.url, "--repeats", 1, "--rate", 100)
    assert len(json.loads((tmp_path / "out.json").read_text())["runs"][0]["readings"]) == 1


def test_a_wrong_path_names_the_arm(strict, tmp_path):
    with pytest.raises(SpecrayError, match=r"the arm a does not answer.*404"):
        run_bench(tmp_path, "one", "--arm", f"a={strict.url}/chat")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--arm", "localhost:8000"], "is not .NAME=.URL"),
        (["--arm", "grpc://127.0.0.1:1 {model: x}"], "no JSON"),
        (["--arm", "grpc://127.0.0.1:1"] * 2, "same name"),
        (["--arm", 'grpc://127.0.0.1:1 {"api_key_env": "NO_SUCH"}'], "number 1: .* is not set"),
        (["--arm", 'grpc://127.0.0.1:1 {"api_key_env": "A", "api_key": "b"}'], "not both"),
        (["--arm", "http://[::1"], "Invalid IPv6 URL"),
        (["--concurrency", "1,0"], "positive numbers"),
        (["--rate", "nan"], "positive numbers"),
    ],
)
def test_bad_flags(tmp_path, flags, named):
    with pytest.raises(ConfigError, match=named):
        run_bench(tmp_path, "one", *flags)


def bench(folder, *arms):
    (folder / "prompts.txt").write_text("one")
    flags = [f"--arm={arm}" for arm in arms]
    return run("bench", folder / "prompts.txt", "--output", folder / "out", "--repeats=1", *flags)


def test_each_arm_is_sent_its_own_key(strict, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECRAY_API_KEY", "secret-1")
    monkeypatch.setenv("OTHER", "secret-2\n")
    fields = [{}, {"api_key_env": "OTHER"}, {"api_key": "secret-3"}, {"api_key_env": None}]
    arms = [
        f"{name}={strict.url} {json.dumps(own | {'model': name})}"
        for name, own in zip("abcd", fields, strict=True)
    ]
    printed = bench(tmp_path, *arms).output
    assert strict.keys == {
        ("a", "Bearer secret-1"),
        ("b", "Bearer secret-2"),
        ("c", "Bearer secret-3"),
        ("d", None),
    }
    assert "as a multiple of a" in printed
    assert "secret" not in printed + (tmp_path / "out.json").read_text()


@pytest.mark.parametrize(
    ("key", "host", "fields", "warns"),
    [
        ("secret", "localhost", "{}", True),
        ("secret", "localhost", '{"api_key": "secret"}', True),
        ("secret", "localhost", '{"api_key_env": null}', False),
        ("secret", "127.0.0.1", "{}", False),
        ("", "localhost", "{}", False),
    ],
)
def test_one_key_for_several_hosts_gets_a_warning(
    strict, tmp_path, monkeypatch, key, host, fields, warns
):
    monkeypatch.setenv("SPECRAY_API_KEY", key)
    other = f"b=http://{host}:{strict.server_port} {fields}"
    warned = bench(tmp_path, f"a={strict.url}", other).stderr
    assert ("one API key goes to several hosts: 127.0.0.1, localhost" in warned) == warns


@pytest.mark.parametrize(
    "arm",
    [
        'localhost {"api_key": "secret"}',
        'URL {"api_key": "secret",}',
        'URL {"api_key": "secret\\nline"}',
        'URL {"api_key_env": "secret"}',
        "http://me:secret@HOST/wrong",
    ],
)
def test_no_error_quotes_a_key(strict, tmp_path, arm):
    arm = arm.replace("URL", strict.url).replace("HOST", f"127.0.0.1:{strict.server_port}")
    with pytest.raises(SpecrayError) as caught:
        bench(tmp_path, arm)
    assert "secret" not in str(caught.value)


def test_a_key_that_the_server_quotes_is_not_in_the_report(strict, tmp_path):
    with pytest.raises(SpecrayError, match=r"wrong key: Bearer \[key\]"):
        run_bench(tmp_path, "quote the key", "--arm", f'{strict.url} {{"api_key": "secret"}}')
    assert "secret" not in (tmp_path / "out.json").read_text()


def test_a_login_in_the_url_is_sent_but_not_reported(strict, tmp_path):
    printed = bench(tmp_path, strict.url.replace("://", "://me:secret@")).output
    assert strict.keys == {("m", "Basic bWU6c2VjcmV0")}
    assert "secret" not in printed + (tmp_path / "out.json").read_text()
