import openai
import pytest

from specray import SamplingParams
from tests.support.engines import limit_cache
from tests.support.in_process import InProcessServer
from tests.support.marks import on_both_servers

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
SETTINGS = {"seed": 3, "max_tokens": 24, "temperature": 0.7}
REQUEST = {"model": "tiny", **SETTINGS}


def test_a_completion(api, plain):
    reply = api.completions.create(prompt="hello", logprobs=2, **REQUEST)
    (expected,), (choice,) = plain("hello", SamplingParams(logprobs=2, **SETTINGS)), reply.choices
    assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
    logprobs = [each.logprob for each in expected.logprobs]
    assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=1e-4)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, len(logprobs))
    assert set(reply.speculation) == {"target_steps", "drafted_tokens", "accepted_tokens"}


@on_both_servers
def test_a_streamed_completion_of_several_prompts(api, plain):
    prompts, texts = [[1, 2], [3]], [""] * 4
    for chunk in api.completions.create(prompt=prompts, n=2, stream=True, **REQUEST):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [each.text for each in plain(prompts, SamplingParams(n=2, **SETTINGS))]
    assert chunk.speculation["drafted_tokens"]


@on_both_servers
def test_a_chat_whole_and_streamed(api, plain):
    (expected,) = plain([MESSAGES], SamplingParams(**SETTINGS))
    create = api.chat.completions.create
    (choice,) = create(messages=MESSAGES, logprobs=True, top_logprobs=3, **REQUEST).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [3] * len(
        expected.token_ids
    )

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(messages=MESSAGES, **options, **REQUEST)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason
    assert last.usage.completion_tokens == len(expected.token_ids)
    assert last.speculation["target_steps"]


def test_speculation_can_be_turned_off(api):
    off = {"speculation": {"enabled": False}}
    reply = api.completions.create(prompt="hello", extra_body=off, **REQUEST)
    steps = reply.usage.completion_tokens
    assert reply.speculation == {"target_steps": steps, "drafted_tokens": 0, "accepted_tokens": 0}


def test_a_profile_has_its_own_settings_and_totals(server, api):
    reply = api.completions.create(prompt="hello", **REQUEST | {"model": "tiny:short"})
    assert reply.model == "tiny:short"
    assert 0 < reply.speculation["drafted_tokens"] < reply.speculation["target_steps"]
    totals = server.metrics(profile="short", proposer="draft")
    assert totals["spec_decode_num_draft_tokens_total"] == reply.speculation["drafted_tokens"]


def test_a_prediction_is_drafted_and_counted(api):
    letters = dict.fromkeys(map(str, b"abcdefghijklmnopqrstuvwxyz"), 100)
    request = {"messages": MESSAGES, "logit_bias": letters, **REQUEST}
    text = api.chat.completions.create(**request).choices[0].message.content
    parts = [{"type": "text", "text": part} for part in (text[:9], "?", text[10:])]
    reply = api.chat.completions.create(
        prediction={"type": "content", "content": parts},
        extra_body={"speculation": {"proposers": []}},
        **request,
    )
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == text
    assert details.accepted_prediction_tokens == reply.speculation["accepted_tokens"] >= 12
    assert details.rejected_prediction_tokens > 0


@pytest.mark.ray
def test_models_health_and_status(server, api):
    assert [model.id for model in api.models.list()] == ["tiny", "tiny:short"]
    assert server.http.get("/health").status_code == 200
    workers = server.status()["workers"]
    assert [worker["role"] for worker in workers] == ["router", "target", "target", "draft"]
    assert all(set(each) == {"role", "replica", "node", "pid", "state"} for each in workers)
    assert len({worker["pid"] for worker in workers}) == 4
    (replica,) = server.status()["replicas"]
    assert api.models.list().data[0].max_model_len == replica["max_model_len"]


@on_both_servers
def test_an_unknown_model_is_not_found(api):
    with pytest.raises(openai.NotFoundError, match="only 'tiny'"):
        api.completions.create(model="other", prompt="a")


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("completions", "{", "not valid JSON"),
        ("completions", "[]", "JSON object"),
        ("completions", "{}", "prompt is required"),
        ("completions", '{"prompt": "a", "temperature": NaN}', "temperature"),
        ("completions", '{"prompt": "a", "temprature": 1}', "did you mean temperature"),
        ("completions", '{"prompt": "a", "best_of": 2}', "best_of is not supported"),
        ("completions", '{"prompt": "\\ud800"}', "lone surrogate"),
        ("completions", '{"prompt": "a", "min_tokens": 17}', "exceeds max_tokens"),
        ("completions", '{"prompt": "a", "speculation": {"num_tokens": 99}}', "num_tokens"),
        ("completions", '{"stream": true, "prompt": "' + "a" * 600 + '"}', "601 tokens"),
        ("chat/completions", '{"messages": []}', "messages"),
        ("chat/completions", '{"messages": [{"role": "user"}]}', "content is required"),
    ],
)
def test_a_bad_request_gets_400_and_its_cause(server, route, body, named):
    response = server.http.post(f"/v1/{route}", content=body)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_the_reported_context_is_what_a_small_cache_holds(tiny, monkeypatch):
    limit_cache(monkeypatch, num_blocks=5)
    with InProcessServer(model=tiny, block_size=16) as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 80
        assert server.http.post("/tokenize", json={"prompt": "a"}).json()["max_model_len"] == 80
        for length, status in [(79, 200), (80, 400)]:
            body = {"prompt": [1] * length, "max_tokens": 1}
            assert server.http.post("/v1/completions", json=body).status_code == status
