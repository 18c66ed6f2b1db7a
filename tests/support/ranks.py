"""Ranks as threads of the test's process, with real Gloo collectives between them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch.distributed as dist

from specray import LLM
from specray.models.parallel import Group
from specray.worker.loading import load_runner
from specray.worker.target import Target


def on_ranks(size, work):
    """[work(group) for each rank]"""
    # A group that is freed closes its sockets, from which a slower rank may still be reading.
    store, groups = dist.HashStore(), []

    def run(rank):
        group = Group.connect(store, rank, size, "127.0.0.1", "gloo") if size > 1 else Group()
        groups.append(group)
        return work(group)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@contextlib.contextmanager
def sharded_llm(size, model, join=lambda group: group, checks_at_start=False, **settings):
    """An LLM whose target is that many ranks, which must agree in every step.

    `join` may replace each rank's group, for instance by a faulty one.
    """
    llm = LLM(model, **{"kv_cache_tokens": 1024} | settings)
    alone = llm._target.runner

    def load(group):
        settings = replace(alone.settings, checks_at_start=checks_at_start)
        runner = load_runner(settings, join(group), 1)
        runner.allocate(alone.num_blocks)
        return Target(runner)

    def execute(plan):
        first, *others = pool.map(lambda rank: rank.execute(plan), ranks)
        # Only rank 0 knows what a grammar forces.
        verdicts = [verdict._replace(forced=()) for verdict in first.verdicts]
        assert all(result[:2] == (verdicts, first.drafts) for result in others)
        return first

    ranks = on_ranks(size, load)
    llm._engine._target._execute = execute
    with ThreadPoolExecutor(size) as pool:
        yield llm
