"""Compiles the kernels of real steps for GPUs that are not here, and reads the code.

`python -m tests.kernels.compile_kernels` takes each model to a few chips, as the tests do. With
chips as arguments, such as `89 100`, it takes every model to each, with all that tuning may try.
It prints a line for each kernel, and exits with 1 if one has a fault.
"""

import sys
from types import SimpleNamespace

import torch
import triton

from specray.synthetic.models import LLAMA_8B, LLAMA_70B, vary
from specray.synthetic.shapes import PUBLISHED, SMALL, SMALL_KINDS
from specray_kernels.gpu.chip import LEAST_FP8_CAPABILITY
from tests.kernels.dry_run import EVERYTHING, Subject, Worker
from tests.support.attention import make_batch, make_heads
from tests.support.backends import move
from tests.support.launches import CHIPS, recording
from tests.support.weights import make_weight

LLAMA = vary(LLAMA_8B, [0])
QWEN, DEEPSEEK, SPARSE_DEEPSEEK, GPT_OSS, GEMMA = PUBLISHED
FP8, INVARIANT = {"quantization": "fp8"}, {"batch_invariant": True}

# Each with the chips that the tests compile it for. 86 and 89 have the least shared memory.
SUBJECTS = {
    "int4": (Subject(LLAMA, {"quantization": "int4", "rejection": True}), [89, 90, 100]),
    "FP8 cache": (Subject(LLAMA, FP8 | {"kv_cache_dtype": "fp8"}), [80, 90]),
    "FP8 products": (Subject(LLAMA, FP8 | {"activation_dtype": "fp8"}), [89, 90, 100]),
    "invariant": (Subject(LLAMA, INVARIANT), [90]),
    "Qwen3.5": (Subject(QWEN), [89]),
    "DeepSeek-V3.2": (Subject(SPARSE_DEEPSEEK), [86]),
    "gpt-oss": (Subject(GPT_OSS), [90]),
    "Gemma 4": (Subject(GEMMA), [89]),
    "70B": (Subject(vary(LLAMA_70B, [4096]), {"quantization": "int8"}), []),
    "FP8 experts": (Subject(vary(LLAMA, experts=True), FP8), []),
    "invariant int4": (Subject(LLAMA, INVARIANT | {"quantization": "int4"}), []),
    "invariant Qwen3.5": (Subject(QWEN, INVARIANT), []),
    "DeepSeek-V3": (Subject(DEEPSEEK), []),
    **{f"small {x}": (Subject(spec), []) for x, spec in {"llama": SMALL, **SMALL_KINDS}.items()},
}
# Of launches that differ only in these, the first is compiled. None of them changes the tiles.
ALIKE = {"NUM_OUTPUTS", "NUM_INPUTS", "REPEATS", "ROW_LEN", "ENTRY_LEN", "SCALE", "FIRST_POSITION"}
ALIKE |= {"GROUP", "MEMBERS", "NUM_HEADS", "NUM_KV_HEADS", "out"}

ON_TENSOR_CORES = {"_attend", "_multiply", "_score_keys", "_solve_chunks", "_scan_chunks"}
PIPELINED = {"_attend", "_multiply"}
VECTORIZED = ON_TENSOR_CORES | {"_rms_norm", "_gate", "_round_rows", "_penalize"}
VECTORIZED |= {"_find_extremes", "_weigh_bins", "_copy_candidates", "_remove_below"}
VECTORIZED |= {"_sample", "_sum_masses"}
# Of a thread. Invariant attention keeps a second set of sums, which it touches once a stripe.
MOST_SPILLED_BYTES, MOST_SPILLED_IF_INVARIANT = 128, 768


def run_steps(subject, chip, tries_tilings):
    """A long prompt and a draft's verification, which take the largest and the smallest tiles."""
    worker = Worker(subject, chip)
    if tries_tilings and not subject.settings.get("batch_invariant"):
        worker.runner.model.ops.tuner = SimpleNamespace(choose=try_tilings)
    worker.start(warm_up=False)
    for num_tokens, num_nodes in [(2000, 0), (5, 4)]:
        worker.execute(worker.plan(1, num_tokens, num_nodes, [EVERYTHING]))


def try_tilings(key, tilings, launch):
    for tiling in tilings:
        launch(tiling)
    return tilings[0]


def run_other_ops(chip):
    """What no step above reaches: fp4 weights, and Gemma 2's soft cap."""
    ops = Worker(Subject(LLAMA), chip).runner.model.ops
    with torch.device("meta"):
        for format, num_rows in [("nvfp4", 5), ("mxfp4", 2000)]:
            x = torch.empty(num_rows, 2880, dtype=torch.bfloat16)
            ops.linear(x, ops.pack(make_weight(format, 5760, 2880)))
    heads = make_heads(16, 8, 256, 4096, soft_cap=50.0)
    qkv, cache, ragged = move(make_batch(heads, [(0, 5)], 16), "meta")
    ops.attention(qkv.bfloat16(), heads, cache.bfloat16(), ragged)


def list_launches(capability, is_thorough):
    chip = CHIPS[capability]
    for name, (subject, tested_on) in SUBJECTS.items():
        fits = capability >= LEAST_FP8_CAPABILITY or "activation_dtype" not in subject.settings
        if capability in tested_on or (is_thorough and fits):
            with recording() as events:
                run_steps(subject, chip, is_thorough)
            yield from ((name, launch) for launch in events if launch)
    if is_thorough or capability == 89:
        with recording() as events:
            run_other_ops(chip)
        yield from (("others", launch) for launch in events if launch)


def find_faults(launch, compiled, capability):
    if compiled.shared_bytes > CHIPS[capability].shared_bytes:
        yield "needs too much shared memory"
    if compiled.tensor_memory_columns > 512:
        yield "needs too much tensor memory"
    most = MOST_SPILLED_IF_INVARIANT if launch.constants.get("INVARIANT") else MOST_SPILLED_BYTES
    if compiled.resources["STACK"] > most:
        yield "spills"
    if launch.name in VECTORIZED and not compiled.loads[16]:
        yield "has no vector loads"
    if launch.name in PIPELINED and not compiled.is_pipelined:
        yield "does not fetch ahead"
    if launch.name in ON_TENSOR_CORES and not compiled.products:
        yield "does not use the tensor cores"
    if "row_scales" in launch.types and not any("e4m3" in x for x in compiled.products):
        yield "does not multiply in FP8"


def describe(launch, compiled):
    tiles = [x for name, x in launch.constants.items() if name.startswith(("FORMAT", "TILE_"))]
    resources = compiled.resources
    return (
        f"{launch.name}{tiles}: {compiled.shared_bytes} bytes shared, "
        f"{resources['REG']} registers, {resources['STACK']} bytes spilled, "
        f"loads by size {dict(sorted(compiled.loads.items()))} {' '.join(compiled.products)}"
    )


def main(capabilities):
    print("Triton", triton.__version__)
    seen, names, num_faults = set(), set(), 0
    for capability in capabilities or sorted(CHIPS, reverse=True):
        for subject, launch in list_launches(capability, bool(capabilities)):
            kinds = launch.constants | launch.types
            distinct = repr({name: x for name, x in kinds.items() if name not in ALIKE})
            # The other kernels' code hardly depends on the chip, so the tests compile it for one.
            by_chip = capabilities or launch.name in ON_TENSOR_CORES
            if (key := (launch.name, distinct, capability if by_chip else None)) in seen:
                continue
            seen.add(key)
            names.add(launch.name)
            compiled = launch.compile(capability)
            print(f"sm_{capability} {subject} {describe(launch, compiled)}", flush=True)
            for fault in find_faults(launch, compiled, capability):
                print(f"    FAULT: it {fault}")
                num_faults += 1
    assert capabilities or names >= VECTORIZED, f"never launched: {VECTORIZED - names}"
    sys.exit(num_faults > 0)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
