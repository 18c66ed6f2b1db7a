"""Steps, prompts, formats, ranks and the whole engine on GPUs, against the memory's floor.

The weights are random, at Llama-3-8B's and Llama-3.2-1B's shapes, so this needs neither Ray nor a
download.

    python -m benchmarks.gpu [--only steps prompts variants ranks engine transformers]
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.engine_run import TEMPERATURE, EngineRun
from benchmarks.steps import (
    CONTEXT,
    DRAFT_IDS,
    MAX_LEN,
    K,
    free_memory,
    load,
    time_drafter,
    time_prompt,
    time_rank,
)
from specray.errors import ConfigError
from specray.models.specs.heads import MtpSpec
from specray.models.specs.model import ModelSpec
from specray.protocol.jobs import Sampling, Speculation
from specray.selftest.processes import run_on_devices
from specray.selftest.timing import count_step_bytes, measure_bandwidth, seconds, time_steps
from specray.synthetic.models import LLAMA_1B, LLAMA_8B, ROPE_THETA, TINY, make_settings, vary
from specray.worker.checks.requests import Requests
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.settings import WorkerSettings

SAMPLINGS = {"greedy": Sampling(), "top-p": Sampling(temperature=0.7, top_p=0.9)}
SYNTHETIC_ACCEPTANCE = 0.75
VARIANTS = {
    "bfloat16": {},
    "fp8": {"quantization": "fp8"},
    "fp8 activations": {"quantization": "fp8", "activation_dtype": "fp8"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8 cache": {"kv_cache_dtype": "fp8"},
    "batch-invariant": {"batch_invariant": True},
    "eager": {"enforce_eager": True},
}
GPU_ONLY = "fp8 activations", "fp8 cache"


class Setup(NamedTuple):
    device: str
    large: ModelSpec
    small: ModelSpec
    batch_sizes: tuple[int, ...]
    prompt_lens: tuple[int, ...]
    answer_len: int
    repeats: int
    bandwidth: float = 0.0

    def floor(self, settings: WorkerSettings) -> float:
        return count_step_bytes(settings) / self.bandwidth


FULL = Setup("cuda", LLAMA_8B, LLAMA_1B, (1, 8, 64), (512, 2048, 8000), 256, 30)
SMOKE = Setup("cpu", TINY, TINY, (1, 3), (40,), 24, 1)


def report_steps(setup: Setup) -> None:
    print("Aims at 1 request on an H100: plain 1.25 floors, verify 1.1 plain, draft 1.8 floors")
    print(f"The speed-up is synthetic: it assumes that {SYNTHETIC_ACCEPTANCE:.0%} are accepted")
    tokens_per_step = sum(SYNTHETIC_ACCEPTANCE**i for i in range(K + 1))
    target, draft = (load(spec, setup.device) for spec in (setup.large, setup.small))
    floor, draft_floor = (setup.floor(runner.settings) for runner in (target, draft))
    print(f"Floors: {floor * 1e3:.2f} ms, and {draft_floor * 1e3:.2f} ms for {setup.small.name}")
    requests = Requests(target, max(setup.batch_sizes), MAX_LEN)
    num_blocks = max(setup.batch_sizes) * MAX_LEN // draft.settings.block_size
    draft.allocate(dict.fromkeys(draft.caches.groups, num_blocks))
    drafter = DraftModel(draft)
    for name, sampling in SAMPLINGS.items():
        for size in setup.batch_sizes:
            plain, verify = time_steps(requests, size, sampling, DRAFT_IDS, setup.repeats)
            drafting = time_drafter(drafter, size, sampling, setup.repeats)
            print(
                f"{name:6} {describe_steps(size, plain, verify, floor)}, "
                f"draft {drafting * 1e3:.2f} ms ({drafting / draft_floor:.2f} floors), "
                f"speed-up {tokens_per_step * plain / (verify + K * drafting):.2f}"
            )


def report_prompts(setup: Setup) -> None:
    max_len = max(setup.prompt_lens) + 1
    runner = load(setup.large, setup.device, max_model_len=max_len, max_num_batched_tokens=2048)
    requests = Requests(runner, 1, max_len)
    for length in setup.prompt_lens:
        time_s = time_prompt(requests, length, min(5, setup.repeats))
        print(f"{length:4} tokens: {time_s * 1e3:.1f} ms, {length / time_s:,.0f} tokens/s")


def report_variants(setup: Setup) -> None:
    print("Speeds, times bfloat16's. Aims on an H100: fp8 1.5, int4 2, batch-invariant 0.87")
    baseline: dict[str, float] = {}
    for name, changes in VARIANTS.items():
        if setup.device == "cpu" and name in GPU_ONLY:
            continue
        try:
            times = time_variant(setup, changes)
        except ConfigError as error:  # such as FP8 products on an A100
            print(f"{name}: {error}")
            continue
        baseline = baseline or times
        cells = (f"{x} {t * 1e3:.2f} ms ({baseline[x] / t:.2f})" for x, t in times.items())
        print(f"{name:15} {', '.join(cells)}")


def time_variant(setup: Setup, changes: dict[str, object]) -> dict[str, float]:
    most, length = max(setup.batch_sizes), max(setup.prompt_lens) // 2
    runner = load(setup.large, setup.device, max_model_len=max(MAX_LEN, 2 * length), **changes)
    requests = Requests(runner, most, MAX_LEN)
    times = {f"prompt of {MAX_LEN - 1}": time_prompt(requests, MAX_LEN - 1, setup.repeats)}
    for size in 1, most:
        times[f"{size} at once"], _ = time_steps(requests, size, Sampling(), (), setup.repeats)
    requests = Requests(runner, 1, 2 * length)
    times[f"after {length}"], _ = time_steps(requests, 1, Sampling(), (), setup.repeats)
    return times


def report_ranks(setup: Setup) -> None:
    num_devices = torch.cuda.device_count() if setup.device == "cuda" else 2
    if num_devices == 1:
        print("There is only one GPU")
    floor = setup.floor(make_settings(setup.large, setup.device, dtype="bfloat16"))
    load_shard = partial(load, setup.large, setup.device)
    work = partial(time_rank, load_shard, setup.batch_sizes, setup.repeats)
    for count in (count for count in (2, 4, 8) if count <= num_devices):
        for size, plain, verify in run_on_devices(work, setup.device, count):
            print(f"{count} ranks, {describe_steps(size, plain, verify, floor / count)}")


def report_engine(setup: Setup) -> None:
    print(f"An MTP head, with a synthetic acceptance from sampling at temperature {TEMPERATURE:g}")
    print("Aim on an H100: idle for under 5% while speculating")
    spec = vary(setup.large, mtp=True)
    settings = make_settings(spec, setup.device, dtype="bfloat16", head=MtpSpec("", None, spec, 0))
    sizes = {"max_num_seqs": max(setup.batch_sizes), "max_model_len": MAX_LEN}
    arms = {
        "plain": Speculation(),
        "k=3": Speculation(("head",), 3),
        "auto": Speculation(("head",)),
    }
    with EngineRun(replace(settings, **sizes)) as engine:
        for size in setup.batch_sizes:
            for name, speculation in arms.items():
                generate = partial(engine.generate, size, speculation=speculation)
                generate(setup.answer_len // 4)  # the planner learns the acceptance
                run = generate(setup.answer_len)
                idle = engine.measure_idle_share(partial(generate, setup.answer_len // 2))
                print(
                    f"{size:2} requests, {name:5}: {run.tokens_per_s:,.0f} tokens/s, "
                    f"{run.tokens_per_step:.2f} a step, idle {idle:.1%}"
                )


def report_transformers(setup: Setup) -> None:
    """One greedy decode step of `generate`, with its defaults."""
    try:
        from transformers import AutoModelForCausalLM, LlamaConfig
    except ImportError:
        print("It is not installed")
        return
    spec = setup.large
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
    with torch.device(setup.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    prompt = torch.ones(1, CONTEXT, dtype=torch.long, device=setup.device)

    def generating(num_tokens: int) -> float:
        return seconds(lambda: model.generate(prompt, max_new_tokens=num_tokens).tolist(), 3)

    print(f"plain {(generating(33) - generating(1)) / 32 * 1e3:.2f} ms")


def describe_steps(size: int, plain_s: float, verify_s: float, floor_s: float) -> str:
    return (
        f"{size:2} requests: plain {plain_s * 1e3:.2f} ms ({plain_s / floor_s:.2f} floors), "
        f"verify {K + 1} {verify_s / plain_s:.2f} plain"
    )


SECTIONS = {
    "steps": report_steps,
    "prompts": report_prompts,
    "variants": report_variants,
    "ranks": report_ranks,
    "engine": report_engine,
    "transformers": report_transformers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny models on the CPU: does it run?")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    if not arguments.smoke and not torch.cuda.is_available():
        parser.error("there is no GPU")
    setup, num_bytes = (SMOKE, 1 << 22) if arguments.smoke else (FULL, 1 << 32)
    bandwidth = measure_bandwidth(torch.device(setup.device), num_bytes, setup.repeats)
    name = "CPU" if arguments.smoke else torch.cuda.get_device_name()
    print(f"{setup.large.name} on {name}, which reads {bandwidth / 1e9:.0f} GB/s")
    for section in arguments.only:
        print(f"\n# {section}", flush=True)
        free_memory()  # other processes may need it
        SECTIONS[section](setup._replace(bandwidth=bandwidth))


if __name__ == "__main__":
    main()
