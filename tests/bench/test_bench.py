"""The command, against a server that knows only OpenAI's fields."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specray.errors import ConfigError, SpecrayError
from tests.support.commands import run_bench


class Strict(BaseHTTPRequestHandler):
    """Its chunks hold three tokens each, and it refuses the prompt "no"."""

    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, '{"data": [{"id": "m"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "cache_salt" in body or body["messages"][0]["content"] == "no":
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
        (["--concurrency", "1,0"], "positive numbers"),
        (["--rate", "nan"], "positive numbers"),
    ],
)
def test_bad_flags(tmp_path, flags, named):
    with pytest.raises(ConfigError, match=named):
        run_bench(tmp_path, "one", *flags)
