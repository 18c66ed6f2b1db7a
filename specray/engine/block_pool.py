"""Who holds which block of the KV cache, and which blocks can be found again by their tokens."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field


@dataclass(slots=True)
class BlockTable:
    salt: str = ""  # tables with different salts never find each other's blocks
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its leading, sealed blocks


class BlockPool:
    """Every block is held, idle (unheld but still in the prefix cache), or blank."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._holders = [0] * num_blocks
        self._blank = list(reversed(range(num_blocks)))  # a stack, so few pages are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_digest: dict[bytes, int] = {}
        self._digest_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def reach(self, table: BlockTable) -> int:
        """The most tokens that the table could grow to hold."""
        return (len(table.blocks) + self.num_free) * self.block_size

    def reuse(self, table: BlockTable, token_ids: list[int]) -> int:
        """Give an empty table the longest cached prefix, and return its length.

        The last token is never part of it: its logits are needed.
        """
        while (len(table.blocks) + 1) * self.block_size < len(token_ids):
            digest = self._next_digest(table, token_ids)
            block = self._block_by_digest.get(digest)
            if block is None:
                break
            self._idle.pop(block, None)
            self._holders[block] += 1
            table.blocks.append(block)
            table.digests.append(digest)
        return len(table.blocks) * self.block_size

    def share(self, table: BlockTable, num_tokens: int) -> BlockTable:
        """A new table that also holds those blocks which the first `num_tokens` fill."""
        blocks = table.blocks[: num_tokens // self.block_size]
        for block in blocks:
            self._holders[block] += 1
        return BlockTable(table.salt, blocks)

    def grow(self, table: BlockTable, num_tokens: int) -> bool:
        """Make room for `num_tokens` in all, or change nothing."""
        if num_tokens > self.reach(table):
            return False
        while len(table.blocks) * self.block_size < num_tokens:
            block = self._blank.pop() if self._blank else self._evict()
            self._holders[block] = 1
            table.blocks.append(block)
        return True

    def shrink(self, table: BlockTable, num_tokens: int) -> None:
        """Keep only the blocks that `num_tokens` need. The tail goes first, so is evicted first."""
        while (len(table.blocks) - 1) * self.block_size >= num_tokens:
            block = table.blocks.pop()
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._digest_by_block:
                self._idle[block] = None
            else:
                self._blank.append(block)
        del table.digests[len(table.blocks) :]

    def release(self, table: BlockTable) -> None:
        self.shrink(table, 0)

    def seal(self, table: BlockTable, token_ids: list[int], num_computed: int) -> None:
        """Enter the full blocks of committed, computed tokens in the prefix cache."""
        while (len(table.digests) + 1) * self.block_size <= min(num_computed, len(token_ids)):
            block, digest = table.blocks[len(table.digests)], self._next_digest(table, token_ids)
            table.digests.append(digest)
            if self._block_by_digest.setdefault(digest, block) == block:
                self._digest_by_block[block] = digest

    def _next_digest(self, table: BlockTable, token_ids: list[int]) -> bytes:
        """Covers all tokens up to the block's end. A collision would leak another prompt's KV."""
        start = len(table.digests) * self.block_size
        tokens = array("i", token_ids[start : start + self.block_size]).tobytes()
        # The first byte keeps a chosen salt from posing as another table's first blocks.
        before = b"d" + table.digests[-1] if table.digests else b"s" + table.salt.encode()
        return hashlib.sha256(before + tokens).digest()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_by_digest[self._digest_by_block.pop(block)]
        return block
