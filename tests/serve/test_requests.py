"""Requests as libraries write them, and what a refusal says."""

import json

import openai
import pytest

from specray import LLM, Client, SamplingParams, SpecrayError
from specray.api.limits import MAX_BODY_BYTES
from tests.support.replies import ScriptedServer, save_chat_model
from tests.support.tiny import BOS, END, TOOLS

HI = [{"role": "user", "content": "hi"}]
CHAT = {"messages": HI, "max_tokens": 1}
HINT = {"cache_control": {"type": "ephemeral"}}
SHOWS_ALL = "{# <tool_call> #}{{ {'tools': tools, 'messages': messages} | tojson }}"
# What LangChain and litellm search an error for, on their OpenAI and Anthropic paths.
OVERFLOW_PHRASES = [
    "context_length_exceeded",
    "this model's maximum context length is",
    "exceeds the context window",
    "prompt is too long",
]


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    """A server whose prompts are the JSON of all that the template was given."""
    with ScriptedServer(save_chat_model(tmp_path_factory.mktemp("mirror"), SHOWS_ALL)) as running:
        yield running


def shown(mirror, **body):
    mirror.will_say("ok")
    response = mirror.http.post("/v1/chat/completions", json=CHAT | body)
    assert response.status_code == 200, response.text
    return json.loads(mirror.replies.prompts[-1])


def after_call(arguments):
    call = {"id": "a" * 9, "type": "function", "function": {"name": "time", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "noon"}
    return [*HI, {"role": "assistant", "tool_calls": [call]}, result]


def test_keys_without_effect_leave_the_prompt_as_it_is(mirror):
    user, assistant, result = after_call('{"a": 1}')
    user = user | {"content": [{"type": "text", "text": "hi", "id": "lc_1", **HINT}], **HINT}
    assistant |= {"parsed": {"ok": True}, "annotations": [{"type": "url_citation"}], "images": []}
    assistant |= dict.fromkeys(["audio", "function_call", "refusal", "content"])
    assistant |= {"provider_specific_fields": {"refusal": None}, "id": "m", "status": "completed"}
    assistant["tool_calls"][0] |= {"index": 0, "extra_content": {"google": {}}}
    assistant["tool_calls"][0]["function"]["parsed_arguments"] = {"a": 1}
    hints = {"priority": 3, "request_id": "r", "prompt_cache_retention": "24h", "store": True}
    tools = [tool | HINT for tool in TOOLS]
    assert shown(mirror, messages=[user, assistant, result], tools=tools, **hints) == shown(
        mirror, messages=after_call('{"a": 1}'), tools=TOOLS
    )


def test_schemas_and_arguments_keep_keys_that_a_request_would_lose(mirror):
    arguments = {"user": "me", "priority": None, "metadata": {"index": []}}
    schema = {"type": "object", "properties": {"store": {"default": None}}, "required": []}
    tool = {"type": "function", "function": {"name": "time", "parameters": schema}}
    given = shown(mirror, messages=after_call(json.dumps(arguments)), tools=[tool])
    assert given["tools"] == [tool]
    assert given["messages"][1]["tool_calls"][0]["function"]["arguments"] == arguments


@pytest.mark.parametrize(
    "refusal", [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}]
)
def test_an_earlier_refusal_is_what_the_assistant_said(mirror, refusal):
    given = shown(mirror, messages=[*HI, {"role": "assistant", **refusal}, *HI])
    assert given["messages"][1] == {"role": "assistant", "content": "No."}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"city": "Os', {"city": "Os"}),
        ('{"days": [1, 2], "ci', {"days": [1, 2]}),
        ("{", {}),
        (" ", {}),
        ("null", {}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ("[1]", {"arguments": [1]}),
        ("{'a': 1}", {"arguments": "{'a': 1}"}),
        ('{"a": 1}{"b": 2}', {"arguments": '{"a": 1}{"b": 2}'}),
        ("[" * 100, {"arguments": "[" * 100}),
    ],
)
def test_a_conversation_goes_on_after_broken_arguments(mirror, arguments, expected):
    given = shown(mirror, messages=after_call(arguments))
    assert given["messages"][1]["tool_calls"][0]["function"]["arguments"] == expected
    with Client(mirror.grpc_address) as client:
        assert json.loads(client.detokenize(client.tokenize(after_call(arguments)))) == given


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"verbosity": "low"}, "verbosity"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"messages": None}, "messages"),
        ({"messages": [*HI, {"role": "robot", "content": ""}]}, "messages[1].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [HI[0] | {"audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"messages": [HI[0] | {"content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
        ({"tools": [{"function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"function": {"name": ""}}}, "tool_choice.function.name"),
        ({"stop": "x" * 2000}, "stop"),
        ({"min_tokens": 2}, "min_tokens"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"logprobs": True, "top_logprobs": 99}, "top_logprobs"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"speculation": {"num_tokens": 99}}, "speculation.num_tokens"),
        ({"model": "other"}, "model"),
    ],
)
def test_a_refusal_names_the_field_at_fault(server, body, param):
    response = server.http.post("/v1/chat/completions", json=CHAT | body)
    assert response.is_client_error
    assert response.json()["error"]["param"] == param


@pytest.mark.parametrize(
    ("length", "status", "code", "param"),
    [
        (600, 400, "invalid_request", "messages"),
        (100_000, 400, "invalid_request", "messages"),
        (MAX_BODY_BYTES, 413, "request_too_large", None),
    ],
)
def test_an_overflow_is_recognisable_at_any_length(api, client, length, status, code, param):
    messages = [{"role": "user", "content": "a" * length}]
    with pytest.raises(openai.APIStatusError) as over_http:
        api.chat.completions.create(model="tiny", messages=messages)
    with pytest.raises(SpecrayError) as over_grpc:
        client.generate(messages)
    error = over_http.value
    assert (error.status_code, error.code, error.param) == (status, code, param)
    for phrase in OVERFLOW_PHRASES:
        assert phrase in error.body["message"]
        assert phrase in str(over_grpc.value)


def test_an_overflow_gives_its_counts(tiny):
    with pytest.raises(SpecrayError, match="prompt is too long: 512 tokens > 511 maximum"):
        LLM(tiny).generate([1] * 512)


def test_top_p_of_zero_is_greedy(api, client, plain):
    (expected,) = plain("hello", SamplingParams(temperature=0, max_tokens=20))
    settings = {"top_p": 0, "temperature": 5, "max_tokens": 20}
    reply = api.completions.create(model="tiny", prompt="hello", **settings)
    assert reply.choices[0].text == expected.text
    assert client.generate("hello", SamplingParams(**settings))[0].text == expected.text


@pytest.mark.parametrize(
    "idle",
    [
        {"stop": ""},
        {"stop": []},
        {"stop": ["", "never"]},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False},
        {"tool_choice": "none"},
        {"functions": [], "logit_bias": {}, "logprobs": False, "top_logprobs": 0},
    ],
)
def test_an_empty_setting_changes_nothing(server, plain, idle):
    settings = {"seed": 1, "max_tokens": 8}
    (expected,) = plain([HI], SamplingParams(**settings))
    reply = server.http.post("/v1/chat/completions", json=CHAT | settings | idle).json()
    assert reply["choices"][0]["message"]["content"] == expected.text


def test_a_model_is_found_by_an_id_with_slashes_or_a_colon(mirror, api):
    (listed,) = mirror.http.get("/v1/models").json()["data"]
    assert "/" in listed["id"]
    assert mirror.http.get(f"/v1/models/{listed['id']}").json() == listed
    assert api.models.retrieve("tiny:short") == api.models.list().data[1]
    with pytest.raises(openai.NotFoundError, match="org/other"):
        api.models.retrieve("org/other")


@pytest.mark.parametrize(
    ("options", "ending"),
    [({"add_generation_prompt": False}, [END]), ({"continue_final_message": True}, [])],
)
def test_tokenize_takes_the_fields_that_change_a_prompt(server, client, options, ending):
    messages = [*HI, {"role": "assistant", "content": "Well"}]
    expected = [BOS, *b"user: hi", END, *b"assistant: Well", *ending]
    reply = server.http.post("/tokenize", json={"messages": messages, **options}).json()
    assert reply["tokens"] == client.tokenize(messages, **options) == expected
    (answer,) = client.generate(messages, SamplingParams(max_tokens=1), **options)
    assert answer.usage.prompt_tokens == len(expected)


def test_the_client_tokenizes_without_special_tokens(client):
    assert client.tokenize("hi", add_special_tokens=False) == list(b"hi")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "ab"),
        ({"skip_special_tokens": False}, "a<s>b"),
        ({"include_stop_str_in_output": True}, "ab!"),
    ],
)
def test_special_tokens_and_stop_strings_can_be_shown(mirror, options, expected):
    mirror.will_say("a<s>b!c", "a<s>b!c")
    reply = mirror.http.post("/v1/completions", json={"prompt": "x", "stop": "!", **options})
    with Client(mirror.grpc_address) as client:
        (answer,) = client.generate("x", SamplingParams(stop="!"), **options)
    assert reply.json()["choices"][0]["text"] == answer.text == expected
