"""Ranks as threads of the test's process, with real Gloo collectives between them."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from specray.models.parallel import Group


def on_ranks(size, work):
    """[work(group) for each rank]"""
    store = dist.HashStore()

    def run(rank):
        return work(Group.connect(store, rank, size, "127.0.0.1", "gloo") if size > 1 else Group())

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
