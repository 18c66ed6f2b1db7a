/* The indexer of sparse attention, with a task for each token. */
#pragma once

#include "context.h"
#include "head_tile.h"
#include "sampling.h"

static void score_slots(float *scores, const struct select_keys *job, isize token,
                        const int32_t *slots, isize num_slots) {
    const isize dim = job->head_dim, width = job->cache.width;
    for (isize first = 0; first < num_slots; first += CHUNK_KEYS) {
        const isize count = min(CHUNK_KEYS, num_slots - first);
        const float *heads[LANES], *rows[2 * CHUNK_KEYS];
        find_rows(rows, job->cache.rows + width - dim, width, slots + first, num_slots - first);
        vec totals[CHUNK_KEYS] = {0}, products[CHUNK_KEYS];
        for (isize head = 0; head < job->num_heads; head += LANES) {
            const isize index = token * job->num_heads + head, left = job->num_heads - head;
            const vec weights = load_upto(job->weights + index, left);
            find_heads(heads, job->queries + index * dim, dim, left);
            score_chunk(products, heads, rows, count, dim);
            for (isize i = 0; i < count; i++)
                totals[i] = multiply_add(weights, greater(products[i], splat(0)), totals[i]);
        }
        for (isize i = 0; i < count; i++) scores[first + i] = sum(totals[i]);
    }
}

/* Moves the slots of the `top_k` best scores to the front, in order, and counts them. */
static isize keep_best(int32_t *slots, const float *scores, isize count, isize top_k) {
    const float top = largest(scores, count);
    const float cutoff = find_cutoff(scores, NULL, count, -__builtin_inff(), top, top_k);
    isize num_ties = top_k, num_kept = 0;
    for (isize i = 0; i < count; i++) num_ties -= scores[i] > cutoff;
    for (isize i = 0; i < count; i++)
        if (scores[i] > cutoff || (scores[i] == cutoff && num_ties-- > 0))
            slots[num_kept++] = slots[i];
    return num_kept;
}

static void select_keys_row(const void *shared, isize token) {
    const struct select_keys *job = shared;
    const struct path path = find_path(&job->ragged, token, 0, job->first_position);
    isize count = path.end - path.first;
    float *scores = pool_scratch(2 * count);
    int32_t *slots = (int32_t *)(scores + count);
    list_slots(slots, &job->ragged, token, path, job->cache.block_size);
    if (count > job->top_k) {
        score_slots(scores, job, token, slots, count);
        count = keep_best(slots, scores, count, job->top_k);
    }
    for (isize i = 0; i < job->top_k; i++)
        job->out[token * job->top_k + i] = i < count ? slots[i] : -1;
}

static void select_keys(const struct select_keys *job) {
    pool_run(select_keys_row, job, count_tokens(&job->ragged));
}
