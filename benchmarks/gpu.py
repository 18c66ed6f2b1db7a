"""Steps on one GPU, against the memory's floor and against transformers.

The weights are random, at Llama-3-8B's and Llama-3.2-1B's shapes, so this needs neither Ray nor a
download.

    python -m benchmarks.gpu
"""

import argparse

import torch

from benchmarks.steps import (
    CONTEXT,
    admissions,
    bytes_per_step,
    load,
    measure_bandwidth,
    seconds,
    time_target,
)
from specray.models.specs.model import ModelSpec
from specray.protocol.drafts import DraftOrder
from specray.protocol.jobs import Sampling
from specray.protocol.plans import DraftPlan
from specray.synthetic.models import LLAMA_1B, LLAMA_8B, ROPE_THETA, TINY
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.runner import Runner

K = 4
BATCH_SIZES = (1, 8, 64)
SAMPLINGS = {"greedy": Sampling(), "top-p": Sampling(temperature=0.7, top_p=0.9)}
SYNTHETIC_ACCEPTANCE = 0.75
REPEATS = 30 if torch.cuda.is_available() else 1  # without a GPU it is only a smoke test


def time_drafter(runner: Runner, size: int, sampling: Sampling) -> float:
    """One of a draft's K steps."""
    drafter = DraftModel(runner)
    for admission in admissions(size, sampling):
        drafter.execute(DraftPlan([], [admission], [], [DraftOrder(admission.seq_id, 0)]))
    plan = DraftPlan(
        [], [], [(i, []) for i in range(size)], [DraftOrder(i, K) for i in range(size)]
    )
    time_s = seconds(lambda: drafter.execute(plan), REPEATS) / K
    drafter.execute(DraftPlan(released=range(size)))
    return time_s


def time_transformers(spec: ModelSpec, device: torch.device) -> float | None:
    """One greedy decode step of `generate`, with its defaults."""
    try:
        from transformers import AutoModelForCausalLM, LlamaConfig
    except ImportError:
        return None
    config = LlamaConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.layers[0].mlp.intermediate_size,
        num_hidden_layers=spec.num_layers,
        num_attention_heads=spec.num_heads,
        num_key_value_heads=spec.layers[0].mixer.num_kv_heads,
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

    bandwidth = measure_bandwidth(device, 1 << (22 if smoke else 32), REPEATS)
    floor, draft_floor = (bytes_per_step(spec) / bandwidth for spec in (large, small))
    print(f"{'CPU' if smoke else torch.cuda.get_device_name()}: {bandwidth / 1e9:.0f} GB/s read")
    print(f"Floors: {large.name} {floor * 1e3:.2f} ms, {small.name} {draft_floor * 1e3:.2f} ms")
    print("Aims at 1 request on an H100: plain 1.35 floors, verify 1.1 plain, draft 1.8 floors")
    print(f"The speed-up is synthetic: it assumes that {SYNTHETIC_ACCEPTANCE:.0%} are accepted")
    tokens_per_step = sum(SYNTHETIC_ACCEPTANCE**i for i in range(K + 1))
    target, draft = (load(spec, device, max(BATCH_SIZES)) for spec in (large, small))
    for name, sampling in SAMPLINGS.items():
        for size in BATCH_SIZES:
            plain, verify = time_target(target, size, sampling, [1] * K, REPEATS)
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
