"""The checks that a GPU's start-up makes, here on the C kernels."""

import threading
from dataclasses import replace

import pytest
import torch

from specray import LLM, SamplingParams
from specray.errors import ConfigError
from specray.worker.loading import load_runner
from tests.support.in_process import InProcessServer
from tests.support.planted import negate_last_row, plant_graph, plant_kernel
from tests.support.ranks import sharded_llm

PROMPT = list(b"abcabcabcabcab")
SAMPLINGS = [SamplingParams(temperature=t, top_p=0.8, seed=3, max_tokens=24) for t in (0, 1)]
SIZES = {"kv_cache_tokens": 1024, "max_num_batched_tokens": 64}


def generate(llm):
    return [answer.token_ids for answer in llm.generate([PROMPT] * 2, SAMPLINGS)]


@pytest.fixture(scope="module")
def right(tiny):
    return generate(LLM(tiny, **SIZES))


def check_at_start(monkeypatch):
    def load(settings, *arguments, **keywords):
        return load_runner(replace(settings, checks_at_start=True), *arguments, **keywords)

    monkeypatch.setattr("specray.llm.load_runner", load)


def shift_ids(result, *_):
    result[1].add_(1).remainder_(200)


def spoil_cache(_, qkv, heads, rope, cache, ragged):
    cache[1].neg_()


def fail(*_):
    raise RuntimeError("no such instruction\nand a long trace")


def negate_in_prompts(result, *_):
    if len(result) > 8:
        result.neg_()


FAULTS = {
    "attention": negate_last_row,
    "linear": negate_in_prompts,
    "rope_store": spoil_cache,
    "sample": shift_ids,
    "truncate": lambda _, logits, *settings: logits.copy_(torch.roll(logits, 1, 1)),
}


@pytest.mark.parametrize("op", FAULTS)
def test_a_wrong_kernel_gives_way_to_the_reference(tiny, right, monkeypatch, caplog, op):
    plant_kernel(monkeypatch, op, FAULTS[op])
    monkeypatch.setattr("specray_kernels.cpu.CpuOps.record", lambda _, run: (run(), None))
    assert generate(LLM(tiny, **SIZES)) != right
    check_at_start(monkeypatch)
    assert generate(LLM(tiny, **SIZES)) == right
    (warning,) = caplog.messages
    assert warning.count("the kernel") == 1
    assert f"the kernel {op} is off by" in warning


def test_a_wrong_graph_gives_way_to_eager_steps(tiny, right, monkeypatch, caplog):
    plant_graph(monkeypatch)
    assert generate(LLM(tiny, **SIZES)) != right
    assert generate(LLM(tiny, enforce_eager=True, **SIZES)) == right
    check_at_start(monkeypatch)
    assert generate(LLM(tiny, **SIZES)) == right
    (warning,) = caplog.messages
    assert "the graph" in warning


def test_sound_workers_start_without_a_warning(tiny, tiny_draft, right, monkeypatch, caplog):
    check_at_start(monkeypatch)
    llm = LLM(tiny, speculative_model=tiny_draft, **SIZES)
    assert generate(llm) == right
    assert llm._target.runner.checks.results
    assert not caplog.messages


def test_a_kernel_that_fails_on_one_rank_is_replaced_on_all(tiny, right, monkeypatch):
    def join(group):
        ranks[threading.get_ident()] = group.rank
        return group

    def fail_on_rank_1(*_):
        if ranks.get(threading.get_ident()):
            fail()

    ranks, fallbacks = {}, []

    def load(*arguments):
        runner = load_runner(*arguments)
        fallbacks.append(runner.checks.fallbacks)
        return runner

    plant_kernel(monkeypatch, "gate", fail_on_rank_1)
    monkeypatch.setattr("tests.support.ranks.load_runner", load)
    with sharded_llm(2, tiny, join=join, checks_at_start=True, **SIZES) as llm:
        assert generate(llm) == right
    cause = "the kernel gate raised RuntimeError: no such instruction"
    assert fallbacks == [[f"{cause}; using PyTorch's, in eager steps"]] * 2


def test_status_names_the_fallback(tiny, monkeypatch):
    plant_kernel(monkeypatch, "attention", negate_last_row)
    check_at_start(monkeypatch)
    with InProcessServer(model=str(tiny), **SIZES) as server:
        (replica,) = server.http.get("/status").json()["replicas"]
    (line,) = replica["fallbacks"]
    assert line.startswith("target: the kernel attention is off by")


def test_batch_invariance_refuses_to_fall_back(tiny, monkeypatch):
    plant_kernel(monkeypatch, "attention", negate_last_row)
    check_at_start(monkeypatch)
    with pytest.raises(ConfigError, match=r"attention is off by .* allows no fallback"):
        LLM(tiny, batch_invariant=True, **SIZES)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_dtype": "fp8", "device": "cpu"}, "kv_cache_dtype is fp8, which needs a GPU"),
        ({"activation_dtype": "fp8", "device": "cpu"}, "activation_dtype is fp8, which needs a"),
        ({"batch_invariant": True, "acceptance": "rejection"}, "needs the coupled acceptance"),
    ],
)
def test_settings_that_cannot_be_kept_are_refused(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny, **settings)
