/* Rope, alone and with the KV store. */
#pragma once

#include "context.h"
#include "rowwise.h"

static void rotate_head(float *restrict x, const float *restrict cos_sin, isize half) {
    for (isize i = 0; i < half; i++) {
        float first = x[i], second = x[half + i];
        x[i] = first * cos_sin[i] - second * cos_sin[half + i];
        x[half + i] = second * cos_sin[i] + first * cos_sin[half + i];
    }
}

static void rotate_row(const void *shared, isize token) {
    const struct rotate *job = shared;
    const float *cos_sin = job->cos_sin + job->positions[token] * job->dim;
    float *row = job->x + token * job->row_stride;
    for (isize head = 0; head < job->num_heads; head++)
        rotate_head(row + head * job->head_stride, cos_sin, job->dim / 2);
}

static void rotate(const struct rotate *job) {
    for_each_row(rotate_row, job, job->num_rows, job->num_heads * job->dim);
}

static void rope_store_row(const void *shared, isize token) {
    const struct rope_store *job = shared;
    const struct cache *cache = &job->cache;
    const isize dim = cache->width, slot = job->slots[token];
    if (slot < 0) return;
    float *row = job->qkv + token * job->stride;
    for (isize head = 0; head < job->num_heads + cache->num_kv_heads; head++) {
        float *x = row + head * dim;
        if (job->qk_norm)
            normalize(x, x, job->qk_norm + (head < job->num_heads ? 0 : dim), dim, job->eps);
        rotate_head(x, job->cos_sin + job->positions[token] * dim, dim / 2);
    }
    const isize block = slot / cache->block_size, offset = slot % cache->block_size * dim;
    const float *from = row + job->num_heads * dim;
    for (enum half half = KEYS; half <= VALUES; half++)
        for (isize kv_head = 0; kv_head < cache->num_kv_heads; kv_head++, from += dim) {
            float *to = cached(cache, half, block, kv_head) + offset;
            if (half == VALUES && job->value_norm) normalize(to, from, NULL, dim, job->eps);
            else copy(to, from, dim);
        }
}

static void rope_store(const struct rope_store *job) {
    for_each_row(rope_store_row, job, job->num_rows, job->num_heads * job->cache.width);
}
