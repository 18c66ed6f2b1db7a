import pytest
from transformers import AutoTokenizer

from specray.models import hub
from tests.support.server import Server
from tests.support.tiny import greedy, load_oracle


@pytest.mark.hub
@pytest.mark.ray
def test_gpt2_drafted_for_by_distilgpt2_gives_transformers_greedy_text(tmp_path):
    # The server is kept from the network, so it gets the folders.
    names = "openai-community/gpt2", "distilbert/distilgpt2"
    target, draft = (hub.fetch_weights(hub.pin(name), quiet=True) for name in names)
    tokenizer, prompt = AutoTokenizer.from_pretrained(target), "Alan Turing theorized that"
    expected = greedy(load_oracle(target), tokenizer.encode(prompt), 24, len(tokenizer))

    flags = ["--speculative-model", draft, "--proposers", "draft", "--num-speculative-tokens", 3]
    with Server(tmp_path, target, *flags, "--kv-cache-tokens", 256) as server:
        model = server.http.get("/v1/models").json()["data"][0]["id"]
        request = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 24}
        reply = server.http.post("/v1/completions", json=request).json()
        assert reply["choices"][0]["text"] == tokenizer.decode(expected)
        assert server.metrics(proposer="draft")["spec_decode_num_accepted_tokens_total"] > 5
    assert not server.outbound.read_text()
