/* Attention over a latent cache, dense or sparse. A task has LANES heads of one token, one in each
 * lane of the softmax. It goes through the token's own list of slots in chunks of a fixed size, and
 * rescales its sums after each, so its result depends on nothing but that list's contents. */
#pragma once

#include "context.h"
#include "head_tile.h"
#include "rowwise.h"

#define TILE_VECTORS 3 /* of each head's output */

struct softmax {
    vec top, total;
};

/* Replaces scores by their numerators. Returns what earlier numerators must be multiplied by. */
INLINE vec extend_softmax(struct softmax *softmax, vec *scores, isize count, float scale,
                          float cap) {
    vec top = softmax->top;
    for (isize i = 0; i < count; i++) {
        scores[i] = cap ? cap_softly(scores[i] * scale, cap) : scores[i] * scale;
        top = greater(scores[i], top);
    }
    const vec shrink = exponential(softmax->top - top);
    vec total = softmax->total * shrink;
    for (isize i = 0; i < count; i++) total += scores[i] = exponential(scores[i] - top);
    *softmax = (struct softmax){top, total};
    return shrink;
}

/* `out` is [vectors, LANES heads]. This updates `num_vectors` of them, which start at value `at`. */
INLINE void add_latents(vec (*out)[LANES], const vec *shrink, const vec *weights,
                        const float *const *rows, isize count, isize at, isize left,
                        int num_vectors) {
    for (int lane = 0; lane < LANES; lane += TILE_HEADS) {
        vec sums[TILE_VECTORS][TILE_HEADS];
        UNROLL for (int j = 0; j < num_vectors; j++)
            UNROLL for (int head = 0; head < TILE_HEADS; head++)
                sums[j][head] = out[j][lane + head] * (*shrink)[lane + head];
        for (isize i = 0; i < count; i++) {
            __builtin_prefetch(rows[CHUNK_KEYS + i] + at + lane * 3, 0, 2);
            vec parts[TILE_VECTORS];
            UNROLL for (int j = 0; j < num_vectors; j++)
                parts[j] = load_upto(rows[i] + at + j * LANES, left);
            UNROLL for (int head = 0; head < TILE_HEADS; head++) {
                const vec weight = splat(((const float *)(weights + i))[lane + head]);
                UNROLL for (int j = 0; j < num_vectors; j++)
                    sums[j][head] = multiply_add(weight, parts[j], sums[j][head]);
            }
        }
        UNROLL for (int j = 0; j < num_vectors; j++)
            UNROLL for (int head = 0; head < TILE_HEADS; head++)
                out[j][lane + head] = sums[j][head];
    }
}

static void add_chunk(vec (*out)[LANES], vec shrink, const vec *weights, const float *const *rows,
                      isize count, isize dim) {
    isize at = 0;
    for (; at + TILE_VECTORS * LANES <= dim; at += TILE_VECTORS * LANES)
        add_latents(out + at / LANES, &shrink, weights, rows, count, at, LANES, TILE_VECTORS);
    for (; at < dim; at += LANES)
        add_latents(out + at / LANES, &shrink, weights, rows, count, at, dim - at, 1);
}

static void latent_task(const void *shared, isize task) {
    const struct latent_attention *latent = shared;
    const struct attention *job = &latent->attention;
    const isize dim = latent->latent_dim, num_tiles = ceil_div(job->num_heads, LANES);
    const isize token = task / num_tiles, first_head = task % num_tiles * LANES;
    const isize num_heads = min(LANES, job->num_heads - first_head);

    const struct path path = find_path(&job->ragged, token, job->window, job->first_position);
    const isize num_sums = ceil_div(dim, LANES) * LANES * LANES;
    float *scratch = pool_scratch(num_sums + path.end);
    vec(*sums)[LANES] = __builtin_memset(scratch, 0, num_sums * sizeof(float));
    const int32_t *slots = (int32_t *)(scratch + num_sums);
    isize num_slots = 0;
    if (latent->selected) {
        slots = latent->selected + token * latent->top_k;
        while (num_slots < latent->top_k && slots[num_slots] >= 0) num_slots++;
    } else {
        list_slots((int32_t *)slots, &job->ragged, token, path, job->cache.block_size);
        num_slots = path.end - path.first;
    }

    const float *heads[LANES], *rows[2 * CHUNK_KEYS];
    const float *queries = job->queries + token * job->stride + first_head * latent->head_dim;
    find_heads(heads, queries, latent->head_dim, num_heads);
    /* Without sinks, the first chunk shrinks this total to 0. */
    struct softmax softmax = {splat(-__FLT_MAX__), splat(1)};
    if (job->sinks) softmax.top = load_upto(job->sinks + first_head, num_heads);
    for (isize first = 0; first < num_slots; first += CHUNK_KEYS) {
        const isize count = min(CHUNK_KEYS, num_slots - first);
        vec scores[CHUNK_KEYS];
        find_rows(rows, job->cache.rows, job->cache.width, slots + first, num_slots - first);
        score_chunk(scores, heads, rows, count, latent->head_dim);
        const vec shrink = extend_softmax(&softmax, scores, count, job->scale, job->soft_cap);
        add_chunk(sums, shrink, scores, rows, count, dim);
    }

    float *out = job->out + (token * job->num_heads + first_head) * dim;
    for (isize head = 0; head < num_heads; head++)
        for (isize at = 0; at < dim; at += LANES)
            store_upto(out + head * dim + at, sums[at / LANES][head] / softmax.total[head],
                       dim - at);
}

static void latent_attention(const struct latent_attention *latent) {
    const struct attention *job = &latent->attention;
    pool_run(latent_task, latent, count_tokens(&job->ragged) * ceil_div(job->num_heads, LANES));
}
