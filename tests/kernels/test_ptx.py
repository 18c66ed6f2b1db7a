"""Products in 16 bits, whose codes are widened by PTX. Without a GPU, that PTX is emulated."""

import re
from types import SimpleNamespace

import pytest
import torch

from specray_kernels.quantized import BITS, widen
from tests.support.backends import OnDevice, triton_ops
from tests.support.weights import make_weight

DTYPES = [torch.bfloat16, torch.float16]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def emulate(ptx, dtype, *operands):
    """The result for operands [n, 2] of 16 bits, each row of which is one register."""

    def as_floats(x):
        return x.int().view(dtype).view(-1, 2)

    def as_register(x):
        return x.contiguous().view(torch.int32).flatten().long() & 0xFFFFFFFF

    def lop3(a, b, c, table):
        terms = [
            (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)
        ]
        return sum(term for i, term in enumerate(terms) if int(table[0]) >> i & 1)

    def fma(*registers):
        a, b, c = (as_floats(x).double() for x in registers)
        return as_register((a * b + c).to(dtype))

    instructions = {
        "mov.b32": torch.clone,
        "and.b32": torch.bitwise_and,
        "shl.b32": torch.bitwise_left_shift,
        "shr.b32": torch.bitwise_right_shift,
        "lop3.b32": lop3,
        "fma.rn.bf16x2" if dtype == torch.bfloat16 else "fma.rn.f16x2": fma,
    }
    registers = {f"${i}": as_register(x) for i, x in enumerate(operands, 1)}
    for statement in ptx.split(";")[1:-1]:
        name, result, *sources = re.split(r"[ ,]+", statement.strip())
        values = [
            torch.full_like(registers["$1"], int(x, 0)) if x[0].isdigit() else registers[x]
            for x in sources
        ]
        registers[result] = instructions[name](*values) & 0xFFFFFFFF
    return as_floats(registers["$0"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", BITS)
def test_every_word_is_widened_exactly(format, dtype):
    widening = pytest.importorskip("specray_kernels.gpu.widening")
    words, bits = torch.randperm(2**16).view(-1, 2), BITS[format]
    bias = 127 if dtype == torch.bfloat16 else 15  # of its exponent
    scale = {"int4": 1, "int8": 1, "fp8": 2.0 ** (bias - 7)}.get(format, 2.0 ** (bias - 1))
    for part in range(16 // bits):
        own = words >> bits * part & (1 << bits) - 1
        as_fp8 = own.byte().view(torch.float8_e4m3fn).float()
        levels = {"int4": own, "int8": own - 128, "fp8": as_fp8}.get(format, E2M1[own & 15])
        operands = (torch.full(words.shape, x, dtype=dtype) for x in (scale, 0))
        ptx = widening.write_ptx(format, part, dtype == torch.bfloat16)
        result = emulate(ptx, dtype, words.short(), *operands)
        assert (result.float() == levels)[~levels.isnan()].all()


@pytest.fixture
def ptx_runs(device, monkeypatch):
    """Makes the interpreter take the path that a GPU takes."""
    if device != "cpu":
        return
    widening = pytest.importorskip("specray_kernels.gpu.widening")
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def run(builder, ptx, constraints, handles, types, is_pure, pack):
        shape, kind = handles[1].data.shape, handles[1].dtype
        operands = (torch.tensor(x.data.view("int16")).view(-1, pack) for x in handles)
        result = emulate(ptx, torch.bfloat16 if kind.is_bf16() else torch.float16, *operands)
        bits = result.view(torch.int16).numpy().view(handles[1].data.dtype).reshape(shape)
        return SimpleNamespace(get_result=lambda _: TensorHandle(bits, kind))

    monkeypatch.setattr(widening, "HAS_PTX", tl.constexpr(True))
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", run)


@pytest.mark.usefixtures("ptx_runs")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", BITS)
def test_a_product_is_as_exact_as_its_16_bits_allow(device, format, dtype):
    ops = OnDevice(triton_ops(device, dtype))
    shapes = [(3, 20, 200)] if device == "cpu" else [(n, 300, 2000) for n in (3, 30, 60, 200)]
    for num_rows, num_outputs, num_inputs in shapes:
        weight = make_weight(format, num_outputs, num_inputs)
        x = torch.randn(num_rows, num_inputs).to(dtype)
        expected = x.double() @ widen(weight).double().T
        error = ops.logits(x, ops.pack(weight)) - expected
        assert error.norm() / expected.norm() < torch.finfo(dtype).eps
