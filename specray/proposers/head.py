"""The engine's side of a head: it orders drafts from the target's own ranks."""

from collections.abc import Mapping, Sequence

from specray.engine.block_pool import BlockPool
from specray.engine.messages import Draft, Executor, HeadOrder, Plan, Verdict
from specray.engine.proposers import ModelProposer, Order
from specray.engine.request import Request


class HeadProposer(ModelProposer):
    """A head follows every step of the target, so it is never behind, late or ahead."""

    name = "head"
    hit_rate = 0.0

    def __init__(
        self, target: Executor[Plan, list[Verdict]], pool: BlockPool, max_depth: int | None
    ) -> None:
        self.max_depth = max_depth
        self._target = target
        self._pool = pool

    def lag(self, request: Request) -> int:
        return 1

    def collect(self, requests: Sequence[Request], timeout_s: float) -> list[Draft]:
        return []

    def propose(self, orders: Mapping[Request, Order], timeout_s: float) -> list[Draft]:
        pool, lent = self._pool, []
        for request, order in orders.items():
            table, num_known = request.table, request.num_known
            # The last draft token needs no slot: nothing is computed from it.
            length = min(order.num_tokens, pool.reach(table) - num_known + 1)
            pool.grow(table, num_known + length - 1)
            first = (num_known - 1) // pool.block_size
            sizes = length, order.floors, order.chances
            lent.append(HeadOrder(request.lease, first, table.blocks[first:], *sizes))
        verdicts = self._target.submit(Plan([], [], [], lent)).result()
        for request in orders:
            pool.shrink(request.table, request.num_known)
        return [verdict.draft._replace(proposer=self.name) for verdict in verdicts if verdict.draft]

    def send(self, orders: Mapping[Request, Order], num_branches: int = 0) -> None:
        """It has nothing to prepare."""

    def release(self, leases: list[int]) -> None:
        """All its state is in the target's blocks."""
