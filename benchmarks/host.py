"""The host's time per step: the real engine, channels and actors around a model that costs nothing.

python benchmarks/host.py
"""

import logging
import threading
import time
from statistics import median
from typing import Any

from specray.engine.block_pool import BlockPool
from specray.engine.engine import Engine
from specray.engine.messages import Draft, DraftPlan, Plan, Verdict
from specray.engine.request import Job, Speculation
from specray.engine.scheduler import Scheduler
from specray.engine.speculator import Speculator
from specray.proposers.draft_model import DraftModelProposer
from specray.serve.channel import Channel, Endpoint, Listener
from specray.serve.local import local_ray, prepare_environment

NUM_RANKS = 2
NUM_STEPS = 300
PROMPT_LEN = 256
K = 4
MAX_LEN = PROMPT_LEN + 2 * NUM_STEPS * (K + 1)


class FreeWorker:
    """As a rank it accepts every draft; as a drafter it drafts zeros."""

    def listen(self, drafts: bool, replies: bool) -> Endpoint:
        listener, self._lengths = Listener("127.0.0.1"), {}
        serving = (self._draft, DraftPlan) if drafts else (self._verify, Plan)
        threading.Thread(target=listener.serve, args=(*serving, replies), daemon=True).start()
        return listener.endpoint

    def echo(self) -> None:
        pass

    def _verify(self, plan: Plan) -> list[Verdict]:
        return [
            Verdict(chunk.lease, [*(chunk.draft.token_ids if chunk.draft else ()), 0], [])
            for chunk in plan.chunks
            if chunk.samples
        ]

    def _draft(self, plan: DraftPlan) -> list[Draft]:
        self._lengths |= {each.lease: len(each.token_ids) for each in plan.admitted}
        for order in plan.orders:
            self._lengths[order.lease] += len(order.new_token_ids)
        orders = [order for order in plan.orders if order.num_tokens]
        return [Draft(o.lease, self._lengths[o.lease], [0] * o.num_tokens) for o in orders]


def milliseconds(step: Any) -> str:
    times = []
    for _ in range(NUM_STEPS):
        start = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - start))
    return f"{median(times):.2f} ms (p99 {sorted(times)[len(times) * 99 // 100]:.2f})"


def busy_engine(target: Any, drafter: Any, num_requests: int, k: int) -> Engine:
    draft_model = DraftModelProposer(MAX_LEN)
    draft_model.attach(0, drafter)
    scheduler = Scheduler(BlockPool(num_requests * MAX_LEN // 8, 16), num_requests, 2048)
    engine = Engine(scheduler, Speculator({"draft": draft_model}), target, MAX_LEN)
    for i in range(num_requests):
        engine.add(Job(str(i), [i] * PROMPT_LEN, MAX_LEN, speculation=Speculation(("draft",), k)))
    while len(outputs := engine.step()) < num_requests or outputs[-1].num_drafted < k:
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
        for k in (0, K):
            for num_requests in (1, 64):
                engine = busy_engine(target, draft, num_requests, k)
                print(f"{f'step, {num_requests} requests, k={k}':34}{milliseconds(engine.step)}")


if __name__ == "__main__":
    main()
