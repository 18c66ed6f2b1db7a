/* The ops that handle each token alone: norm, activation, and rope with the KV store. */
#pragma once

#include "pool.h"
#include "vector.h"

/* Small jobs stay on the calling thread, since handing them over costs more than they do. */
static void for_each_row(task_fn *run, const void *job, isize num_rows, isize width) {
    if (num_rows * width >= 1 << 14) pool_run(run, job, num_rows);
    else for (isize row = 0; row < num_rows; row++) run(job, row);
}

static void rms_norm(float *out, const float *x, const float *weight, isize width, float eps) {
    vec squares = splat(0);
    for (isize i = 0; i < width; i += LANES) {
        vec v = load_upto(x + i, width - i);
        squares = multiply_add(v, v, squares);
    }
    float scale = 1 / __builtin_sqrtf(sum(squares) / width + eps);
    for (isize i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

static void add_rms_norm_row(const void *shared, isize row) {
    const struct add_rms_norm *job = shared;
    const isize width = job->width;
    float *residual = job->residual + row * width;
    for (isize i = 0; i < width; i++) residual[i] += job->x[row * width + i];
    rms_norm(job->out + row * width, residual, job->weight, width, job->eps);
}

static void add_rms_norm(const struct add_rms_norm *job) {
    for_each_row(add_rms_norm_row, job, job->num_rows, job->width);
}

static void silu_mul_row(const void *shared, isize row) {
    const struct silu_mul *job = shared;
    const isize width = job->width;
    const float *gates = job->gate_up + 2 * row * width, *ups = gates + width;
    for (isize i = 0; i < width; i += LANES) {
        vec gate = load_upto(gates + i, width - i), up = load_upto(ups + i, width - i);
        store_upto(job->out + row * width + i, gate / (1 + exponential(-gate)) * up, width - i);
    }
}

static void silu_mul(const struct silu_mul *job) {
    for_each_row(silu_mul_row, job, job->num_rows, job->width);
}

INLINE float *qkv_of(const struct layer *layer, isize token, isize head) {
    isize per_token = layer->num_heads + 2 * layer->num_kv_heads;
    return layer->qkv + (token * per_token + head) * layer->head_dim;
}

enum half { KEYS, VALUES };

INLINE float *cached(const struct layer *layer, enum half half, isize block, isize kv_head) {
    isize index = (half * layer->num_blocks + block) * layer->num_kv_heads + kv_head;
    return layer->cache + index * layer->block_size * layer->head_dim;
}

static void rotate(float *restrict x, const float *restrict cos_sin, isize half) {
    for (isize i = 0; i < half; i++) {
        float first = x[i], second = x[half + i];
        x[i] = first * cos_sin[i] - second * cos_sin[half + i];
        x[half + i] = second * cos_sin[i] + first * cos_sin[half + i];
    }
}

static void rope_store_row(const void *shared, isize token) {
    const struct rope_store *job = shared;
    const struct layer *layer = &job->layer;
    const isize dim = layer->head_dim, slot = job->slots[token];
    if (slot < 0) return;
    for (isize head = 0; head < layer->num_heads + layer->num_kv_heads; head++) {
        float *x = qkv_of(layer, token, head);
        if (job->qk_norm)
            rms_norm(x, x, job->qk_norm + (head < layer->num_heads ? 0 : dim), dim, job->eps);
        rotate(x, job->cos_sin + job->positions[token] * dim, dim / 2);
    }
    const isize block = slot / layer->block_size, offset = slot % layer->block_size * dim;
    for (enum half half = KEYS; half <= VALUES; half++)
        for (isize kv_head = 0; kv_head < layer->num_kv_heads; kv_head++) {
            isize head = layer->num_heads + half * layer->num_kv_heads + kv_head;
            __builtin_memcpy(cached(layer, half, block, kv_head) + offset,
                             qkv_of(layer, token, head), dim * sizeof(float));
        }
}

static void rope_store(const struct rope_store *job) {
    for_each_row(rope_store_row, job, job->num_rows, job->layer.num_heads * job->layer.head_dim);
}
