"""Runs real steps at published models' shapes on tensors without data, and compiles each kernel
that they launch for two chips. It needs a process of its own, with the interpreter off.

Such tensors cannot be read, so any wait for the device other than `tolist` raises.
"""

from itertools import product
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from specray.synthetic.shapes import PUBLISHED
from specray.synthetic.models import LLAMA_8B, LLAMA_70B, make_runner, vary
from specray.models.specs.heads import MtpSpec
from specray.protocol.drafts import Draft, DraftOrder
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, Chunk, DraftPlan, Plan
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.target import Target
from specray_kernels.gpu import TritonOps
from tests.support.attention import make_batch, make_heads
from tests.support.backends import move
from tests.support.weights import make_weight

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # for one block; the first is what sm_86 has
KERNELS = {
    "_rms_norm",
    "_gate",
    "_route",
    "_group_choices",
    "_sum_choices",
    "_rope_store",
    "_attend",
    "_merge",
}
KERNELS |= {"_sample", "_truncate", "_reject", "_multiply"}
KERNELS |= {"_rotate_heads", "_soft_cap", "_score_keys", "_select_keys"}
KERNELS |= {"_prepare", "_recur", "_solve_chunks", "_scan_chunks"}
KERNELS |= {"_gather", "_accept", "_penalize", "_rank"}
# Of launches that differ only in these, the last is compiled. None of them changes the tiles. The
# last two are None unless the work is split, which it is in the last launch.
ALIKE = {"NUM_OUTPUTS", "NUM_INPUTS", "NUM_HEADERS", "REPEATS", "ROW_LEN", "ENTRY_LEN", "SCALE"}
ALIKE |= {"GROUP", "MEMBERS", "NUM_HEADS", "NUM_KV_HEADS", "FIRST_POSITION"}
ALIKE |= {"log_totals", "partial_sums"}
WITH_EXPERTS = vary(LLAMA_70B, [0, 0], experts=True, mtp=True)
SAMPLING = Sampling(0.7, 50, 0.9, repetition_penalty=1.1, logit_bias=((1, 1.0),), logprobs=2)

events, launches = [], {}


def record_launch(kernel, *arguments, grid, warmup, **keywords):
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    signature, constants, attributes = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = values.pop(parameter.name)
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        # Alignment lets the compiler pipeline loads, which is what takes shared memory.
        aligned = isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0)
        if aligned and not (
            parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
        ):
            attributes[index,] = [["tt.divisibility", 16]]
    distinct = {name: value for name, value in constants.items() if name not in ALIKE}
    source = ASTSource(kernel, signature, constants, attributes)
    launches[repr((source.name, distinct, values))] = source, values
    events.append("launch")


def record_copy(tensor):
    events.append("read")
    return torch.ones(tensor.shape, dtype=tensor.dtype)


def record_read(tensor):
    return record_copy(tensor).numpy().tolist()


def checked(execute, plan):
    events.clear()
    result = execute(plan)
    assert "launch" not in events[events.index("read") :], "the host waited in mid-step"
    return result


def run_steps(spec, rejection, quantization=None):
    ops = TritonOps("meta", torch.bfloat16)
    settings = {"rejection": rejection, "quantization": quantization}
    head = MtpSpec("", None, spec, 0) if spec.mtp_prefixes else None
    runner = make_runner(spec, ops, max_num_batched_tokens=2048, head=head, **settings)
    runner.allocate(dict.fromkeys(runner.caches.groups, 256))
    admitted, orders = [Admission(0, [1] * 2000, 2000, SAMPLING, 2048)], [DraftOrder(0, 4)]
    target, draft = Target(runner), None
    if runner.is_recurrent:  # as a draft model, it would first stop for snapshots
        draft = Draft(0, 0, [1] * 4)
    elif not head:
        (draft,) = checked(DraftModel(runner).execute, DraftPlan([], admitted, [], orders)).drafts
        runner.table.remove(0)
    checked(target.execute, Plan([], admitted, chunks=[Chunk(0, 2000, True)], orders=orders))
    draft = draft and draft._replace(position=2001)
    result = checked(target.execute, Plan(chunks=[Chunk(0, 1, True, 4, draft)], orders=orders))
    assert (result.verdicts[0].num_drafted, len(result.drafts)) == (4, bool(head))
    if runner.is_recurrent:  # it keeps to chains
        return
    tree = Draft(0, 2006, [1, 2, 3], parents=[-1, -1, 1])
    result = checked(target.execute, Plan(chunks=[Chunk(0, 1, True, 3, tree)], orders=orders))
    assert result.verdicts[0].num_drafted == 3


def run_other_ops():
    """What no step above reaches: fp4 weights, and Gemma 2's soft cap."""
    ops = TritonOps("meta", torch.bfloat16)
    with torch.device("meta"):
        for format, num_rows in product(["nvfp4", "mxfp4"], [5, 2000]):
            x = torch.empty(num_rows, 2880, dtype=torch.bfloat16)
            ops.linear(x, ops.pack(make_weight(format, 5760, 2880)))
    heads = make_heads(16, 8, 256, 4096, soft_cap=50.0)
    qkv, cache, ragged = move(make_batch(heads, [(0, 5)], 16), "meta")
    ops.attention(qkv.bfloat16(), heads, cache.bfloat16(), ragged)


def main():
    with (
        mock.patch.object(JITFunction, "run", record_launch),
        mock.patch.object(torch.Tensor, "tolist", record_read),
        mock.patch.object(torch.Tensor, "cpu", record_copy),
    ):
        run_steps(vary(LLAMA_8B, [4096] * 2), False, "int4")
        run_steps(vary(LLAMA_70B, [0, 0]), True)
        run_steps(WITH_EXPERTS, False)
        run_steps(WITH_EXPERTS, False, "fp8")
        for spec in PUBLISHED:
            run_steps(spec, False)
        run_other_ops()
    assert {source.name for source, _ in launches.values()} == KERNELS
    for capability, limit in SHARED_MEMORY.items():
        for source, options in launches.values():
            kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            print(f"sm_{capability} {source.name}: {kernel.metadata.shared} bytes shared")
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= limit


if __name__ == "__main__":
    main()
