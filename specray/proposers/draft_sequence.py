from array import array

from specray.engine.block_pool import BlockPool, BlockTable
from specray.engine.messages import Admission
from specray.worker.sequence import Sequence


class DraftSequence(Sequence):
    """A request as a drafter knows it. Unlike a rank, a drafter manages its own blocks."""

    def __init__(self, admission: Admission) -> None:
        super().__init__(admission)
        self.table = BlockTable(admission.cache_salt)
        self.num_computed = 0
        self.guessed: list[int] = []  # draft tokens whose KV follows the computed tokens'

    @property
    def gap(self) -> int:
        return len(self.token_ids) - self.num_computed

    def commit(self, token_ids: list[int]) -> None:
        """Keep the KV of the guesses that came true, but leave one token to get logits from."""
        for guess, token_id in zip(self.guessed, token_ids, strict=False):
            if guess != token_id:
                break
            self.num_computed += 1
        self.guessed = []
        self.token_ids += token_ids
        self.num_computed = min(self.num_computed, len(self.token_ids) - 1)

    def grow(self, pool: BlockPool, num_extra: int) -> bool:
        """Make room for its tokens and that many more."""
        grown = pool.grow(self.table, len(self.token_ids) + num_extra)
        self.blocks = array("i", self.table.blocks)
        return grown
