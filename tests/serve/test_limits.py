"""Large requests: what is refused, and what leaves the event loop."""

import json
import threading

import grpc
import pytest

from specray import SamplingParams
from specray.api import chat_format, generation
from specray.api.dialects.anthropic.requests import MessagesBody
from specray.api.dialects.grpc import convert
from specray.api.dialects.openai import logprobs
from specray.api.dialects.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from specray.api.dialects.responses.requests import ResponsesBody
from specray.api.messages import Conversation
from specray.api.options import Options
from specray.api.proto import inference_pb2 as pb
from specray.api.proto.inference_pb2_grpc import InferenceStub
from specray.api.schemas import Schema
from specray.errors import InvalidRequestError
from tests.support.replies import ScriptedServer, save_chat_model

USER = {"role": "user", "content": "Hi"}
BODIES = [CompletionBody, ChatBody, TokenizeBody, DetokenizeBody, ResponsesBody, MessagesBody]


def optional(count, **keywords):
    properties = {f"p{i}": {"const": 1} for i in range(count)}
    return {"type": "object", "properties": properties, **keywords}


def tool(schema, name="f"):
    return {"function": {"name": name, "parameters": schema, "strict": True}}


def choose_tools(tools, choice):
    options = Options(tools=tools, tool_choice=choice)
    return chat_format.choose_chat_format(options, "", USER, None, chat_format.Hermes()).tools


@pytest.fixture
def threads_of(monkeypatch):
    """Makes a function note each thread that calls it."""

    def watch(owner, name):
        threads, function = set(), getattr(owner, name)

        def noting(*arguments):
            threads.add(threading.current_thread())
            return function(*arguments)

        monkeypatch.setattr(owner, name, noting)
        return threads

    return watch


def find_eager_lists(schema, path=""):
    """The fields whose lists get an error for each wrong item."""
    if isinstance(schema, dict):
        is_checked = schema.get("type") == "list" and schema["items_schema"]["type"] != "any"
        if is_checked and not schema.get("fail_fast"):
            yield path
        for key, each in schema.items():
            if key not in ("metadata", "default"):
                is_field = isinstance(each, dict) and each.get("type") == "model-field"
                yield from find_eager_lists(each, key if is_field else path)
    elif isinstance(schema, list | tuple):
        for each in schema:
            yield from find_eager_lists(each, path)


@pytest.mark.parametrize("body_type", [*BODIES, Conversation])
def test_every_list_in_a_body_stops_at_its_first_fault(body_type):
    assert list(find_eager_lists(body_type.__pydantic_core_schema__)) == []


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/completions", {"prompt": ["a"] * 1025}, "prompts times n"),
        ("/v1/completions", {"prompt": "a", "speculation": {"proposers": [0] * 65}}, "at most 64"),
        ("/v1/chat/completions", {"metadata": [None] * 500_000}, "500,000 keys and values"),
        ("/v1/responses", {"metadata": [None] * 500_000}, "500,000 keys and values"),
        ("/v1/messages", {"metadata": [None] * 500_000}, "500,000 keys and values"),
        ("/v1/completions", {"prompt": "a", "guided_json": optional(1001)}, "1,001 optional"),
        ("/v1/completions", {"prompt": "a", "guided_regex": "a" * 300_000}, "256 KiB"),
    ],
)
def test_a_refusal_names_its_limit(server, path, fields, cause):
    response = server.http.post(path, json=fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_the_arguments_of_all_past_calls_share_one_limit(server):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [None] * 300_000})}}
    messages = [USER, {"role": "assistant", "tool_calls": [call, call]}]
    response = server.http.post("/tokenize", json={"messages": messages})
    assert "500,000 keys and values" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("method", "build", "cause"),
    [
        ("Generate", lambda: pb.GenerateRequest(sampling={"stop": [""] * 500_001}), "500,000 keys"),
        ("Tokenize", lambda: pb.TokenizeRequest(allowed_tools=[""] * 500_001), "500,000 keys"),
        ("Detokenize", lambda: pb.DetokenizeRequest(token_ids=bytes(3_000_001)), "3,000,000 token"),
    ],
)
def test_grpc_has_the_same_limits(server, method, build, cause):
    with (
        grpc.insecure_channel(server.grpc_address) as channel,
        pytest.raises(grpc.RpcError) as info,
    ):
        getattr(InferenceStub(channel), method)(build())
    assert info.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in info.value.details()


def test_many_tokens_decode_as_few_do(server, client):
    token_ids = client.tokenize("é STOP<|end|>")
    text = client.detokenize(token_ids)
    assert client.detokenize(token_ids * 9000) == text * 9000
    assert server.http.post("/detokenize", json={"tokens": token_ids * 9000}).json() == {
        "prompt": text * 9000
    }


def test_the_most_optional_properties_can_be_answered(client):
    shape = {"json": optional(1000, additionalProperties=False)}
    sampling = SamplingParams(max_tokens=16, logit_bias={ord("}"): -100})
    (answer,) = client.generate("a", sampling, structured_outputs=shape)
    assert answer.text.startswith('{"p')


def test_a_required_property_ends_a_row_of_optional_ones():
    assert Schema(optional(1200, required=["p600"])).is_exact


def test_too_many_alternatives_from_several_objects_are_named_too(client):
    halves = [{"properties": {f"{half}{i}": {"const": 1} for i in range(600)}} for half in "ab"]
    with pytest.raises(InvalidRequestError, match="too many alternatives"):
        client.generate("a", structured_outputs={"json": {"type": "object", "allOf": halves}})


@pytest.mark.parametrize(
    ("schema", "seconds", "cause"),
    [
        (optional(1), 0, "take more than 0 s to compile"),
        (optional(1001), 3, "optional properties"),
        (optional(1, description="a" * 3_000_000), 3, "larger than 256 KiB"),
    ],
)
def test_past_a_limit_a_forced_tool_is_refused_and_a_strict_one_only_checked(
    monkeypatch, schema, seconds, cause
):
    monkeypatch.setattr(chat_format, "MAX_SCHEMAS_S", seconds)
    with pytest.raises(InvalidRequestError, match=cause):
        choose_tools([tool(schema)], "required")
    freed = choose_tools([tool(schema)], "auto")["f"].schema
    assert freed.enforced == {"type": "object"}
    assert freed.find_violation('{"p0": 1}') is None
    assert "1 was expected" in freed.find_violation('{"p0": 2}')


@pytest.mark.parametrize(("length", "is_on_loop"), [(4, True), (100, False)])
def test_only_a_large_reply_leaves_the_loop(server, client, threads_of, length, is_on_loop):
    places = [(generation._Choice, "feed"), (logprobs, "_key_by_id"), (convert, "_write_logprob")]
    watched = [threads_of(*place) for place in places]
    body = {"prompt": "a" * length, "prompt_logprobs": 20, "max_tokens": 1}
    for streams in (False, True):
        server.http.post("/v1/completions", json=body | {"stream": streams}).raise_for_status()
    for ask in (client.generate, client.stream):
        list(ask(body["prompt"], SamplingParams(max_tokens=1), prompt_logprobs=20))
    for threads in watched:
        assert {thread is server._thread for thread in threads} == {is_on_loop}


def test_an_answer_and_a_call_are_checked_off_the_loop(tmp_path, threads_of):
    unique = {"type": "array", "uniqueItems": True}
    requests = {
        "[1, 2]": {"guided_json": unique},
        '<tool_call>\n{"name": "f", "arguments": {"p0": 1}}\n</tool_call>': {
            "tools": [tool(optional(1))]
        },
    }
    with ScriptedServer(save_chat_model(tmp_path)) as server:
        threads = threads_of(Schema, "find_violation")
        for reply, fields in requests.items():
            threads.clear()
            server.will_say(reply)
            body = {"messages": [USER], "temperature": 0, "stream": True, **fields}
            server.http.post("/v1/chat/completions", json=body).raise_for_status()
            assert threads
            assert server._thread not in threads
