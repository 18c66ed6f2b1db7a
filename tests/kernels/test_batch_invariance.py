"""With `batch_invariant`, whole models in bfloat16 give a row the same bits in any batch."""

import random

import pytest
import torch

from specray.protocol.jobs import Sampling
from specray.synthetic.models import TINY, make_runner, vary
from specray.synthetic.shapes import TINY_KINDS
from specray.worker.checks.requests import Requests
from tests.support.backends import triton_ops

# Each has a prompt's length. The Llama's answer crosses into attention's second span of keys.
MODELS = {
    "llama": (vary(TINY, [0]), 63, {}),
    "int4 with an fp8 cache": (
        vary(TINY, [0]),
        9,
        {"quantization": "int4", "kv_cache_dtype": "fp8"},
    ),
    **{name: (spec, 9, {}) for name, spec in TINY_KINDS.items()},
}


class Trial:
    """Each way returns the log-probabilities of all tokens, at three positions after the prompt."""

    def __init__(self, ops, spec, length, settings):
        sizes = {"max_model_len": length + 12, "max_num_seqs": 3}
        self.runner = make_runner(spec, ops, dtype="bfloat16", **sizes, **settings)
        self.requests = Requests(self.runner, 3, length + 12)
        self.prompt = random.Random(0).choices(range(spec.vocab_size), k=length)
        self.sampling = Sampling(0.8, top_p=0.9, seed=5, logprobs=spec.vocab_size)
        self.answer = []

    def alone(self):
        self._read_prompt()
        verdicts = [self._step(self.requests.decode(0)) for _ in range(3)]
        self.answer = self.requests.token_ids(0)[len(self.prompt) :]
        return [each for verdict in verdicts for each in verdict.logprobs]

    def in_a_crowd(self):
        requests = self.requests
        self._read_prompt()
        requests.admit(1, range(18), Sampling())
        requests.admit(2, [3], Sampling(1.0, top_k=4))
        verdicts = [
            self._step(requests.prefill(1, 17), requests.decode(0), requests.prefill(2, 1)),
            self._step(requests.prefill(1, 1), requests.decode(2, [1, 2]), requests.decode(0)),
            self._step(requests.decode(0), requests.decode(1)),
        ]
        return [each for verdict in verdicts for each in verdict.logprobs]

    def in_a_chain(self):
        self._read_prompt()
        return self._step(self.requests.decode(0, self.answer[1:3])).logprobs

    def in_a_tree(self):
        self._read_prompt()
        first, second = self.answer[1:3]
        nodes, parents = [first ^ 1, second, first, second ^ 1, second], [-1, 0, -1, 2, 2]
        return self._step(self.requests.decode(0, nodes, parents)).logprobs

    def in_a_prompt(self):
        sampling = self.sampling._replace(prompt_logprobs=True)
        self.requests.admit(0, self.prompt + self.answer[:3], sampling)
        self.requests.step([self.requests.prefill(0, 5)])
        (verdict,) = self.requests.read_prompt(0).verdicts
        return [*verdict.prompt_logprobs[-2:], *verdict.logprobs]

    def _read_prompt(self):
        self.requests.admit(0, self.prompt, self.sampling)
        self.requests.read_prompt(0)

    def _step(self, *chunks):
        return next(each for each in self.requests.step(chunks).verdicts if each.seq_id == 0)


@pytest.fixture(autouse=True)
def _short_spans(monkeypatch):
    """The interpreter is slow at long prompts. test_invariant_mixers.py has the real spans."""
    attention = pytest.importorskip("specray_kernels.gpu.attention")
    for name in ("_FIXED_STRIPING", "_FREE_STRIPING"):
        monkeypatch.setattr(attention, name, getattr(attention, name)._replace(span=64))


def start_trial(device, name, batch_invariant):
    spec, length, settings = MODELS[name]
    ops = triton_ops(device, torch.bfloat16, batch_invariant=batch_invariant)
    if device == "cpu":  # enough for a request's attention to be split when it is alone
        ops.chip = ops.chip._replace(num_multiprocessors=2)
    return Trial(ops, spec, length, settings | {"batch_invariant": batch_invariant})


@pytest.mark.parametrize("name", MODELS)
def test_a_row_has_the_same_bits_alone_in_a_crowd_in_a_draft_and_in_a_prompt(device, name):
    trial = start_trial(device, name, True)
    alone = trial.alone()
    assert trial.in_a_crowd() == alone
    assert trial.in_a_chain() == alone
    assert trial.runner.is_recurrent or trial.in_a_tree() == alone
    assert trial.in_a_prompt() == alone


def test_without_the_setting_the_bits_differ(device):
    trial = start_trial(device, "llama", False)
    assert trial.alone() != trial.in_a_prompt()
