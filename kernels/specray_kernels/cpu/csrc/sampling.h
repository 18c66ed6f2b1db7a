/* Truncation without a sort, and the Gumbel argmax. noise.py defines the noise. */
#pragma once

#include "rowwise.h"

/* Floats as integers in the same order, and back. */
INLINE int32_t reorder(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

INLINE int32_t rank_of(float x) {
    int32_t bits;
    __builtin_memcpy(&bits, &x, sizeof bits);
    return reorder(bits);
}

INLINE float float_at(int32_t rank) {
    int32_t bits = reorder(rank);
    float x;
    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
}

/* The weights of the logits from `cutoff` up; their number if there are no weights. */
INLINE float weight_from(const float *logits, const float *weights, isize width, float cutoff) {
    double total = 0; /* float32 would lose the long tail beside the head */
    for (isize start = 0; start < width; start += 32 * LANES) {
        vec part = splat(0);
        for (isize i = start; i < min(width, start + 32 * LANES); i += LANES) {
            ivec inside = (ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)(width - i);
            ivec counts = inside & (load_upto(logits + i, width - i) >= cutoff);
            part += where(counts, weights ? load(weights + i) : splat(1), splat(0));
        }
        total += sum(part);
    }
    return total;
}

/* The highest cutoff from `low` to `high` that keeps the weight `wanted`, by bisection. */
INLINE float find_cutoff(const float *logits, const float *weights, isize width, float low,
                         float high, float wanted) {
    int64_t enough = rank_of(low), too_high = (int64_t)rank_of(high) + 1;
    while (too_high - enough > 1) {
        int64_t middle = enough + (too_high - enough) / 2;
        if (weight_from(logits, weights, width, float_at(middle)) >= wanted) enough = middle;
        else too_high = middle;
    }
    return float_at(enough);
}

static void truncate_row(const void *shared, isize row) {
    const struct truncate *job = shared;
    const isize width = job->width;
    const float temperature = job->temperature[row];
    if (temperature == 0) return;
    float *logits = job->logits + row * width;
    float top = largest(logits, width), cutoff = -__builtin_inff();

    if (job->top_k[row] > 0) cutoff = find_cutoff(logits, NULL, width, cutoff, top, job->top_k[row]);
    if (job->top_p[row] < 1) {
        float *weights = pool_scratch(width + LANES);
        for (isize i = 0; i < width; i += LANES)
            store(weights + i, exponential((load_upto(logits + i, width - i) - top) / temperature));
        float wanted = job->top_p[row] * weight_from(logits, weights, width, cutoff);
        cutoff = find_cutoff(logits, weights, width, cutoff, top, wanted);
    }
    cutoff = __builtin_fmaxf(cutoff, top + temperature * __builtin_logf(job->min_p[row]));
    for (isize i = 0; i < width; i++) logits[i] = logits[i] < cutoff ? -__builtin_inff() : logits[i];
}

static void truncate_logits(const struct truncate *job) {
    for_each_row(truncate_row, job, job->num_rows, job->width);
}

INLINE uint64_t random_bits(uint64_t key, uint64_t id) {
    uint64_t bits = key + (id + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

static void sample_row(const void *shared, isize row) {
    const struct sample *job = shared;
    const float *logits = job->logits + row * job->width, temperature = job->temperature[row];
    float best = -__builtin_inff();
    isize winner = 0;
    for (isize i = 0; i < job->width; i++) {
        float score = logits[i];
        if (temperature > 0) {
            score /= temperature;
            int64_t bits = random_bits(job->keys[row], job->first_id + i) >> 1 | 1;
            /* The noise is below -log(uniform), which the leading zeros bound. So nearly every
             * token is out before its two logarithms are taken. */
            if (score + 0.7f * __builtin_clzll(bits) < best) continue;
            float uniform = __builtin_fminf(bits * 0x1p-63f, 1 - 0x1p-24f);
            score -= __builtin_logf(-__builtin_log1pf(-uniform));
        }
        if (score > best) best = score, winner = i;
    }
    job->scores[row] = best;
    job->ids[row] = job->first_id + winner;
}

static void sample(const struct sample *job) {
    for_each_row(sample_row, job, job->num_rows, job->width);
}
