"""SIMULATED: a 70B target on four H100s with a 1B drafter on a fifth, at 1 to 256 requests.

    python -m benchmarks.simulate

The scheduler and the planner are the real ones. Time is a roofline model with the assumptions
below, and acceptance replays traces.json, which was recorded from the default, much smaller pair.
"""

import bisect
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.synthetic import LLAMA_1B, LLAMA_70B
from specray.engine.engine import Engine
from specray.engine.load import AttentionSpan
from specray.engine.scheduler import Scheduler
from specray.engine.sizing import CacheSize
from specray.models.specs.model import ModelSpec
from specray.protocol.caches import FULL_CONTEXT, Limits
from specray.protocol.drafts import Draft
from specray.protocol.executor import InlineExecutor
from specray.protocol.jobs import Job, Speculation
from specray.protocol.plans import DraftPlan, Plan, Result, Verdict
from specray.speculation.costs import CostCurve, Costs
from specray.speculation.ordering import DrafterTraits
from specray.speculation.planner import Planner
from specray.speculation.proposers.draft_model import DraftModelClient
from specray.speculation.speculator import AdaptiveSpeculator
from specray.worker.settings import GRAPH_BUCKETS

BYTES_PER_S = 0.8 * 3.35e12  # of an H100 SXM's peak
FLOPS = 0.6 * 989e12
LINK_BYTES_PER_S, COLLECTIVE_S = 0.6 * 450e9, 15e-6
LAYER_S, HOST_S = 25e-6, 0.5e-3  # a layer's small kernels; a plan's trip
PROMPT_LEN, ANSWER_LEN = 512, 256
RIGHT, WRONG = 0, 1  # the target always says RIGHT


@dataclass(frozen=True)
class Roofline:
    spec: ModelSpec
    num_gpus: int

    def __call__(self, num_tokens: int, context: float) -> float:
        spec, num_layers, mixer = self.spec, self.spec.num_layers, self.spec.layers[0].mixer
        if num_tokens <= GRAPH_BUCKETS[-1]:
            num_tokens = GRAPH_BUCKETS[bisect.bisect_left(GRAPH_BUCKETS, num_tokens)]
        weights = replace(spec, tied_embeddings=True).num_parameters / self.num_gpus
        kv_bytes = context * 4 * num_layers * mixer.num_kv_heads * mixer.head_dim / self.num_gpus
        seconds = max(2 * weights / BYTES_PER_S, 2 * weights * num_tokens / FLOPS)
        exchange_s = COLLECTIVE_S + 3 * num_tokens * spec.hidden_size / LINK_BYTES_PER_S
        layer_s = LAYER_S + (2 * exchange_s if self.num_gpus > 1 else 0)
        return seconds + kv_bytes / BYTES_PER_S + num_layers * layer_s

    def profile(self) -> CostCurve:
        seconds = [self(size, 0) for size in GRAPH_BUCKETS]
        return CostCurve(GRAPH_BUCKETS, seconds, self(1, 1) - self(1, 0), staircase=True)


class World:
    """Both workers, and the clock that they advance."""

    def __init__(self, traces: list[list[float]]) -> None:
        self.time = 0.0
        self.target, self.drafter = Roofline(LLAMA_70B, 4), Roofline(LLAMA_1B, 1)
        self._joined = [entry for trace in traces for entry in trace]
        self._sequences: dict[int, tuple[int, int, int]] = {}  # start in the traces, known, read
        self._computed: dict[int, int] = {}  # by seq_id, in the target

    def verify(self, plan: Plan) -> Result:
        self._computed |= {each.seq_id: each.num_computed for each in plan.admitted}
        num_tokens = sum(chunk.num_tokens + chunk.max_draft_len for chunk in plan.chunks)
        if num_tokens:
            context = sum(self._computed[chunk.seq_id] for chunk in plan.chunks)
            self.time += HOST_S + self.target(num_tokens, context)
        verdicts = []
        for seq_id, count, samples, length, draft in plan.chunks:
            num_accepted = [*(draft.token_ids[:length] if draft else ()), WRONG].index(WRONG)
            self._computed[seq_id] += count + num_accepted
            verdicts += [Verdict(seq_id, [RIGHT] * (1 + num_accepted), length)] * samples
        return Result(verdicts)

    def draft(self, plan: DraftPlan) -> Result:
        for each in plan.admitted:  # a prompt's first token picks its place in the traces
            self._sequences[each.seq_id] = 97 * each.token_ids[0], len(each.token_ids), 0
        drafts, num_read, committed = [], 0, dict(plan.committed)
        for order in plan.orders:
            start, known, read = self._sequences[order.seq_id]
            known += len(committed.get(order.seq_id, ()))
            self._sequences[order.seq_id] = start, known, known
            num_read += known - read if order.num_tokens else 0
            positions = range(start + known, start + known + order.num_tokens)
            entries = [self._joined[at % len(self._joined)] for at in positions]
            tokens = [RIGHT if entry > 0 else WRONG for entry in entries]
            drafts += [Draft(order.seq_id, known, tokens, list(map(abs, entries)))] * bool(tokens)
        # Reading a prompt overlaps the target's prefill, so only drafting takes time.
        for step in range(max((len(draft.token_ids) for draft in drafts), default=0)):
            active = [draft for draft in drafts if len(draft.token_ids) > step]
            context = sum(draft.position for draft in active)
            self.time += (
                self.drafter(len(active), context)
                if step
                else HOST_S + self.drafter(num_read, context)
            )
        return Result((), drafts)


def tokens_per_second(traces: list[list[float]], size: int, speculation: Speculation) -> float:
    """`size` clients, each sending its next request when the last has ended."""
    world, max_len = World(traces), PROMPT_LEN + ANSWER_LEN
    draft_model = DraftModelClient(max_len, 16)
    draft_model.attach(0, InlineExecutor(world.draft))
    planner = Planner(Costs(world.target.profile(), world.drafter.profile()))
    clock: Callable[[], float] = lambda: world.time  # noqa: E731
    speculator = AdaptiveSpeculator(planner, {}, DrafterTraits("draft"), draft_model, clock=clock)
    num_blocks = size * (max_len // 16 + 1)
    cache_size = CacheSize(16 * num_blocks, {FULL_CONTEXT: num_blocks})
    scheduler = Scheduler(Limits(16, max_len, size, 4096), cache_size)
    span = AttentionSpan({FULL_CONTEXT: 1})
    engine = Engine(scheduler, speculator, InlineExecutor(world.verify), span, clock=clock)
    jobs = [
        Job(str(i), [i + 2] * PROMPT_LEN, ANSWER_LEN, speculation=speculation)
        for i in range(max(2 * size, 16))
    ]
    for job in jobs:
        engine.add(job)
    while engine.has_work:
        engine.step()
    return len(jobs) * ANSWER_LEN / world.time


def main() -> None:
    traces = list(json.loads(Path(__file__).with_name("traces.json").read_text()).values())
    arms = {f"k={k}": Speculation(("draft",), k) for k in (1, 2, 4, 8)}
    arms["auto"] = Speculation(("draft",))
    print("Simulated. Plain is total tokens/s, prefill included; the others are ratios to it.")
    print("requests   plain", *(f"{name:>6}" for name in arms))
    for size in (1, 4, 16, 64, 128, 256):
        plain = tokens_per_second(traces, size, Speculation())
        ratios = (tokens_per_second(traces, size, arm) / plain for arm in arms.values())
        print(f"{size:8} {plain:7.0f}", *(f"{ratio:6.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
