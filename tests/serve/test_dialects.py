"""Chat, Responses, Messages and gRPC are translations of one request."""

import json

import anthropic
import pytest

from specray import SamplingParams
from tests.support.in_process import InProcessServer
from tests.support.replies import save_chat_model
from tests.support.tiny import TOOLS, save_similar

FUNCTION = TOOLS[0]["function"]
SYSTEM, QUESTION, REMARK, RESULT = "Be brief.", "Is it wet in Oslo?", "I will look.", "rain"
ID, NAME, ARGUMENTS = "call_1", "weather", '{"city": "Oslo"}'
MAX_TOKENS = 120
CHAT = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": QUESTION},
    {
        "role": "assistant",
        "content": REMARK,
        "tool_calls": [{"id": ID, "function": {"name": NAME, "arguments": ARGUMENTS}}],
    },
    {"role": "tool", "tool_call_id": ID, "content": RESULT},
]


@pytest.fixture(scope="module")
def in_process_server(tmp_path_factory):
    """The usual one's context is too short for tools."""
    model = save_chat_model(tmp_path_factory.mktemp("model"))
    draft = save_similar(tmp_path_factory.mktemp("draft"), model)
    with InProcessServer(model=model, speculative_model=draft, served_model_name="tiny") as server:
        yield server


def through_grpc(client, seed, choice):
    sampling = SamplingParams(seed=seed, max_tokens=MAX_TOKENS)
    (answer,) = client.generate(CHAT, sampling, tools=TOOLS[:1], tool_choice=choice)
    return answer.text, [json.loads(call.arguments) for call in answer.tool_calls]


def through_chat(api, seed, choice):
    given = {"tools": TOOLS[:1], "tool_choice": choice, "max_tokens": MAX_TOKENS, "seed": seed}
    message = api.chat.completions.create(model="tiny", messages=CHAT, **given).choices[0].message
    calls = [json.loads(call.function.arguments) for call in message.tool_calls or ()]
    return message.content or "", calls


def through_responses(api, seed, choice):
    with api.responses.stream(
        model="tiny",
        instructions=SYSTEM,
        input=[
            {"role": "user", "content": QUESTION},
            {"role": "assistant", "content": REMARK},
            {"type": "function_call", "call_id": ID, "name": NAME, "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": ID, "output": RESULT},
        ],
        tools=[{"type": "function", **FUNCTION}],
        tool_choice=choice,
        max_output_tokens=MAX_TOKENS,
        extra_body={"seed": seed},
    ) as stream:
        response = list(stream)[-1].response
    calls = [item for item in response.output if item.type == "function_call"]
    whole = [json.loads(call.arguments) for call in calls if call.status == "completed"]
    return response.output_text, whole


def through_messages(server, seed, choice):
    use = {"type": "tool_use", "id": ID, "name": NAME, "input": json.loads(ARGUMENTS)}
    result = {"type": "tool_result", "tool_use_id": ID, "content": RESULT}
    with anthropic.Anthropic(base_url=server.url, api_key=server.key or "none") as client:
        blocks = client.messages.create(
            model="tiny",
            system=SYSTEM,
            messages=[
                {"role": "user", "content": QUESTION},
                {"role": "assistant", "content": [{"type": "text", "text": REMARK}, use]},
                {"role": "user", "content": [result]},
            ],
            tools=[{"name": NAME, "input_schema": FUNCTION["parameters"]}],
            tool_choice={"type": "any" if choice == "required" else choice},
            max_tokens=MAX_TOKENS,
            extra_body={"seed": seed},
        ).content
    text = "".join(block.text for block in blocks if block.type == "text")
    return text, [block.input for block in blocks if block.type == "tool_use"]


@pytest.mark.parametrize("where", ["in-process", pytest.param("ray", marks=pytest.mark.ray)])
def test_one_seeded_conversation_gives_one_answer_in_all_four(where, server, api, client):
    answers = []
    for request in [(1, "auto"), (2, "auto"), (3, "required")]:
        answers.append(expected := through_grpc(client, *request))
        assert through_chat(api, *request) == expected
        assert through_responses(api, *request) == expected
        assert through_messages(server, *request) == expected
    (first, _), (second, _), (_, calls) = answers
    assert first != second
    assert calls
