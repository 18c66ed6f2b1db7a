"""Anthropic's Messages, through the `anthropic` package and on the wire."""

import json
import re
from contextlib import aclosing

import anthropic
import pytest
from anthropic import beta_tool
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from specray.api.limits import MAX_BODY_BYTES
from specray.errors import OverloadedError, UnavailableError
from specray.serve.relay import Relay
from tests.support.replies import ScriptedServer, save_chat_model
from tests.support.server import KEY

# Each part of a request shows in the prompt, where a byte is a token.
TEMPLATE = (
    "{# <tool_call> <think> #}"
    "{% for tool in tools or [] %}[{{ tool.function.name }}: {{ tool.function.description }}]"
    "{% endfor %}"
    "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "<{{ call.id }} {{ call.function.name }} {{ call.function.arguments | tojson }}>"
    "{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}[assistant{{ reasoning_effort }}]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CONTEXT = 1024
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Now", "input_schema": CITY}
CLOCK = {"name": "clock", "description": "Time", "input_schema": {"type": "object"}}
HI = {"role": "user", "content": "Hi"}
USE = {"type": "tool_use", "id": "#1", "name": "weather", "input": {"city": "Oslo"}}
RESULT = {"type": "tool_result", "tool_use_id": "#1"}
USED = '[assistant]<#1 weather {"city": "Oslo"}>;'
EVENT = TypeAdapter(RawMessageStreamEvent)


def call(arguments='{"city": "Oslo"}', name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def text(content, **fields):
    return {"type": "text", "text": content, **fields}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_chat_model(tmp_path_factory.mktemp("model"), TEMPLATE, ["<think>", "</think>"])
    settings = {"api_key": KEY, "max_model_len": CONTEXT, "profiles": {"plain": {"proposers": []}}}
    with ScriptedServer(model, served_model_name="tiny", proposers="lookup", **settings) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as client:
        yield client


@pytest.fixture(params=["create", "stream"])
def ask(request, server, client):
    """Gives the message that the package makes of what the model is told to say."""

    def ask(reply, **fields):
        server.will_say(reply)
        fields = {"model": "tiny", "max_tokens": 300, "messages": [HI]} | fields
        if request.param == "create":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def post(server, path="/v1/messages", **fields):
    return server.http.post(path, json={"max_tokens": 300, "messages": [HI]} | fields)


def read_events(response):
    events = []
    for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", response.text):
        events.append(json.loads(data))
        assert events[-1]["type"] == name
    return events


def read_error(response):
    error = ErrorResponse.model_validate(response.json(), strict=True, extra="forbid").error
    return response.status_code, error.type, error.message


def summarize(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [getattr(block, fields[block.type]) for block in message.content], message.stop_reason


def test_the_package_finishes_a_tool_loop(server, ask):
    first = ask(f"<think>Hm</think>Wait.{call()}", tools=[WEATHER], system="Be brief")
    assert summarize(first) == (["Hm", "Wait.", {"city": "Oslo"}], "tool_use")
    use = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "3 °C"}
    messages = [HI, turn("assistant", *first.content), turn("user", result)]
    second = ask("Cold.", tools=[WEATHER], system="Be brief", messages=messages)
    assert summarize(second) == (["Cold."], "end_turn")
    assert server.replies.prompts[-1] == (
        "[weather: Now][system]Be brief;[user]Hi;"
        f'[assistant](Hm)Wait.<{use.id} weather {{"city": "Oslo"}}>;[tool{use.id}]3 °C;[assistant]'
    )


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_runs_a_tool(server, client, stream):
    @beta_tool
    def weather(city: str) -> str:
        """Now"""
        return f"Rain in {city}"

    server.will_say(f"Wait.{call()}", "Wet.")
    runner = client.beta.messages.tool_runner(
        model="tiny", max_tokens=300, messages=[HI], tools=[weather], stream=stream
    )
    assert summarize(runner.until_done()) == (["Wet."], "end_turn")
    assert server.replies.prompts[-1].endswith("]Rain in Oslo;[assistant]")


def test_parse_gives_the_format_and_its_reply_can_be_sent_back(server, client):
    class Verdict(BaseModel):
        spam: bool

    server.will_say('{"spam": true} or not', "Yes")
    reply = client.messages.parse(model="tiny", max_tokens=50, messages=[HI], output_format=Verdict)
    assert reply.parsed_output == Verdict(spam=True)
    dumped = text('{"spam": true}', citations=None, parsed_output={"spam": True})
    assert post(server, messages=[HI, turn("assistant", dumped), HI]).status_code == 200


def test_bodies_and_events_have_the_packages_types(server):
    reply = f"<think>Hm</think>Wait.{call()}{call('{}', 'clock')}"
    server.will_say(reply, reply)
    whole = post(server, tools=[WEATHER, CLOCK]).json()
    events = read_events(post(server, tools=[WEATHER, CLOCK], stream=True))
    assert whole.pop("speculation").keys() == events[-2].pop("speculation").keys()
    message = Message.model_validate(whole, strict=True, extra="forbid")
    assert summarize(message) == (["Hm", "Wait.", {"city": "Oslo"}, {}], "tool_use")
    for each in events:
        EVENT.validate_python(each, strict=True, extra="forbid")
    order = " ".join(
        each.get("delta", {}).get("type", each["type"]) + str(each.get("index", ""))
        for each in events
    )
    assert re.fullmatch(
        "message_start content_block_start0 (thinking_delta0 )+signature_delta0 "
        "content_block_stop0 content_block_start1 (text_delta1 )+content_block_stop1 "
        "content_block_start2 (input_json_delta2 )+content_block_stop2 "
        "content_block_start3 (input_json_delta3 )+content_block_stop3 message_delta message_stop",
        order,
    )


def test_a_cut_off_call_is_streamed_as_far_as_it_got_and_absent_from_a_whole_reply(server):
    reply = call() + call('{"city": "Lima"}')
    fields = {"tools": [WEATHER], "max_tokens": reply.index("ma")}
    server.will_say(reply, reply)
    whole = Message.model_validate(post(server, **fields).json())
    assert summarize(whole) == ([{"city": "Oslo"}], "max_tokens")
    events = read_events(post(server, stream=True, **fields))
    opening, *deltas, _ = (each for each in events if each.get("index") == 1)
    assert opening["content_block"]["name"] == "weather"
    assert "".join(each["delta"]["partial_json"] for each in deltas) == '{"city": "Li'
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"


def test_a_stream_with_a_broken_call_does_not_ask_for_its_tools_to_be_run(server):
    reply = call() + '<tool_call>{"name": "weather", "arguments": {"city": </tool_call>'
    server.will_say(reply, reply)
    whole = post(server, tools=[WEATHER]).json()
    assert [block["type"] for block in whole["content"]] == ["tool_use", "text"]
    assert whole["stop_reason"] == "tool_use"
    events = read_events(post(server, tools=[WEATHER], stream=True))
    assert events[-2]["delta"]["stop_reason"] == "schema_enforcement_failed"


def test_arguments_that_a_reply_cannot_hold_are_replaced(server):
    server.will_say(call(r'{"a\udc00": "\ud800 \ud83d\ude00", "b": [1e999, 0.5]}', "clock"))
    (block,) = post(server, tools=[CLOCK]).json()["content"]
    assert block["input"] == {"a\ufffd": "\ufffd \U0001f600", "b": ["1e999", 0.5]}


def test_a_call_nested_deeper_than_a_request_may_be_stays_text(server):
    reply = call(f'{{"a": {"[" * 70}{"]" * 70}}}', "clock")
    server.will_say(reply)
    assert post(server, tools=[CLOCK]).json()["content"] == [{"type": "text", "text": reply}]


@pytest.mark.parametrize(
    ("choice", "reply", "expected"),
    [
        ({"type": "auto"}, "No", ["text"]),
        ({"type": "none"}, call(), ["text"]),
        ({"type": "any"}, f"{call()}\n{call()}", ["weather", "weather"]),
        ({"type": "any", "disable_parallel_tool_use": True}, f"{call()}\n{call()}", ["weather"]),
        ({"type": "tool", "name": "clock"}, call("{}", "clock") + call(), ["clock"]),
    ],
)
def test_tool_choice_says_what_may_be_called(server, choice, reply, expected):
    server.will_say(reply)
    content = post(server, tools=[WEATHER, CLOCK], tool_choice=choice).json()["content"]
    assert [block.get("name", block["type"]) for block in content] == expected


def test_a_strict_tool_gets_only_arguments_that_fit(server):
    server.will_say(call('{"city": "Osaka"}'), call('{"city": "Osaka"}'))
    loose, strict = (
        post(server, tools=[WEATHER | {"strict": each}], max_tokens=90, temperature=0).json()
        for each in (False, True)
    )
    assert loose["content"][0]["input"] == {"city": "Osaka"}
    assert "Osaka" not in json.dumps(strict)


def test_a_stop_sequence_is_named_and_spares_the_thinking(ask):
    message = ask("<think>END?</think>One END two", stop_sequences=["two", "END"])
    assert summarize(message) == (["END?", "One "], "stop_sequence")
    assert message.stop_sequence == "END"


def test_the_end_of_the_context_is_told_from_max_tokens(ask):
    long = {"role": "user", "content": "a" * (CONTEXT - len("[user];[assistant]") - 3)}
    assert summarize(ask("Hello", max_tokens=3)) == (["Hel"], "max_tokens")
    assert summarize(ask("Hello", messages=[long])) == (["Hel"], "model_context_window_exceeded")


def test_a_last_assistant_turn_is_continued(server, ask):
    message = ask(" blue.", messages=[HI, {"role": "assistant", "content": "The sky is"}])
    assert server.replies.prompts[-1] == "[user]Hi;[assistant]The sky is"
    assert summarize(message) == ([" blue."], "end_turn")


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "[assistant]"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "[assistantmedium]"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "[assistantlow]"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "</think>"),
    ],
)
def test_thinking_reaches_the_template(server, fields, ending):
    server.will_say("")
    post(server, **fields).raise_for_status()
    assert server.replies.prompts[-1].endswith(ending)


def test_omitted_thinking_is_hidden_from_the_client_but_not_from_the_next_turn(server, ask):
    message = ask("<think>Ähm</think>Yes", thinking={"type": "adaptive", "display": "omitted"})
    assert summarize(message) == (["", "Yes"], "end_turn")
    assert 4 <= message.usage.output_tokens_details.thinking_tokens <= 6  # and its two markers
    ask("", messages=[HI, turn("assistant", *message.content), HI])
    assert "[assistant](Ähm)Yes;" in server.replies.prompts[-1]


FOREIGN = {"type": "thinking", "thinking": "", "signature": "SG0="}
REDACTED = {"type": "redacted_thinking", "data": "SG0="}
REMINDER = {"role": "system", "content": "Hurry"}
CALLED = [HI, turn("assistant", USE)]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([HI, turn("user", text("a"), text("b"))], "[user]Hi\na\nb;"),
        ([HI, {"role": "assistant", "content": ""}], "[user]Hi;"),
        (
            [HI, turn("assistant", FOREIGN, REDACTED, text("a")), turn("assistant", text("b")), HI],
            "[user]Hi;[assistant]a\nb;[user]Hi;",
        ),
        ([REMINDER, HI, REMINDER], "[system]Hurry;[user]Hi\nHurry;"),
        ([*CALLED, turn("user", RESULT)], f"[user]Hi;{USED}[tool#1];"),
        (
            [*CALLED, turn("user", text("So?"), RESULT | {"content": [text("a"), text("b")]})],
            f"[user]Hi;{USED}[tool#1]a\nb;[user]So?;",
        ),
        (
            [*CALLED, turn("user", RESULT | {"content": "Down", "is_error": True}), REMINDER],
            f"[user]Hi;{USED}[tool#1]Error: Down\nHurry;",
        ),
    ],
)
def test_turns_become_this_prompt_and_count_tokens_agrees(server, client, messages, expected):
    fields = {"model": "tiny", "messages": messages, "tools": [WEATHER]}
    server.will_say("")
    client.messages.create(max_tokens=1, **fields)
    prompt = f"[weather: Now]{expected}[assistant]"
    assert server.replies.prompts[-1] == prompt
    assert client.messages.count_tokens(**fields).input_tokens == len(prompt)


def test_count_tokens_follows_thinking_and_a_turn_to_continue(client):
    def count(*messages, **fields):
        return client.messages.count_tokens(model="tiny", messages=messages, **fields).input_tokens

    assert count(HI, thinking={"type": "adaptive"}) == len("[user]Hi;[assistantmedium]")
    assert count(HI, turn("assistant", text("So"))) == len("[user]Hi;[assistant]So")


def test_a_request_as_claude_code_sends_it_is_served_from_the_cache(server, client):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    server.will_say("Yes", "Yes")
    usages = [
        client.beta.messages.create(
            model="tiny",
            max_tokens=4096,
            betas=["context-management-2025-06-27"],
            system=[text(f"x-anthropic-billing-header: cch={nonce};"), text("c" * 200, **cached)],
            messages=[turn("user", text("Hi", **cached))],
            tools=[CLOCK | cached | {"type": "custom", "eager_input_streaming": True}],
            metadata={"user_id": "someone"},
            service_tier="auto",
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ).usage
        for nonce in (1, 2)
    ]
    prompt = f"[clock: Time][system]{'c' * 200};[user]Hi;[assistant]"
    assert server.replies.prompts[-2:] == [prompt, prompt]
    assert usages[0].cache_read_input_tokens == 0 < 200 < usages[1].cache_read_input_tokens
    for usage in usages:
        assert usage.input_tokens + usage.cache_read_input_tokens == len(prompt)
        assert (usage.cache_creation_input_tokens, usage.output_tokens) == (0, len("Yes") + 1)


def test_speculation_follows_the_request_and_its_profile(server):
    def run(**fields):
        server.will_say("abc " * 8)
        return post(server, **fields).json()

    eager = {"num_tokens": 3}
    assert run(speculation=eager)["speculation"]["accepted_tokens"] > 0
    assert run(speculation={"enabled": False})["speculation"]["drafted_tokens"] == 0
    plain = run(speculation=eager, model="tiny:plain")
    assert (plain["model"], plain["speculation"]["drafted_tokens"]) == ("tiny:plain", 0)
    predicted = run(speculation=eager, model="tiny:plain", prediction="abc " * 8)
    assert predicted["speculation"]["accepted_tokens"] > 0


def test_a_seed_gives_the_text_that_chat_completions_give(server):
    sampling = {"seed": 7, "temperature": 100, "top_k": 200, "top_p": 0.9, "max_tokens": 12}
    sampling |= {"ignore_eos": True, "cache_salt": "a"}
    server.will_say("", "", "")
    chat = post(server, "/v1/chat/completions", **sampling).json()["choices"][0]["message"]
    assert post(server, **sampling).json()["content"] == [text(chat["content"])]
    assert post(server, **sampling | {"seed": 8}).json()["content"] != [text(chat["content"])]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [turn("user", IMAGE)]}, "'image' is not supported"),
        ({"messages": [turn("user", RESULT | {"content": [IMAGE]})]}, "'image' is not supported"),
        ({"system": [{"type": "document"}]}, "'document' is not supported"),
        ({"messages": [turn("user", {"type": []})]}, "messages.0.content.0"),
        ({"messages": [turn("user", "Hi")]}, "messages.0.content.0"),
        ({"messages": [turn("user", USE)]}, "tool_use block needs the role assistant"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": [turn("assistant")]}, "empty"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "'web_search_20250305' is not"),
        ({"tools": [{"name": "a"}]}, "input_schema is required"),
        ({"tool_choice": {"type": "tool"}}, "name must be given"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": "a"}}, "does not list"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"max_tokens": None}, "max_tokens is required"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"n": 2}, "n is not supported"),
        ({"cache_salt": 1}, "cache_salt"),
        ({"system": "a" * CONTEXT}, "prompt is too long"),
        ({"system": "a" * 100 * CONTEXT, "stream": True}, "prompt is too long"),
    ],
)
def test_a_refusal_names_its_cause(server, fields, cause):
    server.will_say("")
    status, kind, message = read_error(post(server, **fields))
    assert (status, kind) == (400, "invalid_request_error")
    assert cause in message


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_every_status_has_anthropics_body(server, path):
    http = server.http
    assert read_error(post(server, path, model="other"))[:2] == (404, "not_found_error")
    assert read_error(http.post(f"{path}/batches"))[:2] == (404, "not_found_error")
    assert read_error(http.get(path))[:2] == (405, "invalid_request_error")
    assert read_error(http.post(path, content="{"))[:2] == (400, "invalid_request_error")
    keyless = http.post(path, headers={"authorization": ""})
    assert read_error(keyless)[:2] == (401, "authentication_error")
    large = http.post(path, content=bytes(MAX_BODY_BYTES + 1))
    assert (large.status_code, large.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [(OverloadedError, 429, "rate_limit_error"), (UnavailableError, 503, "overloaded_error")],
)
def test_a_failure_has_its_type_before_a_stream_and_within_it(
    server, monkeypatch, error, status, kind
):
    num_batches, generate = 0, Relay.generate

    async def fail(self, generation, streams):
        if num_batches:
            async with aclosing(generate(self, generation, streams)) as batches:
                yield await anext(batches)
        raise error("Later")

    monkeypatch.setattr(Relay, "generate", fail)
    response = post(server, stream=True)
    assert read_error(response) == (status, kind, "Later")
    assert "retry-after" in response.headers
    num_batches = 1
    server.will_say("a" * 200)
    first, *_, last = read_events(post(server, stream=True))
    assert first["type"] == "message_start"
    assert last == {"type": "error", "error": {"type": kind, "message": "Later"}}


@pytest.mark.parametrize(
    ("authorization", "key", "status"),
    [
        ("", KEY, 200),
        ("Bearer wrong", KEY, 200),
        (f"Bearer {KEY}", "wrong", 200),
        (KEY, "wrong", 401),
        ("", "", 401),
    ],
)
def test_either_header_may_hold_the_key_on_any_route(server, authorization, key, status):
    headers = {"authorization": authorization, "x-api-key": key}
    assert server.http.get("/v1/models", headers=headers).status_code == status
