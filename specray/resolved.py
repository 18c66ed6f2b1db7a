"""The settings once resolved against the models, and the engine that they describe."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from specray.engine.block_pool import BlockPool
from specray.engine.costs import Costs
from specray.engine.engine import Engine
from specray.engine.messages import Executor, Plan, Verdict
from specray.engine.planner import Planner
from specray.engine.profiler import profile_drafter, profile_head, profile_target
from specray.engine.proposers import FreeProposer, ModelProposer
from specray.engine.request import Speculation
from specray.engine.scheduler import Scheduler
from specray.engine.sizing import Room, count_blocks
from specray.engine.speculator import Drafters, Speculator
from specray.models.spec import MedusaSpec
from specray.proposers.draft_model import DraftExecutor, DraftModelProposer
from specray.proposers.forced import ForcedProposer
from specray.proposers.head import HeadProposer
from specray.proposers.lookup import LookupProposer
from specray.proposers.prediction import PredictionProposer
from specray.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    """Plain data: a Router builds its engine from this without importing torch."""

    target: WorkerSettings
    draft: WorkerSettings | None
    speculation: Speculation  # for requests that do not say
    kv_cache_tokens: int | None
    min_cache_tokens: int  # with less, the settings cannot be kept
    lookup_store_tokens: int = 0
    max_step_s: float | None = None

    def count_blocks(self, ranks: Sequence[Room], drafters: Sequence[Room]) -> int:
        target = self.target
        most = self.kv_cache_tokens or target.max_num_seqs * target.max_model_len
        return count_blocks(ranks, drafters, target.block_size, self.min_cache_tokens, most)

    def profile(
        self, target: Executor[Plan, list[Verdict]], drafter: DraftExecutor | None
    ) -> Costs:
        verify = profile_target(target, self.target)
        if self.target.head:
            return Costs(verify, profile_head(target, self.target))
        return Costs(
            verify, profile_drafter(drafter, self.draft) if drafter and self.draft else None
        )

    def build_engine(
        self,
        num_blocks: int,
        costs: Costs,
        target: Executor[Plan, list[Verdict]],
        draft_model: DraftModelProposer | None,
        drafts_ahead: bool = False,
    ) -> Engine:
        settings, on_gpu = self.target, self.target.device == "cuda"
        max_model_len = min(settings.max_model_len, num_blocks * settings.block_size)
        if max_model_len < settings.max_model_len:
            logger.warning("Free memory limits the context to %d tokens.", max_model_len)
        pool = BlockPool(num_blocks, settings.block_size)
        scheduler = Scheduler(pool, settings.max_num_seqs, settings.max_num_batched_tokens)
        free: dict[str, FreeProposer] = {
            "lookup": LookupProposer(self.lookup_store_tokens),
            "prediction": PredictionProposer(),
            "grammar": ForcedProposer(),
        }
        model: ModelProposer | None = draft_model
        if head := settings.head:
            model = HeadProposer(
                target, pool, head.num_heads if isinstance(head, MedusaSpec) else None
            )
        ahead = drafts_ahead and bool(draft_model) and not settings.rejection
        drafters = Drafters(model, settings.rejection, not on_gpu, ahead) if model else None
        speculator = Speculator(Planner(costs, self.max_step_s), free, drafters)
        # A CPU's step is so long that the host's time does not count, while a step planned ahead
        # would keep a new request waiting.
        return Engine(scheduler, speculator, target, max_model_len, plans_ahead=on_gpu)
