import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from specray_kernels import select_ops
from tests.support.attention import make_batch, make_heads, make_rope

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (17, 33), (250, 48), (1000, 700)])
def test_linear_equals_a_float64_product(cpu_ops, dtype, shape):
    weight, bias = torch.randn(shape).to(dtype), torch.randn(shape[0])
    matrix = cpu_ops.pack(weight, bias)
    for num_rows in [0, 1, 2, 3, 4, 5, 6, 7, 40]:
        x = torch.randn(num_rows, shape[1])
        expected = (x.double() @ weight.double().T + bias).float()
        assert_close(cpu_ops.linear(x, matrix), expected, atol=2e-4, rtol=1e-5)


def test_every_finite_float16_is_widened_exactly(cpu_ops):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    weight = halves[halves.isfinite(), None]
    assert torch.equal(cpu_ops.linear(torch.ones(1, 1), cpu_ops.pack(weight)), weight.float().T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_product_in_any_batch(cpu_ops, dtype):
    matrix, x = cpu_ops.pack(torch.randn(1000, 700).to(dtype)), torch.randn(20, 700)
    whole = cpu_ops.linear(x, matrix)
    for size in range(1, 9):
        assert torch.equal(torch.cat([cpu_ops.linear(p, matrix) for p in x.split(size)]), whole)


@pytest.mark.parametrize("shape", [(6, 2, 64), (4, 4, 12, 9)])
def test_a_token_attends_alike_alone_and_inside_a_draft(cpu_ops, shape):
    heads = make_heads(*shape)
    qkv, cache, ragged = make_batch(heads, [(29, 21)], 16)
    cpu_ops.rope_store(qkv, heads, make_rope(heads.head_dim), cache, ragged)
    together = cpu_ops.attention(qkv, heads, cache, ragged)
    for i in range(21):
        starts, length = torch.tensor([0, 1]).int(), torch.tensor([30 + i]).int()
        alone = replace(ragged, positions=length - 1, query_starts=starts, context_lens=length)
        assert torch.equal(cpu_ops.attention(qkv[i : i + 1], heads, cache, alone)[0], together[i])


def test_embed_reads_packed_rows_and_gives_zeros_for_other_shards(cpu_ops):
    weight = torch.randn(40, 12).bfloat16()
    rows = cpu_ops.embed(torch.tensor([-1, 0, 17, 39, 40]).int(), cpu_ops.pack(weight))
    assert torch.equal(rows[1:4], weight[[0, 17, 39]].float())
    assert not rows[[0, 4]].any()


def test_threads_may_call_at_once(cpu_ops):
    matrix, x = cpu_ops.pack(torch.randn(512, 512)), torch.randn(3, 512)
    expected = cpu_ops.linear(x, matrix)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: cpu_ops.linear(x, matrix), range(2000))
        assert all(torch.equal(result, expected) for result in results)


def test_without_the_extension_the_reference_runs_with_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "specray_kernels.cpu", None)
    with pytest.warns(UserWarning, match="C compiler"):
        assert select_ops(torch.device("cpu"), torch.bfloat16, 2).name == "reference"
