"""The settings once resolved against the models, and the engine that they describe."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from specray.engine.block_pool import BlockPool
from specray.engine.engine import Engine
from specray.engine.messages import Executor, Plan, Verdict
from specray.engine.request import Speculation
from specray.engine.scheduler import Scheduler
from specray.engine.sizing import Room, count_blocks
from specray.engine.speculator import Proposer, Speculator
from specray.proposers.draft_model import DraftModelProposer
from specray.proposers.lookup import LookupProposer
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

    def count_blocks(self, ranks: Sequence[Room], drafters: Sequence[Room]) -> int:
        target = self.target
        most = self.kv_cache_tokens or target.max_num_seqs * target.max_model_len
        return count_blocks(ranks, drafters, target.block_size, self.min_cache_tokens, most)

    def build_engine(
        self,
        num_blocks: int,
        target: Executor[Plan, list[Verdict]],
        draft_model: DraftModelProposer | None,
    ) -> Engine:
        settings = self.target
        max_model_len = min(settings.max_model_len, num_blocks * settings.block_size)
        if max_model_len < settings.max_model_len:
            logger.warning("Free memory limits the context to %d tokens.", max_model_len)
        pool = BlockPool(num_blocks, settings.block_size)
        scheduler = Scheduler(pool, settings.max_num_seqs, settings.max_num_batched_tokens)
        proposers: dict[str, Proposer] = {"lookup": LookupProposer()}
        if draft_model:
            proposers["draft"] = draft_model
        # A CPU's step is so long that the host's time does not count, while a step planned ahead
        # would keep a new request waiting.
        plans_ahead = settings.device == "cuda"
        return Engine(scheduler, Speculator(proposers), target, max_model_len, plans_ahead)
