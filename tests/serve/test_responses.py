"""/v1/responses, as the `openai` package uses it and as that package's types describe it."""

import json
import math

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from specray.api.completion import Completion, Delta, SpeculationStats, Usage
from specray.api.dialects.responses.replies import ResponsesReply
from specray.api.dialects.responses.requests import ResponsesBody
from specray.errors import UnavailableError
from tests.support.replies import ScriptedServer, save_chat_model
from tests.support.tiny import TOOLS

KEY = "a-key"
TEMPLATE = (
    "{# <tool_call> <think> #}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% if reasoning_effort %}effort {{ reasoning_effort }}|{% endif %}{{ note }}"
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}: "
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.id }}={{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}|{% endfor %}assistant: "
)
WEATHER, TIME = ({"type": "function", **tool["function"]} for tool in TOOLS)
OSLO = '{"city": "Oslo"}'
EVENTS = TypeAdapter(ResponseStreamEvent)


class City(BaseModel):
    city: str


class Forecast(BaseModel):
    degrees: int


def call(name="weather", arguments=OSLO):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    model = save_chat_model(tmp_path_factory.mktemp("responses"), TEMPLATE, ["<think>", "</think>"])
    with ScriptedServer(model, api_key=KEY, served_model_name="tiny") as running:
        yield running


@pytest.fixture
def sdk(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key=KEY) as client:
        yield client


def read_events(text):
    events = []
    for lines in text.removesuffix("\n\n").split("\n\n"):
        name, data = lines.split("\n")
        data = data.removeprefix("data: ")
        assert name == f"event: {EVENTS.validate_json(data, strict=True).type}"
        events.append(json.loads(data))
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    return events


def post(server, **fields):
    # Unlike httpx, json.dumps writes Infinity.
    return server.http.post("/v1/responses", content=json.dumps({"input": "Hi"} | fields))


def whole(server, says=None, **fields):
    if says is not None:
        server.will_say(says)
    reply = post(server, **fields)
    assert reply.status_code == 200, reply.text
    Response.model_validate_json(reply.text, strict=True)
    return reply.json()


def streamed(server, says=None, **fields):
    if says is not None:
        server.will_say(says)
    reply = post(server, stream=True, **fields)
    assert reply.status_code == 200, reply.text
    return read_events(reply.text)


def summarize(items):
    return [
        (item.get("name", item["type"]), item.get("arguments") or item["content"][0]["text"])
        + (() if item["status"] == "completed" else (item["status"],))
        for item in items
    ]


def done_items(events):
    return [each["item"] for each in events if each["type"] == "response.output_item.done"]


def prompt_of(server, **fields):
    whole(server, "ok", **fields)
    return server.replies.prompts[-1]


@pytest.mark.parametrize("method", ["create", "parse", "stream"])
def test_the_openai_package_finishes_a_tool_loop(scripted, sdk, method):
    def ask(items):
        if method == "create":
            return sdk.responses.create(model="tiny", input=items, tools=[WEATHER])
        tools = [openai.pydantic_function_tool(City, name="weather")]
        given = {"model": "tiny", "input": items, "tools": tools, "text_format": Forecast}
        if method == "parse":
            return sdk.responses.parse(**given)
        with sdk.responses.stream(**given) as stream:
            assert list(stream)[-1].type == "response.completed"
            return stream.get_final_response()

    scripted.will_say(call(), '{"degrees": 7}')
    items = [{"role": "user", "content": "Oslo?"}]
    (asked,) = ask(items).output
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": "7"}
    answer = ask([*items, asked.model_dump(warnings=False), result])

    assert (asked.name, asked.arguments, answer.output_text) == ("weather", OSLO, '{"degrees": 7}')
    assert scripted.replies.prompts[-1] == (
        f"[weather]user: Oslo?|assistant: {asked.call_id}=weather{OSLO}|"
        f"tool{asked.call_id}: 7|assistant: "
    )
    if method != "create":
        assert asked.parsed_arguments == City(city="Oslo")
        assert answer.output_parsed == Forecast(degrees=7)


def test_events_open_extend_and_close_each_item_in_turn(scripted):
    events = streamed(scripted, f"<think>hm</think>Sø{call()}", tools=[WEATHER])
    names = [each["type"].removeprefix("response.") for each in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def content(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    assert [name for i, name in enumerate(names) if name not in names[i - 1 : i]] == [
        "created",
        "in_progress",
        *content("reasoning_text"),
        *content("output_text"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    output = events[-1]["response"]["output"]
    assert done_items(events) == output
    assert len({each["id"] for each in output}) == 3
    for index, text in enumerate(["hm", "Sø", OSLO]):
        added, *inner, _ = (each for each in events if each.get("output_index") == index)
        assert added["item"]["status"] == "in_progress"
        assert added["item"].get("content", added["item"].get("arguments")) in ([], "")
        assert {each["item_id"] for each in inner} == {added["item"]["id"], output[index]["id"]}
        assert "".join(each.get("delta", "") for each in inner) == text
    assert added["item"]["name"] == "weather"


CUT_CALL = call() + "\n" + call().partition("slo")[0]


@pytest.mark.parametrize(
    ("says", "fields", "expected"),
    [
        ("Привет", {}, [("message", "Привет")]),
        ("", {}, [("message", "")]),
        ("<think>a</think>", {}, [("reasoning", "a"), ("message", "")]),
        ("<think>a.</think>b.c", {"stop": "."}, [("reasoning", "a."), ("message", "b")]),
        ("abcdef", {"max_output_tokens": 3}, [("message", "abc", "incomplete")]),
        ("<think>abcdef", {"max_output_tokens": 3}, [("reasoning", "ab", "incomplete")]),
        (call() + call("time", "{}"), {}, [("weather", OSLO), ("time", "{}")]),
        (call() + call("time", "{}"), {"parallel_tool_calls": False}, [("weather", OSLO)]),
        (call(), {"tool_choice": "none"}, [("message", call())]),
    ],
)
def test_the_output_is_the_same_whole_and_streamed(scripted, says, fields, expected):
    fields = {"tools": [WEATHER, TIME], **fields}
    last = streamed(scripted, says, **fields)[-1]
    is_cut = "max_output_tokens" in fields
    assert last["type"] == ("response.incomplete" if is_cut else "response.completed")
    for response in (last["response"], whole(scripted, says, **fields)):
        assert summarize(response["output"]) == expected
        assert response["status"] == ("incomplete" if is_cut else "completed")
        assert response["incomplete_details"] == (
            {"reason": "max_output_tokens"} if is_cut else None
        )


def test_a_cut_off_call_is_incomplete_in_a_stream_and_absent_from_a_whole_reply(scripted):
    fields = {"tools": [WEATHER], "max_output_tokens": len(CUT_CALL)}
    events = streamed(scripted, CUT_CALL, **fields)
    expected = [("weather", OSLO), ("weather", '{"city": "O', "incomplete")]
    assert summarize(done_items(events)) == summarize(events[-1]["response"]["output"]) == expected
    assert sum(each["type"].endswith("arguments.done") for each in events) == 1
    assert summarize(whole(scripted, CUT_CALL, **fields)["output"]) == expected[:1]


def test_a_completed_response_holds_no_broken_call(scripted):
    says = call(arguments='{"city": Oslo}')
    events = streamed(scripted, says, tools=[WEATHER])
    assert done_items(events)[0]["status"] == "incomplete"
    for response in (events[-1]["response"], whole(scripted, says, tools=[WEATHER])):
        assert summarize(response["output"]) == [("message", says)]


def allowed(mode, name):
    return {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": name}]}


@pytest.mark.parametrize(
    ("choice", "says", "expected"),
    [
        ("required", " " + call()[1:], "weather"),
        ({"type": "function", "name": "time"}, call(), "time"),
        (allowed("required", "time"), call(), "time"),
        (allowed("auto", "time"), call(), "message"),
        (allowed("auto", "weather"), call(), "weather"),
    ],
)
def test_tool_choice_limits_the_calls_but_not_the_prompt(scripted, choice, says, expected):
    response = whole(scripted, says, tools=[WEATHER, TIME], tool_choice=choice)
    assert summarize(response["output"])[0][0] == expected
    assert scripted.replies.prompts[-1].startswith("[weather][time]")


@pytest.mark.parametrize(("strict", "city"), [(True, "Oslo"), (False, "Osla"), (None, "Osla")])
def test_only_a_strict_tool_is_held_to_its_schema(scripted, strict, city):
    says = call(arguments='{"city": "Osla"}')
    (item,) = whole(scripted, says, tools=[WEATHER | {"strict": strict}])["output"]
    assert json.loads(item["arguments"]) == {"city": city}


def test_a_function_in_a_namespace_is_called_and_sent_back_under_it(scripted):
    tools = [WEATHER, {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    inner, outer = whole(scripted, call("sky.weather") + call(), tools=tools)["output"]
    assert (inner["namespace"], inner["name"]) == ("sky", "weather")
    assert "namespace" not in outer
    assert prompt_of(scripted, input=[inner], tools=tools) == (
        f"[weather][sky.weather]assistant: {inner['call_id']}=sky.weather{OSLO}|assistant: "
    )


def text(kind, content, **more):
    return {"type": kind, "text": content, **more}


def test_the_items_of_one_reply_become_one_message(scripted):
    said = [
        text("output_text", "a", annotations=[], logprobs=[], parsed={"ok": True}),
        {"type": "refusal", "refusal": "b"},
    ]
    calling = {"type": "function_call", "name": "weather", "id": "fc_1", "status": "completed"}
    items = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [text("input_text", "x"), text("input_text", "y")]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"},
        {"type": "message", "role": "user", "content": "z"},
        {"type": "reasoning", "summary": [], "content": [text("reasoning_text", "hm")]},
        {"type": "message", "role": "assistant", "content": said, "phase": "commentary"},
        calling | {"call_id": "A", "arguments": OSLO, "parsed_arguments": {"city": "Oslo"}},
        calling | {"call_id": "B", "arguments": '{"city": "Li'},
        {"type": "function_call_output", "call_id": "A", "output": "7"},
        {"type": "function_call_output", "call_id": "B", "output": [text("input_text", "9")]},
        {"type": "reasoning", "summary": [text("summary_text", "so")], "content": None},
        {"role": "assistant", "content": "c"},
    ]
    assert prompt_of(scripted, instructions="Be brief.", input=items) == (
        "system: Be brief.|system: Be kind.|user: x\ny|user: z|"
        f'assistant: (hm)a\nbA=weather{OSLO}B=weather{{"city": "Li"}}|toolA: 7|toolB: 9|'
        "assistant: (so)c|assistant: "
    )


def test_the_effort_and_the_template_variables_reach_the_template(scripted):
    fields = {"reasoning": {"effort": "high"}, "chat_template_kwargs": {"note": "!"}}
    assert prompt_of(scripted, **fields) == "effort high|!user: Hi|assistant: "


@pytest.mark.parametrize(
    "format_",
    [{"type": "json_object"}, {"type": "json_schema", "name": "n", "schema": {"type": "object"}}],
)
def test_a_format_holds_after_the_reasoning_that_was_asked_for(scripted, format_):
    fields = {"text": {"format": format_}, "reasoning": {"effort": "low"}, "temperature": 0}
    response = whole(scripted, "<think>hm</think>{}no more JSON", **fields)
    assert summarize(response["output"]) == [("reasoning", "hm"), ("message", "{}")]


def test_fields_without_effect_are_taken_and_nothing_is_stored(scripted):
    idle = {
        "store": True,
        "background": False,
        "truncation": "auto",
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "stream_options": {"include_obfuscation": False},
        "prompt_cache_key": "k",
        "client_metadata": {"turn": "1"},
        "metadata": {"run": "2"},
        "previous_response_id": None,
        "tools": [],
        "tool_choice": "auto",
    }
    response = whole(scripted, "ok", **idle)
    assert scripted.replies.prompts[-1] == "user: Hi|assistant: "
    assert (response["store"], response["truncation"]) == (False, "disabled")
    assert response["metadata"] == {"run": "2"}


def test_a_schema_with_an_infinite_bound_can_be_echoed(scripted):
    tool = TIME | {"parameters": {"properties": {"hour": {"maximum": math.inf}}}}
    assert whole(scripted, "ok", tools=[tool])["tools"][0]["name"] == "time"


def test_usage_counts_cached_and_reasoning_tokens(scripted):
    question, says = "Why? " * 20, "<think>abc</think>de"
    first, again, salted = (
        whole(scripted, says, input=question, cache_salt=salt)["usage"] for salt in "aab"
    )
    # Each byte is a token, and so are both tags and the end.
    num_input = len(f"user: {question}|assistant: ")
    assert (first["input_tokens"], first["output_tokens"]) == (num_input, 8)
    assert first["total_tokens"] == num_input + 8
    assert first["output_tokens_details"]["reasoning_tokens"] == 5
    cached = [each["input_tokens_details"]["cached_tokens"] for each in (first, again, salted)]
    assert cached[0] == cached[2] == 0 < cached[1]


def test_a_seeded_answer_and_its_logprobs_are_those_of_chat(server):
    sampling = {"seed": 5, "temperature": 0.9, "top_p": 0.9, "top_k": 40, "ignore_eos": True}
    sampling |= {"top_logprobs": 2}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 24, "logprobs": True}
    (choice,) = server.http.post("/v1/chat/completions", json=chat | sampling).json()["choices"]
    expected = choice["logprobs"]["content"]

    events = streamed(server, max_output_tokens=24, **sampling)
    for response in (events[-1]["response"], whole(server, max_output_tokens=24, **sampling)):
        (part,) = response["output"][0]["content"]
        assert part["text"] == choice["message"]["content"]
        for entry, chats in zip(part["logprobs"], expected, strict=True):
            assert (entry["bytes"], len(entry["top_logprobs"])) == (chats["bytes"], 2)
            assert entry["logprob"] == pytest.approx(chats["logprob"], abs=1e-3)
    sent = [x["bytes"] for each in events if "delta" in each for x in each["logprobs"]]
    assert sent
    assert sent == [entry["bytes"] for entry in expected][: len(sent)]


def test_logprobs_come_only_when_asked_for(scripted):
    def tokens(**fields):
        (part,) = whole(scripted, "ab", max_output_tokens=2, **fields)["output"][0]["content"]
        return [entry["token"] for entry in part["logprobs"]]

    assert (tokens(), tokens(include=["message.output_text.logprobs"])) == ([], ["a", "b"])


def test_a_profile_and_the_request_steer_speculation(server):
    fields = {"max_output_tokens": 24, "temperature": 0, "ignore_eos": True}
    short = whole(server, model="tiny:short", **fields)
    assert short["model"] == "tiny:short"
    assert 0 < short["speculation"]["drafted_tokens"] <= short["speculation"]["target_steps"]
    plain = streamed(server, speculation={"enabled": False}, **fields)[-1]["response"]
    assert plain["speculation"] == {"target_steps": 24, "drafted_tokens": 0, "accepted_tokens": 0}
    assert post(server, model="tiny:other").status_code == 404


def test_a_prediction_is_drafted(scripted):
    says = "The quick brown fox."
    response = whole(scripted, says, prediction=says, speculation={"num_tokens": 4})
    assert response["usage"]["output_tokens_details"]["accepted_prediction_tokens"] > 0


IMAGE = {"type": "input_image", "image_url": "data:,"}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "conversation is not supported"),
        ({"background": True}, "background", "background is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "prompt is not supported"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "item_reference"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "item_reference"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type", "image"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": [{"type": []}, 1]}, "input[0].role", "required"),
        ({"input": []}, "input", "no message"),
        ({"input": None}, "input", "required"),
        ({"input": 1}, "input", "a string or a list"),
        ({"tools": [TIME, {"type": "web_search"}]}, "tools[1].type", "web_search"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "tools[0].type", "custom"),
        ({"tools": [TIME | {"name": "a b"}]}, "tools[0].name", "a b"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
        ({"tool_choice": "any"}, "tool_choice", "any"),
        ({"tools": [TIME], "tool_choice": allowed("auto", "f")}, "tool_choice", "does not list"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"reasoning": {"effort": "most"}}, "reasoning.effort", "most"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
        ({"temperature": -1}, "temperature", "-1"),
        ({"n": 2}, "n", "one answer"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "not supported"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(scripted, fields, param, words):
    reply = post(scripted, stream=True, **fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_a_context_overflow_is_named(scripted, sdk):
    scripted.will_say("")
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded") as raised:
        sdk.responses.create(model="tiny", input="a" * 9000, stream=True)
    assert raised.value.param == "input"


def test_the_key_is_needed(sdk):
    with pytest.raises(openai.AuthenticationError):
        sdk.with_options(api_key="another").responses.create(model="tiny", input="Hi")


def test_the_openai_package_raises_an_error_from_within_a_stream(scripted, sdk):
    scripted.will_say(call(arguments='{"city": "Rome"}'))
    # With `min_tokens` no grammar guides the call, so it fails only once it is complete.
    given = {"tools": [WEATHER | {"strict": True}], "extra_body": {"min_tokens": 1}}
    stream = sdk.responses.create(model="tiny", input="Hi", stream=True, **given)
    with pytest.raises(openai.APIError, match="breaks the tool's schema"):
        list(stream)


def test_an_error_ends_a_stream_as_a_failed_response():
    reply = ResponsesReply("tiny", ResponsesBody.model_validate({"input": "Hi"}))
    counts = Usage(1, 1, 0), SpeculationStats(1, 0, 0)
    piece = Completion(0, "a", [1], [], None, *counts, deltas=[Delta("text", "a")])
    sent = [*reply.events(piece), *reply.error_events(UnavailableError("no replica"))]
    *_, error, failed = read_events("".join(sent))

    assert (error["type"], error["code"], error["message"]) == (
        "error",
        "unavailable",
        "no replica",
    )
    assert error["error"]["message"] == "no replica"
    assert (failed["type"], failed["response"]["status"]) == ("response.failed", "failed")
    assert failed["response"]["error"] == {"code": "server_error", "message": "no replica"}
    assert summarize(failed["response"]["output"]) == [("message", "a", "incomplete")]
