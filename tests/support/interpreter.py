"""Corrections that make Triton's interpreter round as a GPU does, and run sooner.

The interpreter keeps bfloat16 and e4m3 values as their bits, in unsigned integers. Left alone, it
does arithmetic on those integers, and its casts do not round to the nearest even.

Only NumPy is used here, since some tests record every torch op that a step runs.
"""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

_BITS = {"bf16": np.uint16, "fp8e4nv": np.uint8}
_E4M3_LARGEST, _E4M3_NAN = 448, 0x7F


@functools.cache
def correct_interpreter():
    for name in ("binary_op", "unary_op", "create_clampf", "create_fma"):
        setattr(InterpreterBuilder, name, _widened(getattr(InterpreterBuilder, name)))
    for name in ("cast_impl", "create_fp_to_fp"):
        setattr(InterpreterBuilder, name, _rounding(getattr(InterpreterBuilder, name)))
    InterpreterBuilder.get_bf16 = lambda _, value: _narrow(np.array([value]), tl.bfloat16)
    InterpreterBuilder.create_dot = _dot
    ReduceOps.sum = _summing_in_pairs(ReduceOps.sum)
    interpreter._implicit_cvt = _typing_floats(interpreter._implicit_cvt)
    _remove_overheads()


def _holds_bits(value):
    """A comparison's result has its operands' Triton type, but holds booleans."""
    return isinstance(value, TensorHandle) and (
        value.dtype.scalar.name in _BITS and value.data.dtype != bool
    )


def _widen(handle):
    if not _holds_bits(handle):
        return handle
    if handle.dtype.scalar.is_bf16():
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    code = (handle.data & 0x7F).astype(np.int32)
    exponent = np.maximum(code >> 3, 1)
    sizes = np.ldexp((code - 8 * (exponent - 1)).astype(np.float32), exponent - 10)
    sizes[code == _E4M3_NAN] = np.nan
    return TensorHandle(np.where(handle.data >> 7, -sizes, sizes), tl.float32)


def _narrow(values, dtype):
    """To the nearest, and ties to even. Too large for e4m3, a value becomes the largest."""
    values = values.astype(np.float32)
    if dtype.is_bf16():
        bits = values.view(np.uint32)
        codes = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    else:
        sizes = np.fmin(np.abs(values), _E4M3_LARGEST)
        exponent = np.frexp(np.maximum(sizes, 2.0**-6))[1] + 6  # as stored, but 1 for subnormals
        codes = 8 * (exponent - 1) + np.rint(np.ldexp(sizes, 10 - exponent)).astype(np.int32)
        codes = np.where(np.isnan(values), _E4M3_NAN, codes | np.signbit(values) << 7)
    return TensorHandle(codes.astype(_BITS[dtype.name]), dtype)


def _widened(operation):
    """Computes in float32, and rounds the result to the operands' type."""

    def run(builder, first, *rest):
        if not _holds_bits(first):
            return operation(builder, first, *rest)
        result = operation(builder, _widen(first), *map(_widen, rest)).data
        if result.dtype == bool:
            return TensorHandle(result, tl.int1)
        return _narrow(result, first.dtype.scalar)

    return run


def _rounding(cast):
    def run(builder, source, dtype, *mode):
        if dtype.scalar.name in _BITS:
            assert "RTZ" not in str(mode), "rounding towards zero is not emulated"
            return _narrow(_widen(source).data, dtype.scalar)
        if _holds_bits(source):
            return builder.cast_impl(_widen(source), dtype)
        return cast(builder, source, dtype, *mode)

    return run


def _dot(builder, left, right, sums, precision, max_num_imprecise_acc):
    """Sums in float64, and rounds once for each call.

    So a result does not depend on its place in the tile, but does depend on how the inner
    dimension is tiled. `einsum`, unlike BLAS, adds up each result's terms in the same order.
    """
    operands = [_widen(left).data, _widen(right).data.swapaxes(-1, -2)]
    if left.dtype.scalar.is_fp32() and precision.name == "TF32":  # it ignores the lowest 13 bits
        operands = [(each.view(np.int32) & -(1 << 13)).view(np.float32) for each in operands]
    operands = [np.ascontiguousarray(each, np.float64) for each in operands]
    totals = np.einsum("...mk,...nk->...mn", *operands) + sums.data
    return TensorHandle(totals.astype(sums.data.dtype), sums.dtype.scalar)


def _summing_in_pairs(plain_sum):
    """`tl.sum` of bfloat16 rounds after each addition."""

    def run(reduction, values):
        if not _holds_bits(values.handle):
            return plain_sum(reduction, values)
        terms, axis = _widen(values.handle).data, reduction.axis
        for each in range(terms.ndim) if axis is None else [axis]:
            while terms.shape[each] > 1:
                terms = _widen(_narrow(np.add(*np.split(terms, 2, each)), tl.bfloat16)).data
        totals = _narrow(terms, tl.bfloat16).data
        return reduction.to_tensor(
            totals if reduction.keep_dims else totals.squeeze(axis), tl.bfloat16
        )

    return run


def _typing_floats(convert):
    """A float argument is a float32, so that its product with a bfloat16 is a float32 too."""

    def run(argument):
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    return run


def _remove_overheads():
    """Removes two costs that have no effect on results.

    The interpreter patches all of `triton.language` again at each call of a helper such as
    `tl.max`, where once is enough. And it repeats integer arithmetic in 64 bits for assertions
    that are turned off.
    """

    @functools.cache
    def prepare(helper):
        interpreter._patch_lang(helper.fn)
        return helper.rewrite()

    def call(helper, *arguments, **keywords):
        return prepare(helper)(*arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = call
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
