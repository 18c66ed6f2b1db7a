/* Truncation without a sort, and the Gumbel argmax. noise.py defines the noise. */
#pragma once

#include "noise.h"
#include "pool.h"
#include "vector.h"

/* Turns a float's bits into an integer that sorts as the float does. It is its own inverse. */
INLINE int32_t flip_negatives(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

INLINE int32_t float_to_ordered(float x) {
    int32_t bits;
    __builtin_memcpy(&bits, &x, sizeof bits);
    return flip_negatives(bits);
}

INLINE float ordered_to_float(int32_t ordered) {
    int32_t bits = flip_negatives(ordered);
    float x;
    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
}

/* Sums the weights of the logits that reach `cutoff`. If `weights` is NULL, it counts them. */
INLINE float mass_above(const float *logits, const float *weights, isize width, float cutoff) {
    double total = 0; /* in float32, a large sum would absorb the many small weights */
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

/* The highest cutoff from `low` to `high` that keeps the mass `wanted`, by bisection. */
INLINE float find_cutoff(const float *logits, const float *weights, isize width, float low,
                         float high, float wanted) {
    int64_t enough = float_to_ordered(low), too_high = (int64_t)float_to_ordered(high) + 1;
    while (too_high - enough > 1) {
        int64_t middle = enough + (too_high - enough) / 2;
        if (mass_above(logits, weights, width, ordered_to_float(middle)) >= wanted) enough = middle;
        else too_high = middle;
    }
    return ordered_to_float(enough);
}

static void truncate_row(const void *shared, isize row) {
    const struct truncate_logits *job = shared;
    const isize width = job->width;
    const float temperature = job->temperature[row];
    if (temperature == 0) return;
    float *logits = job->logits + row * width;
    float top = largest(logits, width), cutoff = -__builtin_inff();

    if (job->top_k[row] > 0)
        cutoff = find_cutoff(logits, NULL, width, cutoff, top, job->top_k[row]);
    if (job->top_p[row] < 1) {
        float *weights = pool_scratch(width + LANES);
        for (isize i = 0; i < width; i += LANES)
            store(weights + i, exponential((load_upto(logits + i, width - i) - top) / temperature));
        float wanted = job->top_p[row] * mass_above(logits, weights, width, cutoff);
        cutoff = find_cutoff(logits, weights, width, cutoff, top, wanted);
    }
    cutoff = __builtin_fmaxf(cutoff, top + temperature * __builtin_logf(job->min_p[row]));
    for (isize i = 0; i < width; i++)
        logits[i] = logits[i] < cutoff ? -__builtin_inff() : logits[i];
}

static void truncate_logits(const struct truncate_logits *job) {
    for_each_row(truncate_row, job, job->num_rows, job->width);
}

/* The `count` highest scores of a row, in descending order, and their ids. */
INLINE void find_best(float *scores, int32_t *ids, isize count, const float *logits, isize width,
                      float temperature, uint64_t key, isize first_id) {
    float to_beat = -__builtin_inff();
    for (isize place = 0; place < count; place++) scores[place] = to_beat, ids[place] = first_id;
    for (isize i = 0; i < width; i++) {
        float score = logits[i];
        if (temperature > 0) {
            score /= temperature;
            int64_t bits = random_bits(key, first_id + i) >> 1 | 1;
            /* The noise is less than -log(uniform), and that is at most ln(2) for each leading zero
             * of the bits. This bound rules out nearly every token without taking a logarithm. */
            if (score + 0.7f * __builtin_clzll(bits) < to_beat) continue;
            float uniform = __builtin_fminf(bits * 0x1p-63f, 1 - 0x1p-24f);
            score -= __builtin_logf(-__builtin_log1pf(-uniform));
        }
        if (__builtin_expect(score > to_beat, 0)) {
            isize place = count - 1;
            for (; place > 0 && score > scores[place - 1]; place--)
                scores[place] = scores[place - 1], ids[place] = ids[place - 1];
            scores[place] = score, ids[place] = first_id + i;
            to_beat = scores[count - 1];
        }
    }
}

static void sample_row(const void *shared, isize row) {
    const struct sample *job = shared;
    find_best(job->scores + row, job->ids + row, 1, job->logits + row * job->width, job->width,
              job->temperature[row], job->keys[row], job->first_id);
}

static void sample(const struct sample *job) {
    for_each_row(sample_row, job, job->num_rows, job->width);
}

static void rank_row(const void *shared, isize row) {
    const struct rank *job = shared;
    const float temperature = job->temperature[row];
    float *scores = job->scores + row * job->count;
    find_best(scores, job->ids + row * job->count, job->count, job->logits + row * job->width,
              job->width, temperature, job->keys[row], 0);
    if (temperature > 0)
        for (isize place = 0; place < job->count; place++) scores[place] *= temperature;
}

static void rank(const struct rank *job) { for_each_row(rank_row, job, job->num_rows, job->width); }
