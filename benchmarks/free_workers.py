"""The real engine around workers that cost nothing, for measuring the engine alone."""

import random
from collections.abc import Sequence

from specray.engine.engine import Engine
from specray.engine.load import AttentionSpan
from specray.engine.scheduler import Scheduler
from specray.engine.sizing import CacheSize
from specray.protocol.caches import FULL_CONTEXT, Limits
from specray.protocol.drafts import Draft
from specray.protocol.executor import InlineExecutor
from specray.protocol.plans import DraftPlan, Plan, Result, Verdict
from specray.speculation.costs import CostCurve, Costs
from specray.speculation.ordering import DrafterTraits
from specray.speculation.planner import Planner
from specray.speculation.proposers.draft_model import DraftModelClient
from specray.speculation.proposers.lookup import LookupProposer
from specray.speculation.speculator import AdaptiveSpeculator

MAX_LEN = 8192


class FixedCurve(CostCurve):
    def observe(
        self, passes: Sequence[int], context: float, seconds: float, num_pairs: float = 0
    ) -> None:
        """Updates the estimate, but with its own prediction, so that it never moves."""
        super().observe(passes, context, float(self(passes, context).sum()))


class FreeWorkers:
    """The target accepts every draft. All tokens are random, so lookup finds little."""

    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}  # by seq_id, in the drafter

    def verify(self, plan: Plan) -> Result:
        verdicts = []
        for seq_id, _, samples, length, draft in plan.chunks:
            accepted = draft.token_ids[:length] if draft else []
            verdicts += [Verdict(seq_id, accepted + _random(1), len(accepted))] * samples
        return Result(verdicts)

    def draft(self, plan: DraftPlan) -> Result:
        lengths = self._lengths
        for seq_id in plan.released:
            del lengths[seq_id]
        lengths |= {each.seq_id: len(each.token_ids) for each in plan.admitted}
        for seq_id, token_ids in plan.committed:
            lengths[seq_id] += len(token_ids)
        wanted = [(order.seq_id, order.num_tokens) for order in plan.orders if order.num_tokens]
        return Result((), [Draft(i, lengths[i], _random(count)) for i, count in wanted])


def make_engine(num_requests: int) -> Engine:
    workers, client = FreeWorkers(), DraftModelClient(MAX_LEN, 16)
    client.attach(0, InlineExecutor(workers.draft))
    # Under these costs, drafting pays.
    costs = Costs(FixedCurve([1, 256], [0.02, 0.025]), FixedCurve([1, 256], [0.001, 0.002]))
    proposers = {"lookup": LookupProposer()}
    speculator = AdaptiveSpeculator(Planner(costs), proposers, DrafterTraits("draft"), client)
    num_blocks = num_requests * MAX_LEN // 8
    size = CacheSize(16 * num_blocks, {FULL_CONTEXT: num_blocks})
    scheduler = Scheduler(Limits(16, MAX_LEN, num_requests, 2048), size)
    span = AttentionSpan({FULL_CONTEXT: 1})
    return Engine(scheduler, speculator, InlineExecutor(workers.verify), span)


def _random(count: int) -> list[int]:
    return list(memoryview(random.randbytes(2 * count)).cast("H"))
