"""Counts out the blocks of all cache groups, without knowing what they hold."""

import sys
from collections.abc import Mapping

from specray.engine.block_pool import BlockPool
from specray.engine.block_table import BlockTable, RequestBlocks
from specray.protocol.caches import FULL_CONTEXT, RECURRENT
from specray.protocol.plans import ZERO_STATE, BlockCopy, BlockUpdate

# A chat's next turn may rewrite the generation prompt, which is at most about this long.
_GENERATION_PROMPT_LEN = 16


class CacheManager:
    """Workers learn of its decisions through `take_updates` and `take_copies`."""

    def __init__(self, num_blocks: Mapping[int, int], block_size: int) -> None:
        self.block_size = block_size
        self.caches_prefixes = True  # if not, nothing enters the prefix cache, so nothing is found
        self.pools = {group: BlockPool(count) for group, count in num_blocks.items()}
        self._paged = {window: pool for window, pool in self.pools.items() if window != RECURRENT}
        self._states = self.pools.get(RECURRENT)
        self._windows = [window for window in self._paged if window]
        self._changed: dict[RequestBlocks, None] = {}
        self._copies: list[BlockCopy] = []

    @property
    def is_recurrent(self) -> bool:
        return self._states is not None

    @property
    def usage(self) -> float:
        """From 0 to 1, in the fullest group."""
        return max(1 - pool.num_free / pool.num_blocks for pool in self.pools.values())

    def capacity(self, blocks: RequestBlocks) -> int:
        """The most tokens that the request could grow to hold."""
        counts = (len(blocks.tables[w].block_ids) + p.num_free for w, p in self._paged.items())
        return min((count * self.block_size for count in counts), default=sys.maxsize)

    def has_room(self, num_tokens: int) -> bool:
        """Whether a request with this many uncached tokens would probably be admitted."""
        needs = ((min(num_tokens, w or num_tokens), p) for w, p in self._paged.items())
        fits = all(needed <= pool.num_free * self.block_size for needed, pool in needs)
        return fits and (not self._states or self._states.num_free > 0)

    def find_prefix(self, blocks: RequestBlocks, token_ids: list[int]) -> int:
        """How many of these tokens are cached. The last never counts: its logits are needed."""
        return self._find_prefix(blocks, token_ids)[0] * self.block_size

    def admit(self, blocks: RequestBlocks, token_ids: list[int], reuse: bool = True) -> int | None:
        """Give a request its blocks, and return how many tokens they hold already.

        Returns None, and changes nothing, unless all its tokens fit. A group with a window needs
        room for that only, and its blocks are allocated as the prompt is computed.
        """
        size = self.block_size
        found = self._find_prefix(blocks, token_ids)  # which also hashes them, for the snapshots
        num_hit, num_seen = found if reuse else (0, 0)
        if self._states and not self._states.num_free:
            return None
        hits = {}
        for window, pool in self._paged.items():
            first = self._first_needed(window, num_hit * size)
            hits[window] = own = [pool.find(digest) for digest in blocks.digests[first:num_hit]]
            num_held = len(token_ids) - first * size
            num_new = max(1, -(-min(num_held, window or num_held) // size) - len(own))
            if num_new + sum(not pool.is_held(each) for each in own) > pool.num_free:
                return None
        for window, pool in self._paged.items():
            first = num_hit - len(hits[window])
            blocks.tables[window] = BlockTable(
                [0] * first + [*map(pool.retain, hits[window])], first
            )
            self._extend(blocks, window, num_hit * size + 1 if window else len(token_ids))
        blocks.num_cached_blocks = num_hit
        self._note_change(blocks)
        if self._states:
            source = self._states.find(blocks.digests[num_hit - 1]) if num_hit else ZERO_STATE
            blocks.state = self._copy(RECURRENT, source)
        if self._states and self.caches_prefixes:
            last = (len(token_ids) - 1) // size, (len(token_ids) - _GENERATION_PROMPT_LEN) // size
            blocks.snapshot_points = sorted({n * size for n in (num_seen, *last) if n > num_hit})
        return num_hit * size

    def fork(self, parent: RequestBlocks, child: RequestBlocks, num_tokens: int) -> bool:
        """Give `child` the `num_tokens` that `parent` has just computed, and a slot for one more.

        Full blocks are shared. A partly filled block, and a recurrent state, are copied.
        """
        if not all(pool.num_free for pool in self.pools.values()):
            return False
        num_full, num_rest = divmod(num_tokens, self.block_size)
        for window, pool in self._paged.items():
            source = parent.tables[window]
            child.tables[window] = table = BlockTable(
                source.block_ids[:num_full], source.num_dropped
            )
            for block in table.held:
                pool.retain(block)
            own = self._copy(window, source.block_ids[num_full]) if num_rest else pool.allocate()
            table.block_ids.append(own)
        if parent.state is not None:
            child.state = self._copy(RECURRENT, parent.state)
        child.digests, child.num_cached_blocks = parent.digests[:], parent.num_cached_blocks
        self._note_change(child)
        return True

    def grow(self, blocks: RequestBlocks, num_tokens: int) -> bool:
        """Make room for `num_tokens` in all, or change nothing."""
        if num_tokens <= blocks.num_slots:
            return True
        if num_tokens > self.capacity(blocks):
            return False
        for window in self._paged:
            self._extend(blocks, window, num_tokens)
        self._note_change(blocks)
        return True

    def shrink(self, blocks: RequestBlocks, num_tokens: int) -> bool:
        """Keep only the blocks that `num_tokens` need, and say whether any was freed."""
        freed = False
        for window, table in blocks.tables.items():
            num_kept = max(-(-num_tokens // self.block_size), table.num_dropped)
            while len(table.block_ids) > num_kept:  # the tail first, so that it is evicted first
                self._paged[window].free(table.block_ids.pop())
                freed = True
            table.num_sent = min(table.num_sent, num_kept)
        self._note_change(blocks)
        return freed

    def release(self, blocks: RequestBlocks) -> None:
        self.shrink(blocks, 0)
        if self._states and blocks.state is not None:
            self._states.free(blocks.state)
        blocks.tables, blocks.state, blocks.num_slots, blocks.snapshot_points = {}, None, 0, []
        del self._changed[blocks]

    def commit(self, blocks: RequestBlocks, token_ids: list[int], num_computed: int) -> None:
        """Cache the blocks that `num_computed` committed tokens fill, and free those that have left
        a window. The count must be confirmed: one that assumes a draft could cache a wrong guess.
        """
        num_full = num_computed // self.block_size
        if self.caches_prefixes and num_full > blocks.num_cached_blocks:
            blocks.hash_blocks(token_ids, num_full, self.block_size)
            for window, table in blocks.tables.items():
                for index in range(blocks.num_cached_blocks, num_full):
                    self._paged[window].cache(table.block_ids[index], blocks.digests[index])
            blocks.num_cached_blocks = num_full
        for window in self._windows:
            table = blocks.tables[window]
            while table.num_dropped < self._first_needed(window, num_computed):
                self._paged[window].free(table.block_ids[table.num_dropped])
                table.num_dropped += 1

    def snapshot(self, blocks: RequestBlocks, num_computed: int) -> None:
        """Cache a copy of the recurrent state if, before the next pass, it is at a snapshot point.

        Those lie within the tokens that the request was admitted with, so they need no verdict.
        """
        if blocks.snapshot_points[:1] != [num_computed]:
            return
        assert self._states
        assert blocks.state is not None
        digest = blocks.digests[blocks.snapshot_points.pop(0) // self.block_size - 1]
        if self._states.num_free and not self._states.is_cached(digest):
            block = self._copy(RECURRENT, blocks.state)
            self._states.cache(block, digest)
            self._states.free(block)

    def take_updates(self) -> list[BlockUpdate]:
        updates = []
        for blocks in self._changed:
            for window, table in blocks.tables.items():
                first, table.num_sent = max(table.num_sent, table.num_dropped), len(table.block_ids)
                if new := table.block_ids[first:]:
                    updates.append(BlockUpdate(blocks.seq_id, window, first, new))
            if blocks.state is not None:
                updates.append(BlockUpdate(blocks.seq_id, RECURRENT, 0, [blocks.state]))
        self._changed.clear()
        return updates

    def take_copies(self) -> list[BlockCopy]:
        """They must be carried out in this order, before the next pass."""
        copies, self._copies = self._copies, []
        return copies

    def _find_prefix(self, blocks: RequestBlocks, token_ids: list[int]) -> tuple[int, int]:
        """In blocks: the longest prefix that all groups have, and that all paged groups have."""
        most = (len(token_ids) - 1) // self.block_size
        blocks.hash_blocks(token_ids, most, self.block_size)
        last_missing = dict.fromkeys(self._paged, -1)
        num_hit = num_seen = 0
        for index, digest in enumerate(blocks.digests[:most]):
            last_missing |= {w: index for w, p in self._paged.items() if not p.is_cached(digest)}
            end = (index + 1) * self.block_size
            if all(at < self._first_needed(w, end) for w, at in last_missing.items()):
                num_seen = index + 1
                if not self._states or self._states.is_cached(digest):
                    num_hit = num_seen
            elif last_missing.get(FULL_CONTEXT, -1) >= 0:  # that group needs every block
                break
        return num_hit, num_seen

    def _first_needed(self, window: int, num_computed: int) -> int:
        """The index of a block. It allows for computing the last token again, as drafters do."""
        return max(0, num_computed - window) // self.block_size if window else 0

    def _extend(self, blocks: RequestBlocks, window: int, num_tokens: int) -> None:
        block_ids = blocks.tables[window].block_ids
        while len(block_ids) * self.block_size < num_tokens:
            block_ids.append(self._paged[window].allocate())

    def _copy(self, group: int, source: int) -> int:
        block = self.pools[group].allocate()
        self._copies.append(BlockCopy(group, source, block))
        return block

    def _note_change(self, blocks: RequestBlocks) -> None:
        counts = (len(table.block_ids) * self.block_size for table in blocks.tables.values())
        blocks.num_slots = min(counts, default=sys.maxsize)
        self._changed[blocks] = None
