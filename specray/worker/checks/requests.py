"""A few requests on a rank, without an engine, for checks and for timing steps."""

from collections.abc import Sequence

from specray.protocol.caches import RECURRENT
from specray.protocol.drafts import MAX_NODES, Draft, DraftOrder
from specray.protocol.jobs import Sampling
from specray.protocol.plans import (
    ZERO_STATE,
    Admission,
    BlockCopy,
    BlockUpdate,
    Chunk,
    Plan,
    Result,
)
from specray.worker.runner import Runner
from specray.worker.target import Target


class Requests:
    """It allocates the runner's caches, so all ranks must make one together.

    Requests are numbered from 0, and each number has blocks of its own for `max_len` tokens.
    """

    def __init__(self, runner: Runner, count: int, max_len: int, warm_up: bool = True) -> None:
        self.runner = runner
        self.max_len = max_len
        num_blocks = -(-(max_len + MAX_NODES) // runner.settings.block_size)
        self._blocks_each = {x: 1 if x == RECURRENT else num_blocks for x in runner.caches.groups}
        runner.allocate({group: count * each for group, each in self._blocks_each.items()})
        self.execute = Target(runner, warm_up).execute

    def admit(self, seq_id: int, prompt: Sequence[int], sampling: Sampling) -> None:
        """It replaces any request of that number."""
        released = [seq_id] if seq_id in self.runner.table.sequences else []
        admission = Admission(seq_id, list(prompt), len(prompt), sampling, self.max_len)
        blocks = [
            BlockUpdate(seq_id, group, 0, list(range(seq_id * each, (seq_id + 1) * each)))
            for group, each in self._blocks_each.items()
        ]
        copies = [BlockCopy(RECURRENT, ZERO_STATE, seq_id)] if self.runner.is_recurrent else []
        self.execute(Plan(released, [admission], blocks, copies))

    def token_ids(self, seq_id: int) -> list[int]:
        return self.runner.table.sequences[seq_id].token_ids

    def prefill(self, seq_id: int, most_tokens: int) -> Chunk:
        """The next part of its prompt."""
        num_left = self.runner.table.sequences[seq_id].num_uncomputed
        return Chunk(seq_id, min(num_left, most_tokens), num_left <= most_tokens)

    def decode(self, seq_id: int, nodes: Sequence[int] = (), parents: Sequence[int] = ()) -> Chunk:
        """Its last token, and a draft of these nodes."""
        draft = Draft(seq_id, len(self.token_ids(seq_id)), list(nodes), parents=parents)
        return Chunk(seq_id, 1, True, len(nodes), draft if nodes else None)

    def step(self, chunks: Sequence[Chunk], depth: int = 0) -> Result:
        """If there is a head, it then drafts up to `depth` tokens for each request that sampled."""
        head, orders = self.runner.settings.head, []
        if head and depth:
            depth = min(depth, head.max_depth or depth)
            orders = [DraftOrder(chunk.seq_id, depth) for chunk in chunks if chunk.samples]
        return self.execute(Plan(chunks=chunks, orders=orders))

    def read_prompt(self, seq_id: int) -> Result:
        """Returns the result of the step that samples its first token."""
        while True:
            chunk = self.prefill(seq_id, self.runner.settings.max_num_batched_tokens)
            result = self.step([chunk])
            if chunk.samples:
                return result
