"""The time of a CPU's matrix product, by rows and format, beside the two floors under it.

    python -m benchmarks.products

The weights come from memory: the calls take turns with copies that no cache holds. The memory's
floor is their bytes over the best bandwidth that a sum or a product of one row reaches. The
arithmetic's floor is the multiply-adds over the best rate that these kernels reach with the same
instruction, with weights in the cache too; the processor's peak is a little higher. The ideal is
the larger floor.
"""

import argparse
import time
from collections.abc import Sequence
from itertools import cycle, islice

import torch

from specray.selftest.timing import measure_bandwidth
from specray_kernels import KernelOptions, Matrix, Ops, select_ops
from specray_kernels.quantized import choose_grouping, quantize

CPU = torch.device("cpu")
ROUNDED = "bfloat16-activations"
FORMATS = "bfloat16", ROUNDED, "float16", "float32", "fp8", "int8", "int4"
MEMORY_BYTES = 512 << 20
SAMPLE_BYTES = 32 << 20  # of weights times tiles of rows, in one timing
CACHED_SHAPE, CACHED_ROWS = (256, 1024), 96  # for each thread


def pack(ops: Ops, format: str, shape: Sequence[int], num_bytes: int = 1) -> list[Matrix]:
    """Copies of one random weight, which together have at least `num_bytes`."""
    floats = torch.randn(*shape)
    if format in ("fp8", "int8", "int4"):
        weight = quantize(floats, choose_grouping(format, shape[1]))
    else:
        weight = floats.to(getattr(torch, format.removesuffix("-activations")))
    first = ops.pack(weight)
    return [first, *(ops.pack(weight) for _ in range(num_bytes // first.data.nbytes))]


def time_product(ops: Ops, copies: Sequence[Matrix], num_rows: int, repeats: int) -> float:
    """Seconds for one call, in the fastest of the repeats."""
    x, turns = torch.randn(num_rows, copies[0].num_inputs), cycle(copies)
    num_calls = 1 + SAMPLE_BYTES // copies[0].data.nbytes // (1 + num_rows // 12)
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        for matrix in islice(turns, num_calls):
            ops.linear(x, matrix)
        times.append((time.perf_counter() - start) / num_calls)
    return min(times)


def measure_rate(ops: Ops, format: str, num_threads: int) -> float:
    """Multiply-adds a second, in the format that needs the least else for the same instruction."""
    simplest = {ROUNDED: ROUNDED, "int8": "int8", "int4": "int8"}.get(format, "bfloat16")
    num_outputs, num_inputs = CACHED_SHAPE[0] * num_threads, CACHED_SHAPE[1]
    seconds = time_product(ops, pack(ops, simplest, (num_outputs, num_inputs)), CACHED_ROWS, 40)
    return CACHED_ROWS * num_outputs * num_inputs / seconds


def print_table(ops: Ops, format: str, bandwidth: float, options: argparse.Namespace) -> None:
    copies = pack(ops, format, options.shape, MEMORY_BYTES)
    num_bytes, num_weights = copies[0].data.nbytes, options.shape[0] * options.shape[1]
    times = {rows: time_product(ops, copies, rows, options.repeats) for rows in {1, *options.rows}}
    bandwidth = max(bandwidth, num_bytes / times[1])
    rates = [rows * num_weights / seconds for rows, seconds in times.items()]
    rate = max(measure_rate(ops, format, options.threads), *rates)
    print(f"\n{format}, {ops.name}: {bandwidth / 1e9:.1f} GB/s, {2 * rate / 1e9:.0f} GFLOPS")
    print("rows        ms    memory  arithmetic  ideal / ms  to one row")
    for rows in options.rows:
        seconds, memory, arithmetic = times[rows], num_bytes / bandwidth, rows * num_weights / rate
        print(
            f"{rows:4} {1e3 * seconds:9.3f} {1e3 * memory:9.3f} {1e3 * arithmetic:11.3f} "
            f"{max(memory, arithmetic) / seconds:11.2f} {seconds / times[1]:11.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["bfloat16", ROUNDED, "int8", "int4"]
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=usual)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 6, 8, 9, 12, 13, 16, 32, 256])
    parser.add_argument("--shape", nargs=2, type=int, default=[8192, 2048], metavar=("OUT", "IN"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    bandwidth = measure_bandwidth(CPU, MEMORY_BYTES, 5)
    torch.set_num_threads(1)  # or its threads would spin beside the kernels'
    for format in options.formats:
        try:
            ops = select_ops(
                CPU,
                torch.bfloat16,
                options.threads,
                KernelOptions(bfloat16_products=format == ROUNDED),
            )
        except NotImplementedError as error:
            print(f"\n{format}: {error}")
        else:
            print_table(ops, format, bandwidth, options)


if __name__ == "__main__":
    main()
