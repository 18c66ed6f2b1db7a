/* Which entries of a paged cache a token sees, and where they lie. */
#pragma once

#include "vector.h"

enum half { KEYS, VALUES };

INLINE float *cached(const struct cache *cache, enum half half, isize block, isize kv_head) {
    isize index = (half * cache->num_blocks + block) * cache->num_kv_heads + kv_head;
    return cache->rows + index * cache->block_size * cache->width;
}

struct path {
    isize first, end; /* the positions that a token sees */
    /* Positions before `fork` lie in the entries of the same index. Of the others, those that it
     * sees lie in the entries `fork + i`, for each bit i of `branch`. A chain has no branch. */
    isize fork;
    uint64_t branch;
};

INLINE struct path find_path(const struct ragged *ragged, isize token, isize window,
                             isize first_position) {
    const isize end = ragged->positions[token] + 1;
    const isize first = min(end, max(first_position, window ? end - window : 0));
    const uint64_t ancestors = ragged->ancestors[token];
    uint64_t branch = ancestors >> __builtin_ctzll(~ancestors); /* without the leading chain */
    const isize fork = end - __builtin_popcountll(branch);
    for (isize position = fork; position < first; position++) branch &= branch - 1;
    return (struct path){first, end, fork, branch};
}

/* Padding is not counted. */
INLINE isize count_tokens(const struct ragged *ragged) {
    return ragged->query_starts[ragged->num_requests];
}

/* Writes the slot of each position on a token's path. */
static void list_slots(int32_t *slots, const struct ragged *ragged, isize token, struct path path,
                       uint32_t block_size) {
    isize request = 0;
    while (token >= ragged->query_starts[request + 1]) request++;
    const int32_t *blocks = ragged->block_ids + ragged->block_starts[request];
    for (isize position = path.first; position < path.end; position++) {
        uint32_t entry = position;
        if (position >= path.fork) {
            entry = path.fork + __builtin_ctzll(path.branch);
            path.branch &= path.branch - 1;
        }
        *slots++ = blocks[entry / block_size] * block_size + entry % block_size;
    }
}
