"""Runs real steps at Llama-8B and 70B shapes on tensors without data, and compiles each kernel
that they launch for two chips. It needs a process of its own, with the interpreter off.

Such tensors cannot be read, so any wait for the device other than `tolist` raises.
"""

from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from benchmarks.synthetic import LLAMA_8B, LLAMA_70B, make_runner
from specray.protocol.plans import Admission
from specray.protocol.plans import Chunk
from specray.protocol.drafts import DraftOrder
from specray.protocol.plans import DraftPlan
from specray.protocol.plans import Plan
from specray.protocol.jobs import Sampling
from specray.models.spec import Mixture, MtpSpec
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.target import Target
from specray_kernels.gpu import TritonOps

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # the most for one block
KERNELS = {"_add_rms_norm", "_silu_mul", "_rope_store", "_attend", "_merge"}
KERNELS |= {"_sample", "_truncate", "_reject", "_multiply"}
WITH_EXPERTS = replace(
    LLAMA_8B,
    mixture=Mixture(8, 2, 4096, True, (), biased_sigmoid=True, num_teams=2),
    mtp_layout="glm4_moe",
    mtp_prefixes=("model.layers.2.",),
)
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
    source = ASTSource(kernel, signature, constants, attributes)
    launches[source.hash()] = source, values
    events.append("launch")


def record_read(tensor):
    events.append("read")
    return torch.ones(tensor.shape, dtype=tensor.dtype).numpy().tolist()


def checked(execute, plan):
    events.clear()
    result = execute(plan)
    assert "launch" not in events[events.index("read") :], "the host waited in mid-step"
    return result


def run_steps(spec, rejection, quantization=None):
    ops, spec = TritonOps("meta", torch.bfloat16), replace(spec, windows=(0, 4096))
    settings = {"rejection": rejection, "quantization": quantization}
    head = MtpSpec("", None, spec, 0) if spec.mtp_prefixes else None
    runner = make_runner(spec, ops, max_num_batched_tokens=2048, head=head, **settings)
    runner.allocate(256)
    admitted, blocks = [Admission(0, [1] * 2000, 2000, SAMPLING)], list(range(128))
    target, drafter = Target(runner), DraftModel(runner)
    checked(target.execute, Plan([], admitted, [Chunk(0, 0, 2000, 0, blocks, True, None)]))
    if head:
        draft = checked(target.execute, Plan([], [], [], [HeadOrder(0, 128, [], 4)]))[0].draft
    else:
        (draft,) = checked(drafter.execute, DraftPlan([], admitted, [DraftOrder(0, [1], 4)]))
    checked(target.execute, Plan([], [], [Chunk(0, 2000, 1, 128, [], True, draft)]))


def main():
    with (
        mock.patch.object(JITFunction, "run", record_launch),
        mock.patch.object(torch.Tensor, "tolist", record_read),
    ):
        run_steps(LLAMA_8B, False, "int4")
        run_steps(LLAMA_70B, True)
        run_steps(WITH_EXPERTS, False)
        run_steps(WITH_EXPERTS, False, "fp8")
    assert {source.name for source, _ in launches.values()} == KERNELS
    for capability, limit in SHARED_MEMORY.items():
        for source, options in launches.values():
            kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            print(f"sm_{capability} {source.name}: {kernel.metadata.shared} bytes shared")
            assert kernel.asm["cubin"]
            assert kernel.metadata.shared <= limit


if __name__ == "__main__":
    main()
