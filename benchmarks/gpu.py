"""Steps on one GPU, against the memory's floor and against transformers.

The weights are random, at Llama-3-8B's and Llama-3.2-1B's shapes, so this needs neither Ray nor a
download. A step is timed whole: planning its input, the graph, sampling, and the wait at its end.

    python -m benchmarks.gpu
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import torch

from benchmarks.synthetic import LLAMA_1B, LLAMA_8B, ROPE_THETA, TINY, make_runner
from specray.protocol.plans import Admission
from specray.protocol.plans import Chunk
from specray.protocol.drafts import Draft
from specray.protocol.drafts import DraftOrder
from specray.protocol.plans import DraftPlan
from specray.protocol.plans import Plan
from specray.protocol.jobs import Sampling
from specray.models.spec import ModelSpec
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.runner import Runner
from specray.worker.target import Target
from specray_kernels import select_ops

CONTEXT = 256
K = 4
BLOCKS_EACH = CONTEXT // 16 + 1
BATCH_SIZES = (1, 8, 64)
SAMPLINGS = {"greedy": Sampling(), "top-p": Sampling(temperature=0.7, top_p=0.9)}
SYNTHETIC_ACCEPTANCE = 0.75


def seconds(step: Callable[[], object], repeats: int = 30) -> float:
    """The median, for a step that ends by waiting for the device."""
    times = []
    for _ in range(3 + repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return median(times[3:])


def measure_bandwidth(device: torch.device) -> float:
    memory = torch.ones(1 << (30 if device.type == "cuda" else 20), device=device)
    return memory.nbytes / seconds(lambda: memory.sum().item())


def bytes_per_step(spec: ModelSpec) -> int:
    """All weights but the input embedding, of which a step reads only a few rows."""
    return 2 * replace(spec, tied_embeddings=True).num_parameters


def load(spec: ModelSpec, device: torch.device) -> Runner:
    runner = make_runner(spec, select_ops(device, torch.bfloat16, 2))
    runner.allocate(max(BATCH_SIZES) * BLOCKS_EACH)
    return runner


def admissions(size: int, sampling: Sampling) -> list[Admission]:
    return [Admission(i, [i] * CONTEXT, CONTEXT, sampling._replace(seed=i)) for i in range(size)]


def time_target(runner: Runner, size: int, sampling: Sampling) -> tuple[float, float]:
    """A plain step, and one that verifies K draft tokens for each request."""
    target = Target(runner)
    for admission in admissions(size, sampling):
        blocks = [admission.lease * BLOCKS_EACH + i for i in range(BLOCKS_EACH)]
        prefill = Chunk(admission.lease, 0, CONTEXT, 0, blocks, True, None)
        target.execute(Plan([], [admission], [prefill]))

    def plan(draft: Draft | None) -> Plan:
        return Plan(
            [], [], [Chunk(i, CONTEXT, 1, BLOCKS_EACH, [], True, draft) for i in range(size)]
        )

    plain, verifying = plan(None), plan(Draft(0, CONTEXT + 1, [1] * K))
    return seconds(lambda: target.execute(plain)), seconds(lambda: target.execute(verifying))


def time_drafter(runner: Runner, size: int, sampling: Sampling) -> float:
    """One of a draft's K steps."""
    drafter = DraftModel(runner)
    for admission in admissions(size, sampling):
        drafter.execute(DraftPlan([], [admission], [DraftOrder(admission.lease, [], 0)]))
    plan = DraftPlan([], [], [DraftOrder(i, [], K) for i in range(size)])
    return seconds(lambda: drafter.execute(plan)) / K


def time_transformers(spec: ModelSpec, device: torch.device) -> float | None:
    """One greedy decode step of `generate`, with its defaults."""
    try:
        from transformers import AutoModelForCausalLM, LlamaConfig
    except ImportError:
        return None
    config = LlamaConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        num_hidden_layers=len(spec.windows),
        num_attention_heads=spec.num_heads,
        num_key_value_heads=spec.num_kv_heads,
        rope_theta=ROPE_THETA,
        eos_token_id=None,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompt = torch.ones(1, CONTEXT, dtype=torch.long, device=device)

    def generating(num_tokens: int) -> float:
        return seconds(lambda: model.generate(prompt, max_new_tokens=num_tokens).tolist(), 3)

    return (generating(33) - generating(1)) / 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny models on the CPU: does it run?")
    smoke = parser.parse_args().smoke
    if not smoke and not torch.cuda.is_available():
        parser.error("there is no GPU")
    device = torch.device("cpu" if smoke else "cuda")
    large, small = (TINY, TINY) if smoke else (LLAMA_8B, LLAMA_1B)

    bandwidth = measure_bandwidth(device)
    floor, draft_floor = (bytes_per_step(spec) / bandwidth for spec in (large, small))
    print(f"{'CPU' if smoke else torch.cuda.get_device_name()}: {bandwidth / 1e9:.0f} GB/s read")
    print(f"Floors: {large.name} {floor * 1e3:.2f} ms, {small.name} {draft_floor * 1e3:.2f} ms")
    print("Aims at 1 request on an H100: plain 1.35 floors, verify 1.1 plain, draft 1.8 floors")
    print(f"The speed-up is synthetic: it assumes that {SYNTHETIC_ACCEPTANCE:.0%} are accepted")
    tokens_per_step = sum(SYNTHETIC_ACCEPTANCE**i for i in range(K + 1))
    target, draft = load(large, device), load(small, device)
    for name, sampling in SAMPLINGS.items():
        for size in BATCH_SIZES:
            plain, verify = time_target(target, size, sampling)
            drafting = time_drafter(draft, size, sampling)
            print(
                f"{name:6} {size:2} requests: plain {plain * 1e3:.2f} ms "
                f"({plain / floor:.2f} floors), verify {K + 1} {verify / plain:.2f} plain, "
                f"draft {drafting * 1e3:.2f} ms ({drafting / draft_floor:.2f} floors), "
                f"speed-up {tokens_per_step * plain / (verify + K * drafting):.2f}"
            )
    del target, draft
    theirs = time_transformers(large, device)
    print("transformers:", f"plain {theirs * 1e3:.2f} ms" if theirs else "not installed")


if __name__ == "__main__":
    main()
