"""SIMULATED: chains and trees on H100s, from a draft model and from a block drafter.

    python -m benchmarks.simulate

The scheduler, the planner and the building of trees are real. simulation.py has the workers.

- A 70B target on four GPUs has a 1B drafter on a fifth. Its acceptance replays traces.json, which
  was recorded from the default, much smaller pair.
- Qwen3-8B on one GPU has a DFlash head of five layers. Its chains commit what its authors report at
  temperature 0 (Chen et al., arXiv 2602.06036, table 1). How often its other choices are right is
  taken from traces.json, which is an assumption.
"""

from collections.abc import Callable
from functools import partial

from benchmarks import simulation
from benchmarks.simulation import Roofline, Target, TargetWithBlockDrafter
from specray.engine.engine import Engine
from specray.engine.load import AttentionSpan
from specray.engine.scheduler import Scheduler
from specray.engine.sizing import CacheSize
from specray.protocol.caches import FULL_CONTEXT, Limits
from specray.protocol.executor import InlineExecutor
from specray.protocol.jobs import Job, Speculation
from specray.speculation.costs import Costs
from specray.speculation.ordering import DrafterTraits
from specray.speculation.planner import Planner
from specray.speculation.proposers.draft_model import DraftModelClient
from specray.speculation.speculator import AdaptiveSpeculator
from specray.synthetic.models import LLAMA_1B, LLAMA_70B, llama

PROMPT_LEN, ANSWER_LEN, MAX_LEN = 512, 256, 1024
QWEN3_8B, DFLASH = (llama("Qwen3-8B", n, 4096, 12288, 32, 8, 151_936) for n in (36, 5))
DFLASH_TOKENS_PER_STEP = {"the mean of seven tasks": 6.49, "MT-Bench": 4.24}

Setup = Callable[[bool], tuple[Target, AdaptiveSpeculator]]  # given whether trees are allowed


def with_draft_model(trees: bool) -> tuple[Target, AdaptiveSpeculator]:
    target = Target(Roofline(LLAMA_70B, 4), simulation.HOST_S)
    drafter = simulation.DraftModel(Roofline(LLAMA_1B, 1), target)
    client = DraftModelClient(MAX_LEN, 16)
    client.attach(0, InlineExecutor(drafter.execute))
    planner = Planner(Costs(target.roofline.profile(), drafter.roofline.profile()), None, trees)
    traits = DrafterTraits("draft")
    return target, AdaptiveSpeculator(planner, {}, traits, client, clock=lambda: target.time)


def with_block_drafter(tokens_per_step: float, trees: bool) -> tuple[Target, AdaptiveSpeculator]:
    target = TargetWithBlockDrafter(Roofline(QWEN3_8B, 1), Roofline(DFLASH, 1), tokens_per_step)
    block = target.head.profile(target.BLOCK_SIZE)
    costs = Costs(target.roofline.profile(), block, simulation.POSITION_S / float(block(1)))
    traits = DrafterTraits("head", target.BLOCK_SIZE - 1, reads_draft=False)
    planner = Planner(costs, None, trees)
    return target, AdaptiveSpeculator(planner, {}, traits, None, True, lambda: target.time)


def run(setup: Setup, size: int, speculation: Speculation, trees: bool) -> tuple[float, float]:
    """Tokens a second and a step, with `size` clients that each always have a request."""
    target, speculator = setup(trees)
    num_blocks = size * MAX_LEN // 16
    cache_size = CacheSize(16 * num_blocks, {FULL_CONTEXT: num_blocks})
    scheduler = Scheduler(Limits(16, MAX_LEN, size, 4096), cache_size)
    span, has_head = AttentionSpan({FULL_CONTEXT: 1}), bool(speculator.head)
    engine = Engine(scheduler, speculator, target, span, has_head, lambda: target.time)
    num_jobs = max(2 * size, 16)
    for i in range(num_jobs):
        engine.add(Job(str(i), [i + 9] * PROMPT_LEN, ANSWER_LEN, speculation=speculation))
    while engine.has_work:
        engine.step()
    return num_jobs * ANSWER_LEN / target.time, target.num_tokens / target.num_steps


def print_table(title: str, setup: Setup, proposer: str, lengths: tuple[int, ...]) -> None:
    arms = {f"k={k}": (Speculation((proposer,), k), False) for k in lengths}
    arms |= {name: (Speculation((proposer,)), name == "trees") for name in ("chains", "trees")}
    print(f"\n{title}\nrequests   plain", *(f"{name:>12}" for name in arms))
    for size in (1, 4, 16, 64, 128, 256):
        plain, _ = run(setup, size, Speculation(), False)
        results = (run(setup, size, *arm) for arm in arms.values())
        cells = (f"{rate / plain:5.2f} ({each:4.2f})" for rate, each in results)
        print(f"{size:8} {plain:7.0f}", *cells, flush=True)


def main() -> None:
    print("SIMULATED. Plain is total tokens/s, prefill included. The others are ratios to it, with")
    print("tokens a step in brackets. `chains` and `trees` are both under `auto`.")
    print_table("70B with a draft model", with_draft_model, "draft", (1, 2, 4, 8))
    for tasks, tokens_per_step in DFLASH_TOKENS_PER_STEP.items():
        setup = partial(with_block_drafter, tokens_per_step)
        print_table(f"8B with DFlash, accepted as on {tasks}", setup, "head", (7, 15))


if __name__ == "__main__":
    main()
