import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from specray import SamplingParams, SpecrayError, SpeculationParams
from specray.api.completion import join
from specray.api.proto.inference_pb2 import GenerateRequest
from specray.api.proto.inference_pb2_grpc import InferenceStub
from tests.support.marks import on_both_servers
from tests.support.server import LONG_CONTEXT, wait_for
from tests.support.tiny import greedy

SEEDED = SamplingParams(seed=5, max_tokens=30, ignore_eos=True, temperature=0.8, top_p=0.9)


@pytest.mark.ray
def test_greedy_tokens_are_transformers(client, oracle):
    (answer,) = client.generate(
        [1, 2, 3], SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    )
    assert answer.token_ids == greedy(oracle, [1, 2, 3], 30)
    assert (answer.finish_reason, answer.usage.completion_tokens) == ("length", 30)
    assert answer.speculation.accepted_tokens == 30 - answer.speculation.target_steps > 0


@pytest.mark.parametrize("prompt", ["hello", [9, 8], [{"role": "user", "content": "hi"}]])
@pytest.mark.ray
def test_two_ranks_with_drafts_give_the_text_of_one_without(client, plain, prompt):
    sampling = SEEDED.model_copy(update={"n": 3, "logit_bias": {65: 3}, "logprobs": 2})
    expected = plain([prompt], sampling)
    for answers in (client.generate(prompt, sampling), join(client.stream(prompt, sampling))):
        for answer, alone in zip(answers, expected, strict=True):
            assert (answer.text, answer.token_ids) == (alone.text, alone.token_ids)
            assert answer.logprobs[-1].top[1].token == alone.logprobs[-1].top[1].token


@pytest.mark.parametrize(
    ("speculation", "most"),
    [
        ({"enabled": False}, 0),
        ({"num_tokens": 0}, 0),
        ({"proposers": []}, 0),
        ({"num_tokens": 1}, 1),
    ],
)
def test_a_request_sets_its_own_speculation(client, speculation, most):
    stats = client.generate("hi", SEEDED, SpeculationParams(**speculation))[0].speculation
    assert math.ceil(stats.drafted_tokens / stats.target_steps) == most


@on_both_servers
def test_a_stop_string_ends_one_choice_while_the_others_go_on(server, client, plain):
    bias = dict.fromkeys(b"abcd", 100)
    sampling = SamplingParams(
        seed=1, n=4, logit_bias=bias, stop="ab", max_tokens=400, temperature=9
    )
    expected = [(each.text, each.token_ids) for each in plain("hi", sampling)]
    assert len({len(ids) for _, ids in expected}) > 1
    assert [(each.text, each.token_ids) for each in client.generate("hi", sampling)] == expected
    wait_for(lambda: not server.status()["replicas"][0]["kv_cache_tokens_used"], 30, "free blocks")


@pytest.mark.ray
def test_fifty_unseeded_requests_on_two_ranks_all_finish_and_differ(client):
    sampling = SamplingParams(max_tokens=20, ignore_eos=True)
    with ThreadPoolExecutor(50) as pool:
        answers = pool.map(lambda _: client.generate("hi", sampling, timeout=120)[0], range(50))
        assert len({tuple(each.token_ids) for each in answers}) == 50


@pytest.mark.ray
def test_32_requests_run_in_one_batch_and_leave_nothing_when_cancelled(server):
    request = GenerateRequest(prompt="hi", sampling={"ignore_eos": True})
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = InferenceStub(channel)
        calls = [stub.GenerateStream(request, metadata=server.metadata) for _ in range(40)]
        wait_for(lambda: server.held()[:2] == (32, 8), 60, "a full batch")
        for call in calls:
            call.cancel()
    wait_for(lambda: server.held()[:2] == (0, 0), 30, "an empty batch")
    assert server.status()["replicas"][0]["kv_cache_tokens_used"] == 0


@pytest.mark.ray
def test_reflection_describes_the_service(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "specray.v1.Inference" in database.get_services()
        (service,) = database.FindFileContainingSymbol("specray.v1.Inference").service
    assert [method.name for method in service.method] == [
        "Generate",
        "GenerateStream",
        "Tokenize",
        "Detokenize",
        "Status",
    ]


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"prompt": "a", "sampling": {"temperature": -1}}, "INVALID_ARGUMENT", "temperature"),
        ({"prompt": "a", "sampling": {"top_p": math.nan}}, "INVALID_ARGUMENT", "top_p"),
        ({"prompt": "a", "speculation": {"proposers": ["x"]}}, "INVALID_ARGUMENT", "proposers"),
        ({"prompt": "a", "model": "other"}, "NOT_FOUND", "'other' is not served"),
        ({}, "INVALID_ARGUMENT", "exactly one"),
        ({"prompt": "a", "prompt_token_ids": [1]}, "INVALID_ARGUMENT", "exactly one"),
        ({"prompt_token_ids": [250]}, "INVALID_ARGUMENT", "250 is no token id"),
        ({"prompt_token_ids": [1] * LONG_CONTEXT}, "INVALID_ARGUMENT", "max_model_len"),
        ({"messages": [{"role": "king", "content": "a"}]}, "INVALID_ARGUMENT", "role"),
    ],
)
@on_both_servers
def test_a_bad_request_gets_its_code_and_a_short_message(server, method, fields, code, named):
    with (
        grpc.insecure_channel(server.grpc_address) as channel,
        pytest.raises(grpc.RpcError) as error,
    ):
        list(
            getattr(InferenceStub(channel), method)(
                GenerateRequest(**fields), metadata=server.metadata
            )
        )
    assert error.value.code().name == code
    assert named in error.value.details()
    assert "\n" not in error.value.details()


def test_the_client_raises_specrays_own_errors(client):
    with pytest.raises(SpecrayError, match="999 is no token id"):
        client.generate([999])
