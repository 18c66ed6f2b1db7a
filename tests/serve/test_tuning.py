"""Settings that change while the server runs. tests/cluster/ covers `serve deploy`."""

import contextlib
import math
import os
import signal

import pytest
import yaml

from specray import Client, SamplingParams
from specray.api.completion import join
from specray.config import CommandConfig
from specray.errors import ConfigError, UnknownModelError
from specray.serve.tuning import write_user_config
from tests.support.in_process import InProcessServer
from tests.support.server import Server, is_alive, wait_for

STARTED_WITH = {"num_speculative_tokens": 4, "proposers": "draft", "served_model_name": "tiny"}


@pytest.fixture(scope="module")
def in_process_server(tiny, tiny_draft):
    settings = STARTED_WITH | {"profiles": {"old": {}}, "max_num_seqs": 33}
    with InProcessServer(model=tiny, speculative_model=tiny_draft, **settings) as running:
        yield running


@pytest.fixture(autouse=True)
def first_settings(request, on_ray):
    if not on_ray:
        request.getfixturevalue("in_process_server").reconfigure({})


def seeded(seed, max_tokens=60):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True)


def draft_length(client):
    totals = client.generate("hi", seeded(0))[0].speculation
    return math.ceil(totals.drafted_tokens / totals.target_steps)


def test_k_changes_under_32_streams_and_no_text_does(server, client, plain):
    assert draft_length(client) == 4
    streams = [client.stream("hi", seeded(seed, 150)) for seed in range(32)]
    firsts = [next(stream) for stream in streams]
    server.reconfigure({"num_speculative_tokens": 1})
    assert draft_length(client) == 1
    answers = [join([first, *rest])[0] for first, rest in zip(firsts, streams, strict=True)]
    expected = plain(["hi"] * 32, [seeded(seed, 150) for seed in range(32)])
    assert [each.token_ids for each in answers] == [each.token_ids for each in expected]


def test_profiles_come_and_go_and_a_key_that_is_left_out_has_its_first_value(server):
    server.reconfigure({"num-speculative-tokens": 1})
    server.reconfigure({"profiles": {"new": {"num_speculative_tokens": 2}}})
    assert server.status()["models"] == ["tiny", "tiny:new"]
    for model, length in [("tiny", 4), ("tiny:new", 2)]:
        with Client(server.grpc_address, model=model) as client:
            assert draft_length(client) == length
    with Client(server.grpc_address, model="tiny:old") as gone, pytest.raises(UnknownModelError):
        gone.generate("hi")


def test_proposers_can_be_turned_off_and_lookup_on(server, client):
    server.reconfigure({"proposers": "none"})
    assert draft_length(client) == 0
    server.reconfigure({"proposers": ["lookup"]})
    client.generate("hi", seeded(0))  # which puts the answer in lookup's store
    (answer,) = client.generate("hi", seeded(0), trace=True)
    assert {origin.source for origin in answer.origins} == {"lookup", "target"}


def test_the_cap_on_a_step_reaches_the_engine(server, client):
    for user_config, seconds in [({"max_step_ms": 250}, 0.25), ({}, math.inf)]:
        server.reconfigure(user_config)
        client.generate("hi", seeded(0, max_tokens=1))
        assert server.engine.speculator.planner.max_step_s == seconds


@pytest.mark.parametrize(
    ("user_config", "cause"),
    [
        ({"num_speculative_tokens": 99}, "must be 'auto' or 0 to 32"),
        ({"num_speculative_tokens": 1, "dtype": "float16"}, "a change of dtype needs a restart"),
        ({"num_speculative_token": 1}, "did you mean num_speculative_tokens"),
        ({"proposers": "head"}, "the proposer head is not loaded"),
        ({"profiles": {"p": {"proposers": "lookup"}}}, "the profile p needs lookup"),
        ([1], "must hold settings"),
    ],
)
def test_a_bad_config_is_refused_and_the_old_one_stays(server, client, user_config, cause):
    server.reconfigure({"num_speculative_tokens": 2})
    server.reconfigure(user_config)
    assert cause in server.status()["tuning"]["refusal"]
    assert (draft_length(client), server.metrics()["config_refused"]) == (2, 1)
    server.reconfigure({"num_speculative_tokens": 3})
    assert (draft_length(client), server.metrics()["config_refused"]) == (3, 0)


def test_a_file_may_change_only_what_can_change_live():
    running = CommandConfig(api_key="one")
    assert write_user_config(running, CommandConfig(api_key="one", proposers="lookup")) == {
        "num_speculative_tokens": "auto",
        "proposers": ["lookup"],
        "max_step_ms": None,
        "profiles": {},
    }
    with pytest.raises(ConfigError, match="a change of api_key, port needs a restart"):
        write_user_config(running, CommandConfig(api_key="two", port=1))


@contextlib.contextmanager
def reloaded(server, text, answer):
    """The file is put back afterwards, since other tests share the server."""

    def reload(text, answer):
        count = server.log.read_text().count(answer)
        server.config.write_text(text)
        os.kill(server.process.pid, signal.SIGUSR1)
        wait_for(lambda: server.log.read_text().count(answer) > count, 60, answer)

    first = server.config.read_text()
    try:
        reload(text, answer)
        yield
    finally:
        reload(first, "read again")


@pytest.mark.ray
def test_sigusr1_reloads_the_file_and_restarts_nothing(server, client):
    settings, workers = yaml.safe_load(server.config.read_text()), server.status()["workers"]
    with reloaded(server, yaml.dump(settings | {"num_speculative_tokens": 1}), "read again"):
        assert draft_length(client) == 1
        with reloaded(server, "{", "old ones stay"):
            assert draft_length(client) == 1
        with reloaded(server, yaml.dump(settings | {"proposers": "head"}), "head is not loaded"):
            assert draft_length(client) == 1
    assert server.status()["tuning"]["num_speculative_tokens"] == 4
    assert server.status()["workers"] == workers


@pytest.mark.ray
def test_a_gateway_that_restarts_gets_the_reloaded_settings(tiny, tmp_path):
    def tuned():
        with contextlib.suppress(ValueError):  # while it restarts, the proxy answers in plain text
            return server.status()["tuning"]["num_speculative_tokens"] == 1

    (config := tmp_path / "config.yaml").write_text("num_speculative_tokens: 4")
    with Server(tmp_path, tiny, "--config", config) as server:
        config.write_text("num_speculative_tokens: 1")
        server.process.send_signal(signal.SIGUSR1)
        wait_for(lambda: "read again" in server.log.read_text(), 60, "the reload")
        (gateway := server.gateway()).kill()
        wait_for(lambda: not is_alive(gateway), 30, "the Gateway's end")
        wait_for(tuned, 120, "the new Gateway to have the settings", pause=0.3)
        server.gateway().kill()
    assert server.process.returncode == 0, "without a Gateway to drain, it still stops cleanly"
