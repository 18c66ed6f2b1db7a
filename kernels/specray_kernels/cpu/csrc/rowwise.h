/* The ops that handle each token alone: norms, activations and the soft cap. */
#pragma once

#include "pool.h"
#include "vector.h"

INLINE float dot(const float *a, const float *b, isize width) {
    vec sums = splat(0);
    for (isize i = 0; i < width; i += LANES)
        sums = multiply_add(load_upto(a + i, width - i), load_upto(b + i, width - i), sums);
    return sum(sums);
}

/* RMSNorm. `weight` may be NULL, and `out` may be `x`. */
static void normalize(float *out, const float *x, const float *weight, isize width, float eps) {
    const float scale = 1 / __builtin_sqrtf(dot(x, x, width) / width + eps);
    if (weight) for (isize i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
    else for (isize i = 0; i < width; i++) out[i] = x[i] * scale;
}

static void rms_norm_row(const void *shared, isize row) {
    const struct rms_norm *job = shared;
    const isize width = job->width;
    normalize(job->out + row * width, job->x + row * job->stride, job->weight, width, job->eps);
}

static void rms_norm(const struct rms_norm *job) {
    for_each_row(rms_norm_row, job, job->num_rows, job->width);
}

static void add_rms_norm_row(const void *shared, isize row) {
    const struct add_rms_norm *job = shared;
    const isize width = job->width;
    float *residual = job->residual + row * width;
    for (isize i = 0; i < width; i++) residual[i] += job->x[row * width + i];
    normalize(job->out + row * width, residual, job->weight, width, job->eps);
}

static void add_rms_norm(const struct add_rms_norm *job) {
    for_each_row(add_rms_norm_row, job, job->num_rows, job->width);
}

/* cap * tanh(x / cap) */
INLINE vec cap_softly(vec x, float cap) {
    const vec power = exponential(x * (2 / cap));
    return cap * ((power - 1) / (power + 1));
}

static void cap_all(float *x, isize count, float scale, float cap) {
    for (isize i = 0; i < count; i += LANES)
        store_upto(x + i, cap_softly(load_upto(x + i, count - i) * scale, cap), count - i);
}

static void soft_cap_row(const void *shared, isize row) {
    const struct soft_cap *job = shared;
    cap_all(job->logits + row * job->width, job->width, 1, job->cap);
}

static void soft_cap(const struct soft_cap *job) {
    for_each_row(soft_cap_row, job, job->num_rows, job->width);
}
