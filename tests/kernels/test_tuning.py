"""Choosing among a product's tilings by their times."""

import pytest
import torch

from tests.support.backends import triton_ops
from tests.support.weights import make_weight

tuning = pytest.importorskip("specray_kernels.gpu.tuning")
TILINGS = [tuning.Tiling(outputs, 128, 4, 4, False) for outputs in (128, 64, 32)]


class FakeGpu:
    """A launch takes the time that `times` gives its tiling, or raises what it gives."""

    def __init__(self):
        self.times, self.launched, self.is_capturing = [3, 1, 2], [], False

    def launch(self, tiling):
        self.launched.append(tiling)
        if isinstance(time := self.times[TILINGS.index(tiling)], Exception):
            raise time
        return time

    def choose(self, tuner, key="key"):
        return TILINGS.index(tuner.choose(key, TILINGS, self.launch))


@pytest.fixture
def fake(monkeypatch, tmp_path):
    fake = FakeGpu()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "do_bench", lambda launch, **_: launch())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: fake.is_capturing)
    return fake


def test_the_fastest_is_remembered_across_starts_for_its_key_and_device(fake):
    assert fake.choose(tuning.Tuner("H100")) == 1
    fake.times = [3, 2, 1]
    assert fake.choose(tuning.Tuner("H100")) == 1
    assert fake.launched == TILINGS
    assert fake.choose(tuning.Tuner("H100"), "another") == 2
    assert fake.choose(tuning.Tuner("L40S")) == 2


def test_a_capture_times_nothing_but_uses_what_is_known(fake):
    tuner, fake.is_capturing = tuning.Tuner("H100"), True
    assert (fake.choose(tuner), fake.launched) == (0, [])
    fake.is_capturing = False
    assert fake.choose(tuner) == 1
    fake.is_capturing = True
    assert fake.choose(tuner) == 1


def test_a_gain_that_may_be_noise_keeps_the_default(fake):
    fake.times = [1, 0.99, 2]
    assert fake.choose(tuning.Tuner("H100")) == 0


def test_a_tiling_that_does_not_fit_the_chip_is_passed_over(fake):
    fake.times[1] = tuning.OutOfResources(2, 1, "shared memory")
    assert fake.choose(tuning.Tuner("H100")) == 2


def test_without_memory_for_timing_the_default_serves_until_the_next_start(fake):
    fake.times[0] = torch.OutOfMemoryError()
    assert fake.choose(tuning.Tuner("H100")) == 0
    fake.times[0] = 3
    assert fake.choose(tuning.Tuner("H100")) == 1


def test_a_damaged_entry_is_timed_again(fake, tmp_path):
    fake.choose(tuning.Tuner("H100"))
    (path,) = tmp_path.rglob("*.txt")
    path.write_text("Tiling(")
    fake.times = [3, 2, 1]
    assert fake.choose(tuning.Tuner("H100")) == 2


def test_only_compiled_kernels_are_tuned_and_never_under_batch_invariance(device):
    assert (triton_ops(device).tuner is not None) == (device == "cuda")
    assert triton_ops(device, batch_invariant=True).tuner is None


def test_every_tiling_gives_the_same_bits_however_often_it_is_launched(device):
    """Otherwise ranks that tune differently would disagree about a weight that all of them hold."""

    class TriesAll:
        def choose(self, key, tilings, launch):
            results.clear()
            for tiling in tilings:
                launch(tiling)
                results.append(launch.__self__.out.clone())
            return tilings[0]

    ops, results = triton_ops(device, torch.bfloat16), []
    ops.tuner, matrix = TriesAll(), ops.pack(make_weight("int4", 70, 1024))
    for num_rows in [3] if device == "cpu" else [3, 30, 60, 200]:
        last = ops.logits(torch.randn(num_rows, 1024, device=device).bfloat16(), matrix)
        assert len(results) > 1
        assert all(torch.equal(result, last) for result in results)


@pytest.mark.gpu
def test_a_product_is_tuned_at_its_first_use_and_can_then_be_captured(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    ops, graph = triton_ops("cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    matrix, x = ops.pack(make_weight("int4", 256, 2048)), torch.randn(2, 2048).bfloat16().cuda()
    eager = ops.linear(x, matrix)
    assert len(list(tmp_path.rglob("specray_tiling.txt"))) == 1
    with torch.cuda.graph(graph):
        replayed = ops.linear(x, matrix)
    graph.replay()
    assert torch.equal(replayed, eager)
