"""Tool calls and reasoning in chat: whole, streamed, and over gRPC."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from specray import SamplingParams
from specray.api.completion import Completion, Delta, SpeculationStats, Usage, join
from specray.api.dialects.openai.replies import ChatReply
from specray.api.dialects.openai.requests import ChatBody
from tests.support.replies import ScriptedServer, save_chat_model
from tests.support.tiny import TEMPLATE, TOOLS

ASK = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "tools": TOOLS}
OSLO, LIMA = ("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Lima"}')
TIME = ("time", "{}")


def written(*calls):
    blocks = (f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in calls)
    return "\n".join(blocks)


def pairs(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    template = "{# <tool_call> <think> #}{{ tools | tojson }}{{ reasoning_effort }}" + TEMPLATE
    model = save_chat_model(tmp_path_factory.mktemp("calls"), template, ["<think>", "</think>"])
    with ScriptedServer(model, served_model_name="m") as running:
        yield running


def streamed(api, **request):
    """What the openai package's accumulator makes of a stream."""
    with api.chat.completions.stream(**ASK | request) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def test_a_call_is_named_once_and_its_arguments_follow(server, api):
    server.will_say(written(OSLO, TIME))
    chunks = list(api.chat.completions.create(**ASK, stream=True))
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    deltas = [call.to_dict() for c in chunks for call in c.choices[0].delta.tool_calls or ()]
    assert [each["index"] for each in deltas] == sorted(each["index"] for each in deltas)
    for index, (name, arguments) in enumerate([OSLO, TIME]):
        first, *rest = own = [each for each in deltas if each["index"] == index]
        assert (first["type"], first["function"]["name"], len(first["id"])) == ("function", name, 9)
        assert all(
            {*each, *each["function"]} == {"index", "function", "arguments"} for each in rest
        )
        assert "".join(each["function"]["arguments"] for each in own) == arguments
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_every_interface_gives_the_same_parts(server, api, client):
    server.will_say(*[f"<think>hm</think>Let me look.{written(OSLO, LIMA)}"] * 3)
    whole = api.chat.completions.create(**ASK)
    for reply in (whole, streamed(api, stream_options={"include_usage": True})):
        message = reply.choices[0].message
        assert (message.reasoning, message.content) == ("hm", "Let me look.")
        assert pairs(message) == [OSLO, LIMA]
        assert reply.usage.completion_tokens_details.reasoning_tokens == 4  # with its two tags
    pieces = list(client.stream(ASK["messages"], tools=TOOLS))
    assert [(c.name, c.arguments) for piece in pieces for c in piece.tool_calls] == [OSLO, LIMA]
    assert pieces[-1].usage.reasoning_tokens == 4


def test_choices_keep_their_own_calls_whichever_starts_first():
    reply, state = ChatReply("m", ChatBody(**ASK, n=2, stream=True)), ChatCompletionStreamState()
    pieces = [(1, "time", "{"), (0, "weather", '{"city"'), (1, "time", "}")]
    for index, name, arguments in [*pieces, (0, "weather", ': "Oslo"}')]:
        deltas = [Delta("call", character, f"id{index}", name) for character in arguments]
        counts = Usage(1, 1, 0), SpeculationStats(1, 0, 0)
        for event in reply.events(Completion(index, "", [], [], None, *counts, deltas=deltas)):
            state.handle_chunk(ChatCompletionChunk.model_validate_json(event[len("data: ") :]))
    choices = state.current_completion_snapshot.choices
    assert [(each.index, pairs(each.message)) for each in choices] == [(0, [OSLO]), (1, [TIME])]
    assert [each.message.tool_calls[0].id for each in choices] == ["id0", "id1"]


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("cut_at", ["<tool_", '"wea', '"Li'])
def test_a_length_limit_within_a_second_call_keeps_the_first(
    server, api, client, tool_choice, cut_at
):
    reply = written(OSLO, LIMA)
    limit = len(client.tokenize(reply[: reply.rindex(cut_at)] + cut_at, add_special_tokens=False))
    server.will_say(*[reply] * 3)
    request = {"max_tokens": limit, "tool_choice": tool_choice}
    (whole,) = api.chat.completions.create(**ASK, **request).choices
    assert (whole.finish_reason, whole.message.content) == ("length", None)
    assert pairs(whole.message) == [OSLO]

    (last,) = streamed(api, **request).choices
    begun = [("weather", '{"city": "Li')] if cut_at == '"Li' else []
    assert (last.finish_reason, last.message.content or "") == ("length", "")
    assert pairs(last.message) == [OSLO, *begun]

    sampling = SamplingParams(max_tokens=limit)
    (answer,) = join(client.stream(ASK["messages"], sampling, tools=TOOLS, tool_choice=tool_choice))
    assert (answer.finish_reason, answer.text) == ("length", "")
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [OSLO]


@pytest.mark.parametrize(("mode", "expected"), [("auto", []), ("required", ["time"])])
def test_only_allowed_tools_are_called_though_all_are_shown(server, api, client, mode, expected):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
    options = {"tool_choice": choice, "parallel_tool_calls": False}
    server.will_say(*[written(OSLO)] * 2)
    (reply,) = api.chat.completions.create(**ASK, **options, temperature=0).choices
    (answer,) = client.generate(
        ASK["messages"], SamplingParams(temperature=0), tools=TOOLS, **options
    )
    assert [name for name, _ in pairs(reply.message)] == expected
    assert [call.name for call in answer.tool_calls] == expected
    assert all("weather" in prompt for prompt in server.replies.prompts[-2:])


def test_strict_and_reasoning_effort_reach_the_server_over_grpc(server, client):
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    server.will_say(written(("weather", '{"city": "Rome"}')))
    options = {"tools": tools, "parallel_tool_calls": False, "reasoning_effort": "high"}
    (answer,) = client.generate(ASK["messages"], SamplingParams(temperature=0), **options)
    assert json.loads(answer.tool_calls[0].arguments)["city"] in ("Oslo", "Lima")
    assert "high" in server.replies.prompts[-1]
