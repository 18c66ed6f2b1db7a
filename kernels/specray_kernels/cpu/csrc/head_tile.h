/* Products of LANES heads of one token with the keys that all of them share. */
#pragma once

#include "vector.h"

#define TILE_HEADS 4
#define TILE_KEYS 3               /* 12 sums, 3 keys and 1 query fill AVX2's registers */
#define CHUNK_KEYS (16 * TILE_KEYS) /* they stay in the L2 cache while they are in use */

/* The addresses of a chunk's rows, and then of the next chunk's, for prefetching. The last row
 * stands in for those past `count`. */
INLINE void find_rows(const float *rows[2 * CHUNK_KEYS], const float *first_row, isize width,
                      const int32_t *slots, isize count) {
    for (isize i = 0; i < 2 * CHUNK_KEYS; i++)
        rows[i] = first_row + slots[min(i, count - 1)] * width;
}

/* The addresses of LANES heads. The last head stands in for those past `count`. */
INLINE void find_heads(const float *heads[LANES], const float *first_head, isize dim, isize count) {
    for (isize i = 0; i < LANES; i++) heads[i] = first_head + min(i, count - 1) * dim;
}

INLINE void add_dots(vec sums[TILE_KEYS][TILE_HEADS], const float *const *heads,
                     const float *const *keys, isize at, isize left) {
    vec parts[TILE_KEYS];
    UNROLL for (int key = 0; key < TILE_KEYS; key++) parts[key] = load_upto(keys[key] + at, left);
    UNROLL for (int head = 0; head < TILE_HEADS; head++) {
        const vec query = in_register(load_upto(heads[head] + at, left));
        UNROLL for (int key = 0; key < TILE_KEYS; key++)
            sums[key][head] = multiply_add(query, parts[key], sums[key][head]);
    }
}

/* Lane h of scores[i] becomes heads[h] . rows[i], for `count` rows rounded up to whole tiles. */
static void score_chunk(vec scores[CHUNK_KEYS], const float *const heads[LANES],
                        const float *const *rows, isize count, isize dim) {
    for (isize first = 0; first < count; first += TILE_KEYS) {
        vec dots[TILE_KEYS][LANES];
        for (int lane = 0; lane < LANES; lane += TILE_HEADS) {
            vec sums[TILE_KEYS][TILE_HEADS] = {0};
            isize at = 0;
            for (; at + LANES <= dim; at += LANES)
                add_dots(sums, heads + lane, rows + first, at, LANES);
            if (at < dim) add_dots(sums, heads + lane, rows + first, at, dim - at);
            UNROLL for (int key = 0; key < TILE_KEYS; key++)
                UNROLL for (int head = 0; head < TILE_HEADS; head++)
                    dots[key][lane + head] = sums[key][head];
        }
        UNROLL for (int key = 0; key < TILE_KEYS; key++) scores[first + key] = sum_each(dots[key]);
    }
}
