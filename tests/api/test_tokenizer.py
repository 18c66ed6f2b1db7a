"""Tokenizers, in the files that publishers really ship."""

import base64
import json
import shutil

import pytest
import sentencepiece
import tiktoken
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from specray import LLM, SamplingParams
from specray.api.options import Options
from specray.api.template import ChatTemplate
from specray.api.tokenizer import Tokenizer
from specray.errors import ConfigError, ContextOverflowError, InvalidRequestError
from specray.resolved import ChatSettings
from tests.support.tiny import BOS, END, EOS, TEMPLATE, edit_json, save_tokenizer

TEXTS = ["the theatre's 12345 CamelCase HTTPServer", "a中文b\n\n  the\tend ", "Öl 🙂 I'LL"]
# The later merges cross the places where one rule for splitting words differs from another.
RANKS = [bytes([byte]) for byte in range(256)]
RANKS += [b"th", b"the", b" the", b"lC", b"34", b"45", b"e'", b"a\xe4", b"\x87b", b"PS", b"\n\n"]
KIMI_CODE = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
KIMI_WORDS = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def encoding(pattern, special_tokens):
    ranks = {token: rank for rank, token in enumerate(RANKS)}
    return tiktoken.Encoding(
        "", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special_tokens
    )


def write_ranks(folder):
    rows = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(RANKS))
    (folder / "tiktoken.model").write_bytes(b"".join(rows))


def test_stored_truncation_and_padding_never_apply(folder):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.enable_truncation(8, direction="left")
    core.enable_padding(length=64, pad_id=EOS, pad_token="</s>")
    core.save(str(folder / "tokenizer.json"))
    content = "a long text that names <|end|>"
    template = ChatTemplate(Tokenizer(folder))
    token_ids, _ = template.encode([{"role": "user", "content": content}], Options())
    assert token_ids == [BOS, *f"user: {content}".encode(), END, *b"assistant: "]
    assert Tokenizer(folder).encode(content[:20]) == [BOS, *content[:20].encode()]
    forced = content[:22]
    assert LLM(folder).generate("a", structured_outputs={"choice": [forced]})[0].text == forced


def test_a_grammar_needs_no_tokenizer_json(folder):
    core = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    (folder / "merges.txt").write_text("S T\nO P\n")
    special = {each["content"]: each["id"] for each in core["added_tokens"]}
    write(folder, vocab=core["model"]["vocab"] | special)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="</s>")
    assert LLM(folder).generate("a", structured_outputs={"choice": ["STOP"]})[0].text == "STOP"


def test_a_sentencepiece_model_is_converted(tmp_path):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS),
            model_writer=file,
            model_type="bpe",
            vocab_size=310,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    (tmp_path / "tokenizer.model.v3").touch()
    settings = {"tokenizer_class": "LlamaTokenizer"}
    write(tmp_path, config={"model_type": "llama"}, tokenizer_config=settings)
    oracle = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"), add_bos=True)
    texts = [*TEXTS, " the  end"]
    assert list(map(Tokenizer(tmp_path).encode, texts)) == oracle.encode(texts)


def save_pieces(folder, style, special_tokens):
    """A tokenizer as SentencePiece's are converted, in one of the ways that are in use."""
    vocab = {piece: i for i, piece in enumerate(["▁", *map(chr, range(33, 127)), "▁a", "▁b"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a"), ("▁", "b")]))
    if style == "normalizer":
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    core.add_special_tokens(special_tokens)
    core.save(str(folder / "tokenizer.json"))
    write(folder, tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast"})
    return core


@pytest.mark.parametrize("style", ["first", "always", "normalizer"])
@pytest.mark.parametrize("strips", [False, True])
def test_a_special_tokens_name_is_tokenized_as_if_there_were_no_such_token(tmp_path, style, strips):
    turn = tokenizers.AddedToken("<turn>", lstrip=strips, rstrip=strips, normalized=False)
    oracle = save_pieces(tmp_path, style, [turn])
    save_pieces(tmp_path, style, [turn, "<secret>"])
    source = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}<turn>b"
    template = ChatTemplate(Tokenizer(tmp_path), ChatSettings(source))
    for text in ["a<secret>b", " a <secret> b ", "<secret>"]:
        token_ids, _ = template.encode([{"role": "user", "content": text}], Options())
        assert token_ids == oracle.encode(f"<turn>{text}<turn>b").ids


def test_a_reply_drops_sentencepieces_first_space_and_a_completion_keeps_it(folder):
    core = save_pieces(folder, "first", ["<s>", "</s>", "<|end|>"])
    llm = LLM(folder, chat_template="{{ messages[0].content }}")
    sampling = SamplingParams(temperature=0, max_tokens=2, logit_bias={core.token_to_id("▁a"): 100})
    assert llm.generate([{"role": "user", "content": "b"}], sampling)[0].text == "a a"
    assert llm.generate("b", sampling)[0].text == " a a"


def test_where_a_space_is_the_tokens_own_a_text_starts_with_it(folder):
    assert Tokenizer(folder).first_token_bytes(ord(" ")) == b" "


@pytest.mark.parametrize("text", ["a" * 10_000, "<s>" * 4000], ids=["plain", "special"])
def test_a_prompt_too_long_to_tokenize_overflows_the_context(tiny, text):
    with pytest.raises(ContextOverflowError, match="maximum context length is 512 tokens"):
        LLM(tiny).generate([{"role": "user", "content": text}])


@pytest.mark.parametrize("model_type", ["kimi_k2", "kimi_k25"])
def test_kimis_ranks_are_converted_without_its_code(tmp_path, model_type):
    special = {"[BOS]": len(RANKS), "[EOS]": len(RANKS) + 1, "<think>": len(RANKS) + 5}
    added = {i: {"content": name, "special": name != "<think>"} for name, i in special.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "auto_map": KIMI_CODE, "eos_token": "[EOS]"}
    write(tmp_path, tokenizer_config=settings | {"added_tokens_decoder": added})
    write(tmp_path, config={"model_type": model_type, "auto_map": {"AutoConfig": "own.Config"}})
    write_ranks(tmp_path)
    tokenizer, oracle = Tokenizer(tmp_path), encoding(KIMI_WORDS, special)
    for text in [*TEXTS, "[BOS]the<think>a[EOS]"]:
        token_ids = tokenizer.encode(text)
        assert token_ids == oracle.encode(text, allowed_special="all")
        assert b"".join(map(tokenizer.token_bytes, token_ids)).decode() == text
    assert tokenizer.eos_ids == [special["[EOS]"]]
    assert "<think>" not in tokenizer.special_tokens


def test_a_tekken_file_is_converted(tmp_path):
    pattern, special = r" ?\p{L}+|\p{N}|\s+|.", ["<unk>", "<s>", "</s>"]
    tekken = {
        "config": {"pattern": pattern, "default_num_special_tokens": 5},
        "special_tokens": [{"rank": i, "token_str": name} for i, name in enumerate(special)],
        "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in RANKS],
    }
    write(tmp_path, config={"model_type": "mistral3"}, tekken=tekken)
    tokenizer, oracle = Tokenizer(tmp_path), encoding(pattern, {})
    for text in TEXTS:
        assert tokenizer.encode(text) == [1, *(rank + 5 for rank in oracle.encode(text))]
    assert tokenizer.eos_ids == [2]


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("other.model", {}, "has no tokenizer.json"),
        ("tiktoken.model", {}, "how text is split"),
        ("tokenizer.model", {}, "cannot be converted"),
        ("tokenizer.model", {"tokenizer_class": "Own", "auto_map": KIMI_CODE}, "never run"),
    ],
)
def test_what_cannot_be_converted_points_to_the_flag(tmp_path, name, settings, named):
    write(tmp_path, config={"model_type": "llama"}, tokenizer_config=settings)
    (tmp_path / name).write_text("?")
    with pytest.raises(ConfigError, match=named) as refusal:
        Tokenizer(tmp_path)
    assert "--tokenizer" in str(refusal.value)


@pytest.mark.parametrize("names_code", [False, True])
def test_a_config_that_transformers_does_not_know_runs_no_code(folder, names_code):
    config = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.Config"}}
    write(
        folder, config=config | {"rope_scaling": {"type": "yarn", "factor": 32}, "rope_theta": 5e4}
    )
    if names_code:
        edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map=KIMI_CODE)
    assert Tokenizer(folder).encode("hi") == [BOS, *b"hi"]


@pytest.mark.parametrize(
    ("generation", "config", "expected"),
    [
        ({"eos_token_id": [7, 8]}, {"eos_token_id": 9}, [7, 8]),
        ({"top_k": 3}, {"eos_token_id": [9, 7]}, [7, 9]),
        ({}, {"eos_token_id": None, "text_config": {"eos_token_id": [7, 8]}}, [7, 8]),
        ({}, {"eos_token_id": 50256}, []),
    ],
)
def test_only_the_ids_that_the_model_names_end_an_answer(tmp_path, generation, config, expected):
    """So `<|end|>`, which gpt-oss writes between the parts of an answer, does not."""
    save_tokenizer(tmp_path / "words")
    write(tmp_path, generation_config=generation, config=config)
    assert Tokenizer(tmp_path / "words", tmp_path).eos_ids == [*expected, EOS]


def test_a_model_without_a_template_takes_prompts_only(folder):
    (folder / "chat_template.jinja").unlink()
    llm, sampling = LLM(folder), SamplingParams(max_tokens=3, ignore_eos=True)
    assert len(llm.generate("hi", sampling)[0].token_ids) == 3
    with pytest.raises(InvalidRequestError, match="no chat template"):
        llm.generate([{"role": "user", "content": "hi"}])


def test_a_wrappers_template_may_be_its_processors(folder):
    (folder / "chat_template.jinja").unlink()
    write(folder, chat_template={"chat_template": TEMPLATE})
    assert Tokenizer(folder).hf.chat_template == TEMPLATE


def test_the_given_tokenizer_serves_a_pair_that_has_none(folder, tiny):
    (folder / "tokenizer.json").unlink()
    llm = LLM(folder, speculative_model=folder, tokenizer=tiny, num_speculative_tokens=2)
    sampling = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
    assert llm.generate("hi", sampling)[0].text == LLM(tiny).generate("hi", sampling)[0].text
