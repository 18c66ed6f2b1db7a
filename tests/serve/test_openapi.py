"""/openapi.json against the server that it describes."""

import json
from importlib.metadata import version
from unittest.mock import Mock

import httpx
import pytest
from httpx_sse import EventSource
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from specray.api.dialects.app import build_routes
from specray.errors import OverloadedError, UnavailableError
from specray.serve.gateway import Gateway
from tests.support.replies import ScriptedServer, save_chat_model
from tests.support.tiny import TOOLS

KEY = "a-key"
TEMPLATE = (
    "{# <tool_call> <think> #}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}assistant: "
)
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
ANSWER = f"<think>Hm.</think>I will look.{CALL}"

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
HI = [{"role": "user", "content": "Hi"}]
LEAST = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": HI},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI, "max_tokens": 200},
    COUNT: {"messages": HI},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5, 6]},
}
SHORT = {CHAT: {"max_tokens": 1}, RESPONSES: {"max_output_tokens": 1}, MESSAGES: {"max_tokens": 1}}
FUNCTION, SCHEMA = TOOLS[0]["function"], {"type": "object"}
WITH_TOOLS = {
    COMPLETIONS: {},
    CHAT: {"tools": TOOLS},
    RESPONSES: {"tools": [{"type": "function", **FUNCTION}]},
    MESSAGES: {"tools": [{"name": "weather", "input_schema": FUNCTION["parameters"]}]},
}
TEXT, IMAGE = {"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "x"}}
PAST_CALL = {"id": "1", "function": {"name": "weather", "arguments": "{}"}, "index": 0}
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": "rain"}


def turn(role, content, **fields):
    return {"messages": [*HI, {"role": role, "content": content, **fields}]}


def item(**fields):
    return {"input": [*HI, fields]}


# Each pair has fields that the server takes, and then fields that it refuses.
SAMPLING = (
    [
        {},
        {"temperature": 0, "top_k": -1, "seed": 3, "logit_bias": {"5": 1.5}},
        {"model": None, "stream": None, "stop": None, "presence_penalty": None, "other": None},
        {"user": "me", "metadata": {"a": "b"}, "store": True, "best_of": 1, "functions": []},
        {"stop": "x"},
        {"stop": ["x", ""]},
        {"speculation": {"num_tokens": "auto", "proposers": ["lookup"], "enabled": None}},
        {"speculation": {"num_tokens": 3, "proposers": "none"}},
        {"prediction": "Hello"},
        {"prediction": {"type": "content", "content": [TEXT]}},
        {"structured_outputs": {"choice": ["a"], "regex": None}},
        {"structured_outputs": {"json": json.dumps({"type": "null"})}},
    ],
    [
        {"other": 1},
        {"other": {}},
        {"best_of": 2},
        {"temperature": -1},
        {"temperature": "hot"},
        {"model": 1},
        {"stop": 1},
        {"stop": ["x"] * 65},
        {"logit_bias": {"five": 1}},
        {"speculation": {"num_tokens": 33}},
        {"speculation": {"proposers": "oracle"}},
        {"speculation": {"other": None}},
        {"prediction": {"content": "Hello"}},
        {"cache_salt": 1},
        {"structured_outputs": {}},
        {"structured_outputs": {"choice": ["a"], "regex": "a"}},
    ],
)
OPENAI = (
    [
        {"guided_choice": ["a"]},
        {"stream_options": {"include_usage": None, "include_obfuscation": False}},
        {"response_format": {"type": "text"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}}},
    ],
    [
        {"guided_regex": 1},
        {"n": 0},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "text", "json_schema": {"schema": SCHEMA}}},
    ],
)
CONVERSATION = (
    [
        turn("developer", [TEXT | {"cache_control": {}}], name="me"),
        turn("assistant", None, tool_calls=[PAST_CALL], refusal=None, id="1", annotations=[]),
        turn("assistant", [{"type": "refusal", "refusal": "No"}]),
        turn("tool", "rain", tool_call_id="1"),
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"reasoning_effort": "low", "chat_template_kwargs": {"a": 1}, "tools": None},
    ],
    [
        {"messages": []},
        {"messages": None},
        turn("wizard", "Hi"),
        turn("user", None),
        turn("user", [IMAGE]),
        turn("user", "Hi", other=1),
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"function": {"name": "a b"}}]},
        {"tool_choice": "any"},
        {"reasoning_effort": "some"},
    ],
)
PROMPTS = (
    [{"prompt": each} for each in (["a", "b"], [5, 6], [[5], [6]])] + [{"logprobs": 2}],
    [{"prompt": each} for each in (None, [], 5, ["a", 5], [[]], ["a"] * 1025)],
)
CHAT_ONLY = (
    [{"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 5}],
    [{"logprobs": 2}, {"top_logprobs": 21}, {"echo": True}, {"max_tokens": 0}, {"prompt": "Hi"}],
)
RESPONSES_ONLY = (
    [
        item(type="message", role="assistant", content=[{"type": "output_text", "text": "A"}], a=1),
        item(type="reasoning", summary=[{"type": "summary_text", "text": "Hm"}], content=None),
        item(type="function_call", call_id="1", name="weather", arguments="{}"),
        item(type="function_call_output", call_id="1", output="rain"),
        {"tools": [{"name": "a"}], "tool_choice": {"type": "function", "name": "a"}},
        {"tools": [{"type": "namespace", "name": "n", "tools": [{"name": "a"}]}]},
        {"text": {"format": {"type": "json_schema", "schema": SCHEMA}, "verbosity": "low"}},
        {"reasoning": {"effort": "low", "summary": "auto"}, "truncation": "auto"},
        {"background": False, "previous_response_id": None, "stream_options": {"other": 1}},
    ],
    [
        {"input": 5},
        item(id="1"),
        item(type="web_search_call"),
        item(call_id="1", output="rain"),
        item(role="user", content=[{"type": "input_image"}]),
        {"tools": [{"type": "web_search"}]},
        {"text": {"format": {}}},
        {"previous_response_id": "resp_1"},
        {"background": True},
        {"max_tokens": 5},
        {"n": 2},
    ],
)
ANTHROPIC = (
    [
        {"system": "Be brief.", "stop_sequences": ["x"], "context_management": {}},
        {"system": [TEXT | {"cache_control": {"type": "ephemeral"}}]},
        turn("assistant", [{"type": "thinking", "thinking": "Hm", "signature": "s"}, TEXT]),
        {
            "messages": [
                *turn("assistant", [USE])["messages"],
                {"role": "user", "content": [RESULT]},
            ]
        },
        WITH_TOOLS[MESSAGES] | {"tool_choice": {"type": "tool", "name": "weather"}},
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    ],
    [
        turn("user", [IMAGE]),
        turn("user", [USE]),
        turn("assistant", [RESULT]),
        turn("tool", "rain"),
        {"tools": [{"type": "bash_20250124", "name": "bash"}]},
        WITH_TOOLS[MESSAGES] | {"tool_choice": {"type": "tool"}},
        {"n": 2},
        {"logprobs": 1},
        {"thread": {"type": "create"}},
    ],
)
TOKENIZE = tuple([{"prompt": None, "messages": HI} | f for f in each] for each in CONVERSATION)
CASES = {
    COMPLETIONS: [SAMPLING, OPENAI, PROMPTS],
    CHAT: [SAMPLING, OPENAI, CONVERSATION, CHAT_ONLY],
    RESPONSES: [SAMPLING, RESPONSES_ONLY],
    MESSAGES: [SAMPLING, ANTHROPIC, ([], [{"max_tokens": None}])],
    COUNT: [SAMPLING, ANTHROPIC],
    "/tokenize": [TOKENIZE, ([{"add_special_tokens": False}], [{"messages": HI}])],
    "/detokenize": [([{"tokens": []}], [{"tokens": ["5"]}, {"tokens": None}])],
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    model = save_chat_model(tmp_path_factory.mktemp("openapi"), TEMPLATE, ["<think>", "</think>"])
    with ScriptedServer(model, api_key=KEY, served_model_name="tiny") as running:
        yield running


@pytest.fixture(scope="module")
def document(scripted):
    return httpx.get(f"{scripted.url}/openapi.json").raise_for_status().json()


@pytest.fixture(scope="module")
def closed(document):
    """With no room in a reply for fields that it does not name."""

    def close(schema):
        is_record = schema.get("type") == "object" and "required" in schema
        return {"additionalProperties": False} | schema if is_record else schema

    return json.loads(json.dumps(document), object_hook=close)


def faults(document, schema, value):
    validator = Draft202012Validator(schema | {"components": document["components"]})
    return [error.message[:2000] for error in validator.iter_errors(value)]


def check_reply(document, path, reply):
    """Returns its body, or the data of its events."""
    operation = document["paths"][path][reply.request.method.lower()]
    described = operation["responses"][str(reply.status_code)]
    assert all(name in reply.headers for name in described["headers"].keys() - {"X-Request-Id"})
    media_type = reply.headers["content-type"].partition(";")[0]
    if media_type == "text/event-stream":
        data = [event.data for event in EventSource(reply).iter_sse()]
        values = [each if each == "[DONE]" else json.loads(each) for each in data]
    else:
        values = [reply.json() if media_type == "application/json" else reply.text]
    for value in values:
        assert faults(document, described["content"][media_type]["schema"], value) == []
    return values


def send(server, path, fields, says=""):
    server.will_say(*[says] * 4)
    return server.http.post(path, json=LEAST[path] | fields)


def test_it_is_valid_openapi(document):
    validate(document)
    assert (document["openapi"], document["info"]["version"]) == ("3.1.0", version("specray"))


def test_its_operations_are_the_apps_routes(document):
    app = build_routes(Mock())
    routes = {(path, method) for path, own in app.openapi()["paths"].items() for method in own}
    hidden = [route for route in app.routes if not getattr(route, "include_in_schema", True)]
    routes |= {(route.path, "get") for route in hidden if not route.path.startswith("/static/")}
    assert {(path, method) for path, own in document["paths"].items() for method in own} == routes


@pytest.mark.parametrize("path", CASES)
def test_a_request_fits_its_schema_exactly_if_the_server_takes_it(scripted, document, closed, path):
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    for taken, refused in CASES[path]:
        for fields in taken + refused:
            reply = send(scripted, path, fields, "{}")
            assert reply.status_code == (200 if fields in taken else 400), (fields, reply.text)
            problems = faults(document, schema, LEAST[path] | fields)
            assert bool(problems) == (fields in refused), (fields, problems)
            check_reply(closed, path, reply)


@pytest.mark.parametrize("path", CASES)
def test_each_field_takes_the_types_that_the_server_takes(scripted, document, path):
    """It covers fields that the cases above do not name, with values that no field converts."""
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    for name in document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]:
        for value in (None, [[None]]):
            is_taken = send(scripted, path, {name: value}).status_code == 200
            assert is_taken != bool(faults(document, schema, LEAST[path] | {name: value})), name


DETAILS = {"trace": True, "prompt_logprobs": 1, "n": 2, "stream_options": {"include_usage": True}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, DETAILS | {"logprobs": 2, "echo": True}),
        (CHAT, DETAILS | {"logprobs": True, "top_logprobs": 2}),
        (RESPONSES, {"top_logprobs": 2}),
        (RESPONSES, {"max_output_tokens": 30}),
        (MESSAGES, {}),
        (MESSAGES, {"stop_sequences": ["look"]}),
    ],
)
def test_replies_and_events_fit_their_schemas(scripted, closed, path, fields, stream):
    reply = send(scripted, path, WITH_TOOLS[path] | fields | {"stream": stream}, ANSWER)
    assert (len(check_reply(closed, path, reply.raise_for_status())) > 1) == stream


@pytest.mark.parametrize("path", WITH_TOOLS)
def test_errors_fit_their_schemas_also_in_a_stream(scripted, closed, monkeypatch, path):
    generate = Gateway.generate

    def fail(error, num_batches):
        async def failing(gateway, query):
            if num_batches:
                batches = generate(gateway, query)
                yield await anext(batches)
                await batches.aclose()
            raise error

        monkeypatch.setattr(Gateway, "generate", failing)
        return send(scripted, path, {"stream": True}, ANSWER)

    replies = [send(scripted, path, {"model": "other"})]
    replies.append(scripted.http.post(path, content=b" " * (17 << 20)))
    replies += [fail(OverloadedError("full"), 0), fail(UnavailableError("gone"), 0)]
    replies.append(fail(UnavailableError("gone"), 1))
    assert [reply.status_code for reply in replies] == [404, 413, 429, 503, 200]
    values = [check_reply(closed, path, reply) for reply in replies]
    assert "gone" in str(values[-1])


def call_each(server, document, headers):
    for path, methods in document["paths"].items():
        ((method, operation),) = methods.items()
        body = LEAST[path] | SHORT.get(path, {}) if method == "post" else None
        url = server.url + path.replace("{name}", "tiny")
        yield path, operation, httpx.request(method, url, json=body, headers=headers, verify=False)


def test_the_key_is_needed_where_it_says_and_works_in_both_ways(scripted, closed):
    for path, operation, reply in call_each(scripted, closed, {}):
        assert reply.status_code == (401 if operation.get("security", closed["security"]) else 200)
        check_reply(closed, path, reply)
    schemes = closed["components"]["securitySchemes"]
    bearer = {"authorization": f"{schemes['bearer']['scheme']} {KEY}"}
    for headers in (bearer, {schemes["apiKey"]["name"]: KEY}):
        scripted.will_say(*[""] * 4)
        for path, _, reply in call_each(scripted, closed, headers):
            check_reply(closed, path, reply.raise_for_status())


@pytest.mark.ray
def test_behind_serves_proxy_every_reply_fits_and_has_the_requests_id(server, closed):
    name = closed["components"]["parameters"]["RequestId"]["name"]
    for path, _, reply in call_each(server, closed, dict(server.metadata) | {name: "mine"}):
        check_reply(closed, path, reply.raise_for_status())
        assert reply.headers[name] == "mine"
