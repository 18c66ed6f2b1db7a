import itertools

import pytest
from tokenizers import SentencePieceBPETokenizer, decoders
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from specray import LLM, SamplingParams
from specray.api.query import Query
from specray.api.tokenizer import Tokenizer
from specray.config import DEFAULT_DRAFT_MODEL
from specray.models import hub
from specray.protocol.jobs import Output
from tests.support.tiny import BOS, OP, ST

TEXT = "한글🙂🙂é"


@pytest.fixture(scope="module")
def frontend(tiny):
    return LLM(tiny)._frontend


def stream(frontend, steps, finish="length", **sampling):
    """The text that each step's tokens release."""
    generation = frontend.start(Query([([0], SamplingParams(**sampling))]))
    texts = []
    for number, tokens in enumerate(steps, start=1):
        reason = finish if number == len(steps) else None
        output = Output(generation.jobs[0].id, list(tokens), [], reason, 0, 0, 0)
        texts += [piece.text for piece in generation.feed([output])]
    return texts


def test_characters_split_at_any_two_points_arrive_whole(frontend):
    raw = TEXT.encode()
    for a, b in itertools.combinations(range(1, len(raw)), 2):
        assert "".join(stream(frontend, [raw[:a], raw[a:b], raw[b:]])) == TEXT


def test_invalid_bytes_do_not_stall_the_stream(frontend):
    assert stream(frontend, [[0x80]] * 2000, finish=None) == ["\ufffd"] * 2000


def test_an_answer_cut_inside_a_character_loses_nothing(frontend):
    assert stream(frontend, [b"a\xed\x95"]) == ["a\ufffd"]


def test_the_start_of_a_stop_string_is_never_streamed(frontend):
    assert stream(frontend, [[*b"a", ST], [OP, *b"b"], b"c"], stop="STOP") == ["a", ""]


def test_a_false_start_is_released_later_or_at_the_end(frontend):
    assert stream(frontend, [[*b"a", ST], b"b", [ST]], stop="STOP") == ["a", "STb", "ST"]


@pytest.mark.parametrize(
    ("stops", "tokens", "expected"),
    [
        (["aab"], [b"a", b"a", b"a", b"b"], "a"),
        (["TOP", "STOP"], [[*b"a", ST, OP, *b"b"]], "a"),
        (["글"], [b"\xed\x95\x9c\xea", b"\xb8\x80"], "한"),
    ],
)
def test_the_earliest_stop_wins(frontend, stops, tokens, expected):
    assert "".join(stream(frontend, tokens, finish=None, stop=stops)) == expected


def test_bos_comes_once_in_a_chat_and_in_a_prompt(frontend):
    for prompt in ([{"role": "user", "content": "hi"}], "hi"):
        ids = frontend.start(Query([(prompt, SamplingParams())])).jobs[0].prompt_ids
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(tmp_path):
    vocab = ["<unk>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = SentencePieceBPETokenizer({token: i for i, token in enumerate(vocab)}, [("▁", "a")])
    core.model.byte_fallback = True
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    PreTrainedTokenizerFast(tokenizer_object=core._tokenizer).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    tokenizer = Tokenizer(tmp_path)
    ids = tokenizer.encode(f"aa a\n{TEXT}", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == f" aa a\n{TEXT}"


@pytest.mark.hub
def test_every_token_of_a_real_vocabulary_reads_as_transformers_reads_it():
    folder = hub.fetch_metadata(DEFAULT_DRAFT_MODEL)
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    ids = list(range(ours.size))
    expected = theirs.decode(ids, clean_up_tokenization_spaces=False)
    assert b"".join(map(ours.token_bytes, ids)).decode(errors="replace") == expected
