/* Paged attention. A tile of queries shares each block while it is in the L1 cache. Every query
 * adds up its own positions in order, so its result depends neither on the tile nor on the entries
 * in which a tree keeps those positions. */
#pragma once

#include "context.h"
#include "rowwise.h"

#define TILE_QUERIES 24
#define STRIP 8 /* vectors of an output that are summed in registers */

struct query {
    const float *vector;
    const float *sink; /* or NULL */
    float *out;
    float *scores; /* by position */
    struct path path;
    float total; /* the softmax's denominator */
};

INLINE vec dot_each(const float *query, const float *const keys[LANES], isize dim) {
    vec dots[LANES] = {0};
    for (isize i = 0; i < dim; i += LANES) {
        vec part = load_upto(query + i, dim - i);
        UNROLL for (int lane = 0; lane < LANES; lane++)
            dots[lane] = multiply_add(part, load_upto(keys[lane] + i, dim - i), dots[lane]);
    }
    return sum_each(dots);
}

/* May write up to LANES - 1 floats past `count`. */
INLINE void score_keys(float *scores, const float *query, const float *keys, isize count,
                       isize dim) {
    for (isize key = 0; key < count; key += LANES) {
        const float *rows[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++)
            rows[lane] = keys + min(key + lane, count - 1) * dim;
        store(scores + key, dot_each(query, rows, dim));
    }
}

/* Replaces a query's scores by the numerators of their softmax, and returns the denominator. */
INLINE float softmax_numerators(const struct query *query, float scale, float cap) {
    float *scores = query->scores + query->path.first;
    const isize count = query->path.end - query->path.first;
    if (!count) return 1;
    if (cap) cap_all(scores, count, scale, cap), scale = 1;
    const float top = largest(scores, count);
    store(scores + count, splat(-__builtin_inff()));
    vec totals = splat(0);
    for (isize i = 0; i < count; i += LANES) {
        vec weights = exponential((load(scores + i) - top) * scale);
        store(scores + i, weights);
        totals += weights;
    }
    return sum(totals) + (query->sink ? exponential(splat(*query->sink - top * scale))[0] : 0);
}

INLINE void add_values(float *out, const float *weights, const float *values, isize count,
                       isize dim) {
    isize i = 0;
    for (; i + STRIP * LANES <= dim; i += STRIP * LANES) {
        vec sums[STRIP];
        UNROLL for (int j = 0; j < STRIP; j++) sums[j] = load(out + i + j * LANES);
        for (isize at = 0; at < count; at++) {
            vec weight = splat(weights[at]);
            UNROLL for (int j = 0; j < STRIP; j++)
                sums[j] = multiply_add(weight, load(values + at * dim + i + j * LANES), sums[j]);
        }
        UNROLL for (int j = 0; j < STRIP; j++) store(out + i + j * LANES, sums[j]);
    }
    for (; i < dim; i += LANES) {
        vec sums = load_upto(out + i, dim - i);
        for (isize at = 0; at < count; at++)
            sums = multiply_add(splat(weights[at]), load_upto(values + at * dim + i, dim - i), sums);
        store_upto(out + i, sums, dim - i);
    }
}

/* One pass over a request's keys, to score them, or over its values, to add them up. It covers
 * each query's positions before its fork. */
INLINE void scan_blocks(const struct cache *cache, enum half half, const int32_t *blocks,
                        isize kv_head, struct query *tile, isize num_queries, isize dim) {
    isize start = tile[0].path.first, end = tile[0].path.fork;
    for (isize i = 1; i < num_queries; i++)
        start = min(start, tile[i].path.first), end = max(end, tile[i].path.fork);
    const isize size = cache->block_size, last = (end - 1) / size;
    const isize prefetch_len = ceil_div(size * dim, 16 * num_queries) * 16;
    for (isize block = start / size; block <= last; block++) {
        const float *rows = cached(cache, half, blocks[block], kv_head);
        /* Blocks are scattered, so the processor cannot predict the next one. Each query
         * prefetches a part of it. */
        const float *next = cached(cache, half, blocks[min(block + 1, last)], kv_head);
        for (struct query *query = tile; query < tile + num_queries; query++) {
            for (isize i = 0; i < prefetch_len; i += 16) __builtin_prefetch(next + i);
            next += prefetch_len;
            isize first = max(query->path.first, block * size);
            isize count = min(query->path.fork, (block + 1) * size) - first;
            const float *seen = rows + (first - block * size) * dim;
            if (half == KEYS) score_keys(query->scores + first, query->vector, seen, count, dim);
            else add_values(query->out, query->scores + first, seen, count, dim);
        }
    }
}

/* Continues `scan_blocks` over a query's branch. It is not inlined, so that the loops of chains
 * and prompts keep their registers. */
__attribute__((noinline)) static void scan_branch(const struct cache *cache, enum half half,
                                                  const int32_t *blocks, isize kv_head,
                                                  const struct query *query) {
    const isize size = cache->block_size, dim = cache->width;
    float *scores = query->scores + max(query->path.first, query->path.fork);
    for (uint64_t branch = query->path.branch; branch; scores += LANES) {
        const float *rows[LANES];
        isize count = 0;
        for (; branch && count < LANES; branch &= branch - 1) {
            const isize entry = query->path.fork + __builtin_ctzll(branch);
            rows[count++] = cached(cache, half, blocks[entry / size], kv_head) + entry % size * dim;
        }
        if (half == KEYS) {
            for (isize lane = count; lane < LANES; lane++) rows[lane] = rows[0];
            store(scores, dot_each(query->vector, rows, dim));
        } else {
            for (isize i = 0; i < count; i++) add_values(query->out, scores + i, rows[i], 1, dim);
        }
    }
}

INLINE void attend(const struct attention *job, const int32_t *blocks, isize kv_head,
                   struct query *tile, isize num_queries, isize dim) {
    const struct cache *cache = &job->cache;
    const float scale = 1 / (float)(1 / job->scale); /* by default, exactly 1 / sqrtf(dim) */
    scan_blocks(cache, KEYS, blocks, kv_head, tile, num_queries, dim);
    for (struct query *query = tile; query < tile + num_queries; query++) {
        if (query->path.branch) scan_branch(cache, KEYS, blocks, kv_head, query);
        query->total = softmax_numerators(query, scale, job->soft_cap);
        __builtin_memset(query->out, 0, dim * sizeof(float));
    }
    scan_blocks(cache, VALUES, blocks, kv_head, tile, num_queries, dim);
    for (struct query *query = tile; query < tile + num_queries; query++) {
        if (query->path.branch) scan_branch(cache, VALUES, blocks, kv_head, query);
        for (isize i = 0; i < dim; i++) query->out[i] /= query->total;
    }
}

INLINE isize count_queries(const struct attention *job, isize request) {
    isize group = job->num_heads / job->cache.num_kv_heads;
    return (job->ragged.query_starts[request + 1] - job->ragged.query_starts[request]) * group;
}

INLINE isize count_tasks(const struct attention *job, isize request) {
    return ceil_div(count_queries(job, request), TILE_QUERIES) * job->cache.num_kv_heads;
}

static void attention_task(const void *shared, isize task) {
    const struct attention *job = shared;
    isize request = 0;
    while (task >= count_tasks(job, request)) task -= count_tasks(job, request++);

    const isize dim = job->cache.width, group = job->num_heads / job->cache.num_kv_heads;
    const isize num_tiles = count_tasks(job, request) / job->cache.num_kv_heads;
    const isize kv_head = task / num_tiles, first_query = task % num_tiles * TILE_QUERIES;
    const isize num_queries = min(TILE_QUERIES, count_queries(job, request) - first_query);
    const isize stride = job->ragged.context_lens[request] + LANES;
    float *scores = pool_scratch(num_queries * stride);

    struct query tile[TILE_QUERIES];
    for (isize i = 0; i < num_queries; i++) {
        isize token = job->ragged.query_starts[request] + (first_query + i) / group;
        isize head = kv_head * group + (first_query + i) % group;
        tile[i].path = find_path(&job->ragged, token, job->window, job->first_position);
        tile[i].vector = job->queries + token * job->stride + head * dim;
        tile[i].sink = job->sinks ? job->sinks + head : NULL;
        tile[i].out = job->out + (token * job->num_heads + head) * dim;
        tile[i].scores = scores + i * stride;
    }
    const int32_t *blocks = job->ragged.block_ids + job->ragged.block_starts[request];
    switch (dim) { /* the usual sizes get loops of a known length */
    case 64: attend(job, blocks, kv_head, tile, num_queries, 64); break;
    case 128: attend(job, blocks, kv_head, tile, num_queries, 128); break;
    default: attend(job, blocks, kv_head, tile, num_queries, dim);
    }
}

static void attention(const struct attention *job) {
    isize num_tasks = 0;
    for (isize request = 0; request < job->ragged.num_requests; request++)
        num_tasks += count_tasks(job, request);
    pool_run(attention_task, job, num_tasks);
}
