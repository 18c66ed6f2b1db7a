"""The settings that change what a request gets where it does not say."""

import json
import shutil

import pytest

from specray import LLM, SamplingParams
from specray.api.frontend import Frontend
from specray.api.options import Options
from specray.api.query import Query
from specray.config import EngineConfig
from specray.errors import ConfigError
from specray.resolve import resolve
from tests.support.in_process import InProcessServer
from tests.support.tiny import edit_json

HELLO = [{"role": "user", "content": "hi"}]


def frontend(model, **settings):
    return Frontend(*resolve(EngineConfig(model=model, **settings), has_gpu=False))


def job(frontend, **sampling):
    return frontend.start(Query([("hi", SamplingParams(**sampling))], None, Options())).jobs[0]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("defaults") / "model")
    edit_json(folder / "generation_config.json", temperature=0.5, top_k=7, max_new_tokens=3)
    return folder


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (0.5, 7, 0)),
        ({"generation_config": "vllm"}, (1, 0, 0)),
        ({"override_generation_config": {"top_k": 2, "presence_penalty": 1.5}}, (0.5, 2, 1.5)),
        ({"override_generation_config": {"top_k": None}}, (0.5, 0, 0)),
        ({"generation_config": "vllm", "override_generation_config": '{"top_k": 2}'}, (1, 2, 0)),
    ],
)
def test_sampling_defaults_follow_the_settings_and_yield_to_a_request(model, settings, expected):
    server = frontend(model, **settings)
    unset, own = job(server).sampling, job(server, temperature=2, top_k=0, presence_penalty=0)
    assert (unset.temperature, unset.top_k, unset.presence_penalty) == expected
    assert (own.sampling.temperature, own.sampling.top_k, own.sampling.presence_penalty) == (
        2,
        0,
        0,
    )
    assert unset.stop_token_ids == job(frontend(model)).sampling.stop_token_ids != ()
    assert job(server, max_tokens=9).max_tokens == 9


def test_a_folder_replaces_the_models_defaults_and_may_cap_answers(model, tmp_path):
    content = {"top_p": 0.25, "max_new_tokens": 5, "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(content))
    server = frontend(model, generation_config=tmp_path)
    assert (job(server).sampling.temperature, job(server).sampling.top_p) == (1, 0.25)
    assert [job(server, max_tokens=n).max_tokens for n in (None, 9, 2)] == [5, 5, 2]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"generation_config": "nowhere"}, "no nowhere/generation_config.json"),
        ({"override_generation_config": {"num_beams": 2}}, "cannot set num_beams"),
        ({"override_generation_config": {"top_p": 7}}, "override_generation_config .*top_p"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "max_new_tokens must be 1 or more"),
        ({"default_chat_template_kwargs": {"messages": []}}, "messages cannot be set"),
    ],
)
def test_a_bad_default_is_refused_at_start_up(tiny, settings, named):
    with pytest.raises(ConfigError, match=named):
        frontend(tiny, **settings)


def test_a_seed_repeats_a_run_but_not_an_answer(tiny):
    def run(seed):
        llm, sampling = LLM(tiny, seed=seed), SamplingParams(max_tokens=20, ignore_eos=True)
        return [llm.generate("hi", sampling)[0].token_ids for _ in range(2)]

    first = run(0)
    assert first == run(0) != run(1)
    assert first[0] != first[1]
    assert job(frontend(tiny, seed=0), seed=5).sampling.seed == 5
    assert job(frontend(tiny)).sampling.seed != job(frontend(tiny)).sampling.seed


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "hi False x"),
        ({"chat_template_kwargs": {"mood": "y"}}, "hi False y"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "hi True x"),
        ({"reasoning_effort": "high"}, "hi True x"),
    ],
)
def test_template_variables_have_defaults_that_a_request_overrides(tiny, options, expected):
    server = frontend(
        tiny,
        chat_template="{{ messages[0].content }} {{ enable_thinking }} {{ mood }}",
        default_chat_template_kwargs={"enable_thinking": False, "mood": "x"},
    )
    started = server.start(Query([(HELLO, SamplingParams())], None, Options(**options)))
    assert started.jobs[0].prompt_ids == server.tokenize(HELLO, Options(**options))
    assert server.detokenize(started.jobs[0].prompt_ids) == expected
    assert job(server).prompt_ids == server.tokenize("hi", Options())


def test_reaching_the_servers_cap_is_no_overflow_to_anthropics_clients(tiny):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 99, "temperature": 0}
    with InProcessServer(model=tiny, override_generation_config={"max_new_tokens": 2}) as server:
        reply = server.http.post("/v1/messages", json=body).json()
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 2)
