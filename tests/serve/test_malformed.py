"""Seeded, generated bad requests, beside a stream that must not notice them.

The server in this process gets them all. The first few also go through Serve, to real ranks.
"""

import copy
import json
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from specray import SamplingParams
from specray.api.completion import join
from specray.api.proto.inference_pb2 import GenerateRequest
from specray.api.proto.inference_pb2_grpc import InferenceStub
from tests.api.test_structured import SMALL
from tests.support.marks import on_both_servers
from tests.support.tiny import TOOLS

SAMPLING = {
    "max_tokens": 3, "n": 2, "temperature": 0.5, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "seed": 1,
    "presence_penalty": 1, "repetition_penalty": 2, "stop": ["x"], "stop_token_ids": [3],
}  # fmt: skip
COMMON = SAMPLING | {
    "model": "tiny",
    "logit_bias": {"5": 1},
    "stream": True,
    "stream_options": {"include_usage": True},
    "speculation": {"num_tokens": 2, "proposers": ["draft"]},
    "prediction": {"type": "content", "content": [{"type": "text", "text": "abc"}]},
    "cache_salt": "s",
}
CALLED = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "function": {"name": "time", "arguments": "{}"}}],
}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}, CALLED]
# A tool that leaves room for an answer in the tiny model's context.
BRIEF = {"function": {"name": "a", "parameters": {"properties": {"b": {"enum": [1]}}}}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
TEMPLATE_FIELDS = {
    "add_generation_prompt": False,
    "continue_final_message": False,
    "reasoning_effort": "low",
}
SHOWN = {"prompt_logprobs": 1, "skip_special_tokens": False, "include_stop_str_in_output": True}
BODIES = [
    ("v1/completions", COMMON | {"prompt": [[1, 2]], "echo": True, "logprobs": 2, "min_tokens": 1}),
    ("v1/completions", COMMON | {"prompt": "a", "structured_outputs": {"choice": ["a", "b"]}}),
    ("v1/completions", {"prompt": "a", "max_tokens": 3, "guided_regex": "a+"}),
    ("v1/completions", {"prompt": "a", "max_tokens": 9, "guided_json": SMALL}),
    ("v1/chat/completions", COMMON | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1}),
    (
        "v1/chat/completions",
        {"messages": MESSAGES[:1], "max_tokens": 3, "tools": [BRIEF], "tool_choice": "required"},
    ),
    ("tokenize", {"messages": MESSAGES, "tools": TOOLS, "chat_template_kwargs": {"a": 1}}),
    (
        "tokenize",
        {"messages": MESSAGES[:1], "tools": TOOLS, "tool_choice": ALLOWED} | TEMPLATE_FIELDS,
    ),
    ("v1/chat/completions", {"messages": MESSAGES, "max_tokens": 3} | TEMPLATE_FIELDS | SHOWN),
    ("detokenize", {"tokens": [1, 2]}),
]
TEXTS = [
    "",
    " ",
    "\0",
    "<|end|>",
    "{{",
    "(",
    "\\",
    "é" * 2000,
    "NaN",
    "[1]",
    '{"a": NaN}',
    '"\\ud800"',
]
NUMBERS = [
    -1,
    0,
    250,
    2**31 - 1,
    2**32 - 1,
    2**63 - 1,
    10**30,
    1e-320,
    1e39,
    0.5,
    math.nan,
    -math.inf,
]
ODDITIES = [*TEXTS, *NUMBERS, "\ud800", None, True, [], [[]], [None], {}, {"\ud800": 1}, [{}], [-1]]


def mutate(value, generator, oddities):
    """Replace one part, at any depth."""
    places, level = [], [value := copy.deepcopy(value)]
    while level:
        holder = level.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            level += [holder[key]] if isinstance(holder[key], dict | list) else []
    holder, key = generator.choice(places)
    holder[key] = generator.choice(oddities)
    return value


@pytest.fixture
def bystander(client, plain):
    """Streams the same answer over and over, for as long as the test runs."""
    sampling, done = SamplingParams(seed=9, max_tokens=100, ignore_eos=True), threading.Event()

    def listen():
        answers = set()
        while not done.is_set():
            answers.add(join(client.stream("beside", sampling, timeout=120))[0].text)
        return answers

    with ThreadPoolExecutor(1) as pool:
        listening = pool.submit(listen)
        yield
        done.set()
    assert listening.result() == {plain("beside", sampling)[0].text}


@on_both_servers
def test_over_http(server, bystander, on_ray):
    generator, statuses = random.Random(0), set()
    with httpx.Client(base_url=server.url, headers=server.metadata, timeout=120) as http:
        for _ in range(150 if on_ray else 1200):
            route, body = generator.choice(BODIES)
            mutated = mutate(body, generator, ODDITIES)
            if on_ray and mutated.get("max_tokens") != body.get("max_tokens"):
                continue  # it could fill that server's long context
            content = json.dumps(mutated)
            response = http.post(route, content=content)
            statuses.add(response.status_code)
            assert response.status_code < 500, content
            assert "server_error" not in response.text, content
            assert response.is_success or response.json()["error"]["message"]
    assert statuses == {200, 400, 404} or (on_ray and statuses == {200, 400})


@on_both_servers
def test_over_grpc(server, bystander, on_ray):
    common = {"sampling": SAMPLING | {"logit_bias": {5: 1}, "logprobs": 1}, "cache_salt": "s"}
    messages = [{"role": "user", "content": "hi", "tool_calls": [{"name": "a", "arguments": "{}"}]}]
    tools = [{"name": "a", "parameters": json.dumps(BRIEF["function"]["parameters"])}]
    requests = [
        common | {"prompt_token_ids": [1, 2], "echo": True, "speculation": {"num_tokens": 2}},
        common | {"prompt": "a", "structured_outputs": {"json": "{}"}, "prediction": "b"},
        common
        | {"messages": messages, "tools": tools, "tool_name": "a", "chat_template_kwargs": "{}"},
    ]
    generator, codes = random.Random(0), []
    with grpc.insecure_channel(server.grpc_address) as channel:
        for _ in range(250 if on_ray else 1500):
            fields = mutate(generator.choice(requests), generator, [*TEXTS, *NUMBERS, [], {}])
            try:
                request = GenerateRequest(**fields)
            except (TypeError, ValueError, AttributeError, OverflowError):
                continue  # protobuf's own types forbid it
            if request.sampling.max_tokens not in range(1, 10):
                request.sampling.max_tokens = 3
            try:
                list(
                    InferenceStub(channel).GenerateStream(
                        request, timeout=120, metadata=server.metadata
                    )
                )
                codes.append("OK")
            except grpc.RpcError as error:
                codes.append(error.code().name)
            assert codes[-1] in ("OK", "INVALID_ARGUMENT"), fields
    assert min(codes.count("OK"), codes.count("INVALID_ARGUMENT")) > (10 if on_ray else 50)
