"""`trace` over HTTP, from which the page takes its colours."""

import json

import httpx
import pytest

TEXT = "abcdefgh é abcdefgh"  # a token is a byte, so the first of é's two adds no text
REQUESTS = {
    "completions": {"prompt": "Go"},
    "chat/completions": {"messages": [{"role": "user", "content": "Go"}]},
}


def ask(server, route, **fields):
    """The reply, or each chunk of it."""
    server.will_say(TEXT)
    body = REQUESTS[route] | {"max_tokens": 64, "temperature": 0} | fields
    response = httpx.post(f"{server.url}/v1/{route}", json=body).raise_for_status()
    if not fields["stream"]:
        return [response.json()]
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", REQUESTS)
def test_origins_give_each_tokens_text_and_source_only_if_asked(server, route, stream):
    parts = ask(server, route, stream=stream, trace=True, cache_salt=f"{route}{stream}")
    origins = [origin for part in parts for origin in part["choices"][0]["origins"]]
    assert [each["text"] for each in origins] == [*"abcdefgh ", "", *"é abcdefgh", ""]
    sources = [each["source"] for each in origins]
    assert set(sources[:12]) == {"target"}
    assert sources.count("lookup") == parts[-1]["speculation"]["accepted_tokens"] > 0
    assert not any("origins" in part["choices"][0] for part in ask(server, route, stream=stream))
