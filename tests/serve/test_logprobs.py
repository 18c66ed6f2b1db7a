"""Log-probabilities over HTTP and gRPC: their keys, their offsets, and those of a prompt."""

import json

import pytest
import torch
from tokenizers import SentencePieceBPETokenizer, decoders, normalizers, processors
from transformers import PreTrainedTokenizerFast

from specray import SamplingParams
from specray.api.completion import (
    Candidate,
    Completion,
    SpeculationStats,
    TokenLogprob,
    Usage,
    join,
)
from specray.api.dialects.openai.logprobs import CompletionLogprobs
from tests.support.in_process import InProcessServer
from tests.support.replies import ScriptedServer, save_chat_model
from tests.support.tiny import BOS, END, VOCAB_SIZE, load_oracle, save_model

HI = [{"role": "user", "content": "hi"}]
HI_IDS = [BOS, *b"user: hi", END, *b"assistant: "]
PIECES = ["<unk>", "<s>", "▁", "a", "▁a", "é", *(f"<0x{byte:02X}>" for byte in range(240))]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with ScriptedServer(save_chat_model(tmp_path_factory.mktemp("bytes"))) as running:
        yield running


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Its tokenizer adds BOS and a space, and composes accents."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    save_model(folder, eos_token_id=0)
    core = SentencePieceBPETokenizer({token: i for i, token in enumerate(PIECES)}, [("▁", "a")])
    core.model.byte_fallback, core.normalizer = True, normalizers.NFC()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, bos_token="<s>")
    tokenizer.save_pretrained(folder)
    with InProcessServer(model=str(folder)) as running:
        yield running


def complete(server, stream=False, **body):
    """The text and the logprobs, joined if they were streamed."""
    response = server.http.post("/v1/completions", json={"logprobs": 0, "stream": stream} | body)
    assert response.status_code == 200, response.text
    lines = response.text.split("\n\n")[:-2] if stream else [response.text]
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    return "".join(each["text"] for each in choices), {
        name: [value for each in choices for value in each["logprobs"][name]]
        for name in choices[0]["logprobs"]
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "reply", "text", "offsets"),
    [
        ({}, "aП世b", "aП世b", [0, 1, 1, 2, 2, 2, 3, 4]),
        ({}, "a<s>STb", "aSTb", [0, 1, 1, 3, 4]),
        ({"skip_special_tokens": False}, "a<s>b", "a<s>b", [0, 1, 4, 5]),
        ({"stop": "xyz"}, "axyaxyz", "axya", [0, 1, 2, 3, 4, 4, 4]),
        ({"stop": "xy", "include_stop_str_in_output": True}, "axy", "axy", [0, 1, 2]),
        ({"echo": True, "prompt": "éa"}, "b", "éab", [0, 0, 0, 1, 2, 3]),
        ({"echo": True, "prompt": "<s>a"}, "b", "<s>ab", [0, 0, 3, 4, 5]),
        ({"echo": True, "prompt": [BOS, 0xD0, 97]}, "b", "<s>\ufffdab", [0, 3, 4, 5, 6]),
    ],
)
def test_offsets_index_the_returned_text(scripted, stream, body, reply, text, offsets):
    scripted.will_say(reply)
    returned, logprobs = complete(scripted, stream, **{"prompt": "x"} | body)
    assert (returned, logprobs["text_offset"]) == (text, offsets)


@pytest.mark.parametrize(
    ("prompt", "text", "tokens", "offsets"),
    [
        ("a a", "a a a", ["<s>", "a", " a", " a"], [0, 0, 1, 3]),
        ("e\u0301 a", "e\u0301 a a", ["<s>", "", "é", " a", " a"], [0, 0, 0, 2, 4]),
        ([4, 4], "a a a", ["a", " a", " a"], [0, 1, 3]),
    ],
)
def test_an_echo_lacks_what_the_tokenizer_added(sentencepiece, prompt, text, tokens, offsets):
    body = {"prompt": prompt, "echo": True, "max_tokens": 1, "logit_bias": {"4": 100}}
    returned, logprobs = complete(sentencepiece, **body)
    assert (returned, logprobs["tokens"], logprobs["text_offset"]) == (text, tokens, offsets)


def test_each_part_of_a_character_has_its_own_key(server, tiny):
    ids = [BOS, *"Привет, 世".encode()]
    _, logprobs = complete(server, prompt=ids, logprobs=20, max_tokens=1, temperature=0)
    top = load_oracle(tiny)(torch.tensor([ids])).logits[0, -1, :VOCAB_SIZE].log_softmax(0).topk(20)
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    expected = {f"bytes:\\x{i:02x}": logprob for i, logprob in pairs if 0x80 <= i < 245}
    (given,) = logprobs["top_logprobs"]
    assert (len(given), len(expected) > 1) == (20, True)
    assert {key: given[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert given[logprobs["tokens"][0]] == logprobs["token_logprobs"][0]


def test_of_two_tokens_with_one_text_the_chosen_one_keeps_it():
    top = [Candidate(7, b"a", -1.0), Candidate(8, b"a", -2.0), Candidate(9, b"a", -3.0)]
    entry, counts = TokenLogprob(8, b"a", -2.0, top), (Usage(1, 1, 0), SpeculationStats(1, 0, 0))
    piece = Completion(0, "a", [8], [entry], "length", *counts, text_offsets=[0])
    (given,) = CompletionLogprobs().describe(piece)["top_logprobs"]
    assert given() == {"token_id:7": -1.0, "a": -2.0, "token_id:9": -3.0}


def test_a_prompt_is_scored_as_transformers_scores_it(api, client, tiny):
    rows = load_oracle(tiny)(torch.tensor([HI_IDS])).logits[0, :-1, :VOCAB_SIZE].log_softmax(1)
    expected = []
    for token_id, row in zip(HI_IDS[1:], rows, strict=True):
        order = row.argsort(descending=True).tolist()
        expected.append(
            {
                i: (pytest.approx(row[i].item(), abs=1e-4), order.index(i) + 1)
                for i in [token_id, *order[:2]]
            }
        )

    request = {"model": "tiny", "max_tokens": 2, "extra_body": {"prompt_logprobs": 2}}
    chunks = list(api.chat.completions.create(messages=HI, stream=True, **request))
    assert not any(hasattr(chunk, "prompt_logprobs") for chunk in chunks[1:])
    for holder in (
        api.completions.create(prompt=HI_IDS, **request).choices[0],
        api.chat.completions.create(messages=HI, **request),
        chunks[0],
    ):
        first, *rest = holder.prompt_logprobs
        assert (first, rest[0][str(ord("u"))]["decoded_token"]) == (None, "u")
        given = [{int(i): (x["logprob"], x["rank"]) for i, x in each.items()} for each in rest]
        assert given == expected

    (answer,) = join(client.stream(HI, SamplingParams(max_tokens=2), prompt_logprobs=0))
    assert [(each.logprob, each.rank) for each in answer.prompt_logprobs] == [
        (None, None),
        *(each[token_id] for token_id, each in zip(HI_IDS[1:], expected, strict=True)),
    ]
