/* Paged attention. A tile of queries shares each block while it is in the L1 cache, but every
 * query adds up its own positions in order, so its result does not depend on the tile. */
#pragma once

#include "rowwise.h"

#define TILE_QUERIES 24
#define STRIP 8 /* vectors of an output that are summed in registers */

INLINE vec sum_each(const vec v[LANES]); /* a primitive: lane i is the sum of v[i], all added alike */

struct query {
    const float *vector;
    float *out;
    float *scores;    /* by position */
    isize first, end; /* the positions it sees */
    float total;      /* the softmax's denominator */
};

/* May write up to LANES - 1 floats past `count`. */
INLINE void score_keys(float *scores, const float *query, const float *keys, isize count,
                       isize dim) {
    for (isize key = 0; key < count; key += LANES) {
        vec dots[LANES] = {0};
        const float *rows[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++)
            rows[lane] = keys + min(key + lane, count - 1) * dim;
        for (isize i = 0; i < dim; i += LANES) {
            vec part = load_upto(query + i, dim - i);
            UNROLL for (int lane = 0; lane < LANES; lane++)
                dots[lane] = multiply_add(part, load_upto(rows[lane] + i, dim - i), dots[lane]);
        }
        store(scores + key, sum_each(dots));
    }
}

/* Turns scores into weights that are not yet divided by their sum, and returns the sum. */
INLINE float weigh(float *scores, isize count, float scale) {
    float top = largest(scores, count);
    store(scores + count, splat(-__builtin_inff()));
    vec totals = splat(0);
    for (isize i = 0; i < count; i += LANES) {
        vec weights = exponential((load(scores + i) - top) * scale);
        store(scores + i, weights);
        totals += weights;
    }
    return sum(totals);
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

/* One pass over a request's keys, to score them, or over its values, to add them up. */
INLINE void sweep(const struct layer *layer, enum half half, const int32_t *blocks, isize kv_head,
                  struct query *tile, isize num_queries, isize dim) {
    const isize size = layer->block_size, last = (tile[num_queries - 1].end - 1) / size;
    const isize share = ceil_div(size * dim, 16 * num_queries) * 16;
    for (isize block = tile[0].first / size; block <= last; block++) {
        const float *rows = cached(layer, half, blocks[block], kv_head);
        /* Blocks lie anywhere, so the processor cannot guess the next one. */
        const float *next = cached(layer, half, blocks[min(block + 1, last)], kv_head);
        for (struct query *query = tile; query < tile + num_queries; query++, next += share) {
            for (isize i = 0; i < share; i += 16) __builtin_prefetch(next + i);
            isize first = max(query->first, block * size);
            isize count = min(query->end, (block + 1) * size) - first;
            const float *seen = rows + (first - block * size) * dim;
            if (half == KEYS) score_keys(query->scores + first, query->vector, seen, count, dim);
            else add_values(query->out, query->scores + first, seen, count, dim);
        }
    }
}

INLINE void attend(const struct layer *layer, const int32_t *blocks, isize kv_head,
                   struct query *tile, isize num_queries, isize dim) {
    sweep(layer, KEYS, blocks, kv_head, tile, num_queries, dim);
    for (struct query *query = tile; query < tile + num_queries; query++) {
        float scale = 1 / __builtin_sqrtf(dim);
        query->total = weigh(query->scores + query->first, query->end - query->first, scale);
        __builtin_memset(query->out, 0, dim * sizeof(float));
    }
    sweep(layer, VALUES, blocks, kv_head, tile, num_queries, dim);
    for (struct query *query = tile; query < tile + num_queries; query++)
        for (isize i = 0; i < dim; i++) query->out[i] /= query->total;
}

INLINE isize count_queries(const struct attention *job, isize request) {
    isize group = job->layer.num_heads / job->layer.num_kv_heads;
    return (job->query_starts[request + 1] - job->query_starts[request]) * group;
}

INLINE isize count_tasks(const struct attention *job, isize request) {
    return ceil_div(count_queries(job, request), TILE_QUERIES) * job->layer.num_kv_heads;
}

static void attention_task(const void *shared, isize task) {
    const struct attention *job = shared;
    const struct layer *layer = &job->layer;
    isize request = 0;
    while (task >= count_tasks(job, request)) task -= count_tasks(job, request++);

    const isize dim = layer->head_dim, group = layer->num_heads / layer->num_kv_heads;
    const isize num_tiles = count_tasks(job, request) / layer->num_kv_heads;
    const isize kv_head = task / num_tiles, first_query = task % num_tiles * TILE_QUERIES;
    const isize num_queries = min(TILE_QUERIES, count_queries(job, request) - first_query);
    const isize stride = job->context_lens[request] + LANES;
    float *scores = pool_scratch(num_queries * stride);

    struct query tile[TILE_QUERIES];
    for (isize i = 0; i < num_queries; i++) {
        isize token = job->query_starts[request] + (first_query + i) / group;
        isize head = kv_head * group + (first_query + i) % group;
        isize end = job->context_lens[request] - (job->query_starts[request + 1] - 1 - token);
        tile[i] = (struct query){
            .vector = qkv_of(layer, token, head),
            .out = job->out + (token * layer->num_heads + head) * dim,
            .scores = scores + i * stride,
            .first = max(job->first_position, job->window ? end - job->window : 0),
            .end = end,
        };
    }
    const int32_t *blocks = job->block_ids + job->block_starts[request];
    switch (dim) { /* the usual sizes get loops of a known length */
    case 64: attend(layer, blocks, kv_head, tile, num_queries, 64); break;
    case 128: attend(layer, blocks, kv_head, tile, num_queries, 128); break;
    default: attend(layer, blocks, kv_head, tile, num_queries, dim);
    }
}

static void attention(const struct attention *job) {
    isize num_tasks = 0;
    for (isize request = 0; request < job->num_requests; request++)
        num_tasks += count_tasks(job, request);
    pool_run(attention_task, job, num_tasks);
}
