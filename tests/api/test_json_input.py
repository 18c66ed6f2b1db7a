"""A request's JSON is counted before it is parsed, and each limit names itself."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specray.api import json_input
from specray.api.json_input import counting_together, load_body, load_json
from specray.errors import InvalidRequestError

TEXTS = st.text('\\"[{,:tfné\n😀', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
)


def flatten(value):
    """Every key and value."""
    yield value
    if isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from flatten(each)


def repeat(item, count):
    return f"[{','.join([item] * count)}]"


def load(text):
    return load_body(text.encode())


@given(VALUES, st.integers(1, 9), st.booleans())
def test_the_count_is_that_of_the_parsed_value_wherever_chunks_end(value, chunk_chars, is_ascii):
    items = list(flatten(value))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "_CHUNK_CHARS", chunk_chars)
        counts = json_input._count(json.dumps(value, ensure_ascii=is_ascii), 10**6)
    assert counts.num_items == len(items)
    assert counts.num_containers == sum(isinstance(each, dict | list) for each in items)
    assert counts.num_scalars == sum(isinstance(each, str | bool | None) for each in items)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("item", "count", "cause"),
    [
        ("[]", 500_001, "500,000 keys and values"),
        ('"\\""', 500_001, "500,000 keys and values"),
        ("null", 500_001, "500,000 keys and values"),
        ("1", 3_500_001, "3,000,000 token ids"),
    ],
)
def test_too_many_items_are_refused_unparsed(monkeypatch, encoding, item, count, cause):
    monkeypatch.setattr(json_input, "_parse", None)
    with pytest.raises(InvalidRequestError, match=cause):
        load_body(f'{{"prompt": {repeat(item, count)}}}'.encode(encoding))


def test_only_token_ids_may_be_more():
    ids = repeat("7", 500_001)
    assert len(load(f'{{"tokens": {ids}}}')["tokens"]) == 500_001
    assert len(load(f'{{"prompt": [[1], {ids}]}}')["prompt"][1]) == 500_001
    with pytest.raises(InvalidRequestError, match="500,000 keys and values"):
        load(f'{{"metadata": {ids}}}')


def test_punctuation_within_a_string_does_not_count():
    code = 'f("a\\\\", [1, {}]), ' * 300_000
    assert load(json.dumps({"prompt": code})) == {"prompt": code}


@pytest.mark.parametrize(
    ("write", "limit", "cause"),
    [
        (lambda n: json.dumps(dict.fromkeys(range(n))), 20_000, "object of more than 20,000 keys"),
        (lambda n: "9" * n, 400, "integer of more than 400 digits"),
        (lambda n: "[" * n + "]" * n, 64, "more than 64 levels"),
    ],
)
def test_a_limit_is_exact(write, limit, cause):
    assert load(write(limit)) == json.loads(write(limit))
    with pytest.raises(InvalidRequestError, match=cause):
        load(write(limit + 1))


def test_texts_that_count_together_share_the_limit():
    text = repeat("null", 300_000)
    with counting_together():
        load_json(text, "it")
        with pytest.raises(InvalidRequestError, match="500,000 keys and values"):
            load_json(text, "it")
    assert len(load_json(text, "it")) == 300_000
