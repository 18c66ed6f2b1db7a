"""The blocks of one cache group: who holds them, and which can be found again by their tokens."""

from collections import OrderedDict


class BlockPool:
    """Every block is held, evictable (not held, but still in the prefix cache), or empty."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so few pages are ever touched
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_digest: dict[bytes, int] = {}
        self._digest_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_digest[self._digest_by_block.pop(block)]
        self._ref_counts[block] = 1
        return block

    def retain(self, block: int) -> int:
        self._evictable.pop(block, None)
        self._ref_counts[block] += 1
        return block

    def free(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        if block in self._digest_by_block:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def cache(self, block: int, digest: bytes) -> None:
        """Enter a block in the prefix cache, unless another has the same tokens."""
        if self._block_by_digest.setdefault(digest, block) == block:
            self._digest_by_block[block] = digest

    def is_cached(self, digest: bytes) -> bool:
        return digest in self._block_by_digest

    def find(self, digest: bytes) -> int:
        return self._block_by_digest[digest]

    def is_held(self, block: int) -> bool:
        return self._ref_counts[block] > 0
