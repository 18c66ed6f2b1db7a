"""Profiles the running workers, and builds an engine around them. It imports no torch."""

import logging
import time
from collections.abc import Callable, Sequence

from specray.engine.engine import Engine
from specray.engine.load import AttentionSpan
from specray.engine.scheduler import Scheduler
from specray.engine.sizing import CacheSize
from specray.printable import printable
from specray.protocol.caches import RECURRENT, MemoryReport
from specray.protocol.executor import Executor
from specray.protocol.plans import Plan, Result
from specray.resolved import ResolvedConfig
from specray.speculation import profiler
from specray.speculation.costs import CostCurve, Costs
from specray.speculation.ordering import DrafterTraits
from specray.speculation.planner import Planner
from specray.speculation.proposers.base import HostProposer
from specray.speculation.proposers.draft_model import DraftExecutor, DraftModelClient
from specray.speculation.proposers.forced import ForcedProposer
from specray.speculation.proposers.lookup import LookupProposer
from specray.speculation.proposers.prediction import PredictionProposer
from specray.speculation.speculator import AdaptiveSpeculator
from specray.worker.settings import GRAPH_BUCKETS, WorkerSettings

logger = logging.getLogger(__name__)


def profile_ranks(
    config: ResolvedConfig, target: Executor[Plan, Result], ranks: Sequence[MemoryReport]
) -> Costs:
    """The target's curve, and its head's if it has one."""
    subject = _subject(config.target, ranks)
    verify = profiler.profile_target(target, subject, AttentionSpan(ranks[0].block_bytes))
    if not (head := config.target.head):
        return Costs(verify, None)
    return Costs(verify, *profiler.profile_head(target, subject, head.max_depth or 2))


def profile_draft_model(
    config: ResolvedConfig,
    drafter: DraftExecutor,
    report: MemoryReport,
    verify: CostCurve,
    num_ranks: int,
) -> CostCurve:
    assert config.draft
    curve = profiler.profile_drafter(drafter, _subject(config.draft, [report]))
    # A drafter cannot be given a context without computing it, so this is scaled from the target.
    own, target = (x.model.num_layers * x.model.hidden_size for x in (config.draft, config.target))
    curve.per_pair = verify.per_pair * num_ranks * own / target
    return curve


def build_engine(
    config: ResolvedConfig,
    target: Executor[Plan, Result],
    report: MemoryReport,  # of any rank
    size: CacheSize,
    costs: Costs,
    draft_model: DraftModelClient | None = None,
    drafts_ahead: bool = False,
    overlaps: bool = False,  # whether the ranks work while the engine does
    clock: Callable[[], float] = time.perf_counter,
) -> Engine:
    settings, head = config.target, config.target.head
    limits = settings.limits._replace(max_model_len=min(settings.max_model_len, size.num_tokens))
    if limits.max_model_len < settings.max_model_len:
        logger.warning("Free memory limits the context to %d tokens.", limits.max_model_len)
    proposers: dict[str, HostProposer] = {
        "lookup": LookupProposer(config.lookup_store_tokens),
        "prediction": PredictionProposer(),
        "grammar": ForcedProposer(),
    }
    traits = None
    if head or draft_model:
        traits = DrafterTraits(
            "head" if head else "draft",
            head.max_depth if head else None,
            settings.rejection,
            stops_early=settings.device != "cuda",
            drafts_ahead=drafts_ahead and not settings.rejection,
            reads_draft=not head or head.reads_draft,
        )
    verifies_trees = RECURRENT not in report.block_bytes and not settings.rejection
    planner = Planner(costs, config.max_step_s, verifies_trees)
    speculator = AdaptiveSpeculator(planner, proposers, traits, draft_model, overlaps, clock)
    scheduler = Scheduler(limits, size, head.num_draft_slots if head else 0)
    scheduler.cache.caches_prefixes = config.caches_prefixes
    return Engine(
        scheduler, speculator, target, AttentionSpan(report.block_bytes), bool(head), clock
    )


def warn_of_fallbacks(settings: WorkerSettings, fallbacks: Sequence[str]) -> None:
    """One warning for all that failed in a model's checks at start-up."""
    if fallbacks:
        name, causes = printable(settings.model.name), printable(", and ".join(fallbacks))
        advice = "`specray selftest` gives the details"
        logger.warning("%s runs slower than it could, because %s. %s.", name, causes, advice)


def _subject(settings: WorkerSettings, reports: Sequence[MemoryReport]) -> profiler.Subject:
    groups = (item for report in reports for item in report.block_bytes.items())
    token_bytes = sum(size for group, size in groups if group != RECURRENT) / settings.block_size
    graph_sizes = GRAPH_BUCKETS if settings.device == "cuda" and not settings.enforce_eager else ()
    share = token_bytes / settings.count_weight_bytes(2)
    return profiler.Subject(settings.limits, graph_sizes, share)
