"""The host's time per step: the real engine, channels and actors around a model that costs nothing.

python -m benchmarks.host
"""

import logging
import random
import threading
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

from specray.engine.block_pool import BlockPool
from specray.speculation.costs import CostCurve, Costs
from specray.engine.engine import Engine
from specray.protocol.drafts import Draft
from specray.protocol.plans import DraftPlan
from specray.protocol.plans import Plan
from specray.protocol.plans import Verdict
from specray.speculation.planner import Planner
from specray.protocol.jobs import Job
from specray.protocol.jobs import Speculation
from specray.engine.scheduler import Scheduler
from specray.engine.speculator import Drafters, Speculator
from specray.speculation.proposers.draft_model import DraftModelClient
from specray.speculation.proposers.lookup import LookupProposer
from specray.serve.channel import Channel, Endpoint, Listener
from specray.serve.local import local_ray, prepare_environment

NUM_RANKS = 2
NUM_STEPS = 300
PROMPT_LEN = 256
MAX_LEN = 8192
ARMS = {
    "plain": Speculation(),
    "k=4": Speculation(("draft",), 4),
    "auto": Speculation(("draft", "lookup")),
}


class Assumed(CostCurve):
    def observe(self, passes: Sequence[int], context: int, seconds: float) -> None:
        """Does the work of learning, but is told what it already believes."""
        super().observe(passes, context, self._profiled[0] * len(passes))


class FreeWorker:
    """As a rank it accepts every draft. All its tokens are random, so lookup finds little."""

    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}

    def listen(self, drafts: bool, replies: bool) -> Endpoint:
        listener = Listener("127.0.0.1")
        serving = (self.draft, DraftPlan) if drafts else (self.verify, Plan)
        threading.Thread(target=listener.serve, args=(*serving, replies), daemon=True).start()
        return listener.endpoint

    def echo(self) -> None:
        pass

    def verify(self, plan: Plan) -> list[Verdict]:
        return [
            Verdict(chunk.lease, [*(chunk.draft.token_ids if chunk.draft else ()), *_random(1)], [])
            for chunk in plan.chunks
            if chunk.samples
        ]

    def draft(self, plan: DraftPlan) -> list[Draft]:
        self._lengths |= {each.lease: len(each.token_ids) for each in plan.admitted}
        for order in plan.orders:
            self._lengths[order.lease] += len(order.new_token_ids)
        orders = [order for order in plan.orders if order.num_tokens]
        return [Draft(o.lease, self._lengths[o.lease], _random(o.num_tokens)) for o in orders]


def _random(count: int) -> list[int]:
    return list(memoryview(random.randbytes(2 * count)).cast("H"))


def milliseconds(step: Any) -> str:
    times = []
    for _ in range(NUM_STEPS):
        start = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - start))
    return f"{median(times):.2f} ms (p99 {sorted(times)[len(times) * 99 // 100]:.2f})"


def make_engine(target: Any, drafter: Any, num_requests: int) -> Engine:
    draft_model = DraftModelClient(MAX_LEN, 16)
    draft_model.attach(0, drafter)
    # The planner has to believe in a model worth drafting for.
    costs = Costs(Assumed([1, 256], [0.02, 0.025]), Assumed([1, 256], [0.001, 0.002]))
    speculator = Speculator(Planner(costs), {"lookup": LookupProposer()}, Drafters(draft_model))
    scheduler = Scheduler(BlockPool(num_requests * MAX_LEN // 8, 16), num_requests, 2048)
    return Engine(scheduler, speculator, target, MAX_LEN)


def busy_engine(target: Any, drafter: Any, num_requests: int, speculation: Speculation) -> Engine:
    engine = make_engine(target, drafter, num_requests)
    for i in range(num_requests):
        engine.add(Job(str(i), [i] * PROMPT_LEN, MAX_LEN, speculation=speculation))
    while len(engine.step()) < num_requests:
        pass
    return engine


def main() -> None:
    prepare_environment()
    import ray

    with local_ray(logging_level=logging.ERROR):
        *ranks, drafter = (ray.remote(FreeWorker).remote() for _ in range(NUM_RANKS + 1))
        endpoints = ray.get([rank.listen.remote(False, rank is ranks[0]) for rank in ranks])
        target = Channel(endpoints, list[Verdict])
        draft = Channel([ray.get(drafter.listen.remote(True, True))], list[Draft])
        time.sleep(3)  # Ray's own processes are still starting

        round_trips = {
            "actor call, one actor": lambda: ray.get(drafter.echo.remote()),
            "actor call, both ranks": lambda: ray.get([rank.echo.remote() for rank in ranks]),
            "channel, to the drafter": lambda: draft.submit(DraftPlan([], [], [])).result(),
            "channel, to both ranks": lambda: target.submit(Plan([], [], [])).result(),
        }
        for name, round_trip in round_trips.items():
            print(f"{name:34}{milliseconds(round_trip)}")
        for name, speculation in ARMS.items():
            for num_requests in (1, 64):
                engine = busy_engine(target, draft, num_requests, speculation)
                print(f"{f'step, {num_requests} requests, {name}':34}{milliseconds(engine.step)}")


if __name__ == "__main__":
    main()
