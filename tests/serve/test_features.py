"""Formats, tools, echo and tokens through both protocols."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import jsonschema
import openai
import pydantic
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from specray import AsyncClient, Client, SamplingParams, SpecrayError, SpeculationParams
from specray.api.completion import join
from tests.api.test_structured import NESTED
from tests.support.in_process import InProcessServer
from tests.support.marks import on_both_servers
from tests.support.replies import save_chat_model
from tests.support.server import wait_for
from tests.support.tiny import BOS, END, TOOLS

HI = [{"role": "user", "content": "hi"}]
SEEDED = SamplingParams(seed=4, max_tokens=300)
WEATHER = {"type": "function", "function": {"name": "weather"}}


@pytest.mark.ray
def test_a_schema_gives_one_text_over_http_grpc_and_on_one_rank(api, client, plain):
    format_ = {
        "type": "json_schema",
        "json_schema": {"name": "pet", "schema": NESTED, "strict": True},
    }
    (expected,) = plain(HI, SEEDED, response_format=format_)
    jsonschema.validate(json.loads(expected.text), NESTED)
    reply = api.chat.completions.create(model="tiny", messages=HI, seed=4, response_format=format_)
    assert reply.choices[0].message.content == expected.text
    assert client.generate(HI, SEEDED, response_format=format_)[0].text == expected.text


def test_the_openai_package_parses_into_its_own_model(api):
    class Answer(pydantic.BaseModel):
        certain: bool

    reply = api.chat.completions.parse(model="tiny", messages=HI, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed, Answer)


def test_vllms_older_fields(api):
    reply = api.completions.create(model="tiny", prompt="a", extra_body={"guided_choice": ["up"]})
    assert reply.choices[0].text == "up"


@pytest.fixture
def roomy_server(tmp_path):
    """Tools take more of a prompt than the usual tiny model has room for."""
    with InProcessServer(model=save_chat_model(tmp_path), served_model_name="tiny") as running:
        yield running


def test_a_call_whole_streamed_over_grpc_and_sent_back(roomy_server):
    api = openai.OpenAI(
        base_url=f"{roomy_server.url}/v1", api_key="none", http_client=roomy_server.http
    )
    request = {"model": "tiny", "messages": HI, "seed": 4, "tools": TOOLS, "tool_choice": WEATHER}
    (choice,) = api.chat.completions.create(**request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    with api.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    history = [
        *HI,
        choice.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "rain"},
    ]
    (again,) = api.chat.completions.create(**request | {"messages": history}).choices
    with Client(roomy_server.grpc_address) as client:
        (over_grpc,) = join(client.stream(history, SEEDED, tools=TOOLS, tool_choice=WEATHER))
    assert over_grpc.tool_calls[0].arguments == again.message.tool_calls[0].function.arguments


@pytest.mark.ray
def test_a_schema_that_is_slow_to_compile_holds_up_nobody(server, client):
    """Compiling takes as long as hundreds of small requests, so ten of them must overtake it."""

    def ask(word):
        return client.generate("a", structured_outputs={"choice": [word]})[0].text

    names = [f"{i * 7919 % 10007}field{i}" for i in range(6000)]
    heavy = {"type": "object", "properties": {name: {} for name in names}}
    heavy["required"] = names
    short, words = SamplingParams(max_tokens=2), [f"ok{i}" for i in range(10)]
    assert ask("ok") == "ok"  # the first grammar also loads the tokenizer
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(client.generate, "a", short, structured_outputs={"json": heavy})
        wait_for(lambda: server.status()["requests"], 30, "the slow request")
        assert list(map(ask, words)) == words
        assert not slow.done()
    assert slow.exception() is None or "format" in str(slow.exception())


@pytest.mark.ray
def test_echo_on_two_ranks(api, client, plain):
    sampling = SamplingParams(max_tokens=0, logprobs=1)
    expected = [each.logprob for each in plain("hello", sampling, echo=True)[0].logprobs]
    reply = api.completions.create(
        model="tiny", prompt="hello", echo=True, logprobs=1, max_tokens=0
    )
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("hello", 0)
    over_grpc = [each.logprob for each in client.generate("hello", sampling, echo=True)[0].logprobs]
    for logprobs in (reply.choices[0].logprobs.token_logprobs, over_grpc):
        assert logprobs[0] is None
        assert logprobs[1:] == pytest.approx(expected[1:], abs=1e-4)


def test_null_is_absent_and_cached_tokens_are_counted_by_salt(api):
    nulls = dict.fromkeys(
        ["n", "stop", "seed", "top_p", "logprobs", "logit_bias", "tools", "stream"]
    )

    def cached(salt):
        messages = [{"role": "developer", "content": [{"type": "text", "text": "z" * 40}]}, *HI]
        reply = api.chat.completions.create(
            model="tiny",
            messages=messages,
            max_completion_tokens=2,
            extra_body=nulls | {"cache_salt": salt},
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("one", "two", "one")] == [0, 0, 64]


def test_tokenize_and_detokenize(server, client):
    def post(route, **body):
        return server.http.post(route, json=body).json()

    chat = [BOS, *b"user: hi", END, *b"assistant: "]
    assert post("tokenize", prompt="hi") == {
        "count": 3,
        "max_model_len": 512,
        "tokens": [BOS, *b"hi"],
    }
    assert post("tokenize", prompt="hi", add_special_tokens=False)["tokens"] == list(b"hi")
    assert post("tokenize", messages=HI)["tokens"] == client.tokenize(HI) == chat
    assert (
        post("detokenize", tokens=chat)["prompt"]
        == client.detokenize(chat)
        == "<s>user: hi<|end|>assistant: "
    )


def test_the_async_client_gives_what_the_sync_one_does(server, client):
    async def ask():
        async with AsyncClient(server.grpc_address) as other:
            with pytest.raises(SpecrayError, match="999 is no token id"):
                await other.generate([999])
            assert await other.detokenize(await other.tokenize("hi")) == "<s>hi"
            assert (await other.status())["ready"]
            return [
                *await other.generate(HI, SEEDED),
                *join([p async for p in other.stream(HI, SEEDED)]),
            ]

    assert [each.text for each in asyncio.run(ask())] == [client.generate(HI, SEEDED)[0].text] * 2


def test_a_trace_names_each_tokens_source(client):
    drafts = SpeculationParams(proposers=["draft"])
    (answer,) = join(client.stream(HI, SEEDED, drafts, trace=True))
    sources = [origin.source for origin in answer.origins]
    assert "".join(origin.text for origin in answer.origins) == answer.text
    assert sources.count("draft") == answer.speculation.accepted_tokens > 0
    assert set(sources) == {"draft", "target"}


@on_both_servers
def test_standard_health(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        health = HealthStub(channel)
        assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        watching = health.Watch(HealthCheckRequest(service="specray.v1.Inference"))
        assert next(watching).status == HealthCheckResponse.SERVING
        watching.cancel()
        with pytest.raises(grpc.RpcError) as error:
            health.Check(HealthCheckRequest(service="other"))
    assert error.value.code() == grpc.StatusCode.NOT_FOUND
