/* The choice of each token's experts. */
#pragma once

#include "gate.h"
#include "sampling.h"

/* NaN is never among the best, and places that nothing takes get the id 0. */
static void find_top(float *best, int32_t *ids, isize count, const float *scores, isize width) {
    find_best(best, ids, count, scores, width, 0, 0, 0);
}

/* `scores` has room for whole vectors. */
static void score_experts(float *scores, const float *logits, isize count, int is_softmax) {
    const float top = largest(logits, count);
    for (isize i = 0; i < count; i += LANES) {
        const vec x = load_upto(logits + i, count - i);
        store(scores + i, is_softmax ? exponential(x - top) : times_sigmoid(splat(1), x));
    }
    if (!is_softmax) return;
    float total = 0;
    for (isize i = 0; i < count; i++) total += scores[i];
    for (isize i = 0; i < count; i++) scores[i] /= total;
}

/* Sets the scores outside the best groups to -inf. */
static void keep_best_groups(float *scores, const struct route *job) {
    const isize size = job->num_experts / job->num_groups;
    float group_scores[job->num_groups], best[job->num_groups];
    int32_t ids[job->num_groups];
    for (isize group = 0; group < job->num_groups; group++) {
        find_top(best, ids, 2, scores + group * size, size);
        group_scores[group] = best[0] + best[1];
    }
    find_top(best, ids, job->num_groups, group_scores, job->num_groups);
    for (isize place = job->top_k_groups; place < job->num_groups; place++)
        for (isize i = 0; i < size; i++) scores[ids[place] * size + i] = -__builtin_inff();
}

static void route_row(const void *shared, isize row) {
    const struct route *job = shared;
    const isize count = job->num_experts, top_k = job->top_k;
    float *biased = pool_scratch(2 * count + LANES), *scores = biased + count;
    score_experts(scores, job->logits + row * count, count, job->is_softmax);
    for (isize i = 0; i < count; i++) biased[i] = scores[i] + (job->bias ? job->bias[i] : 0);
    if (job->num_groups > 1) keep_best_groups(biased, job);

    float *weights = job->weights + row * top_k, total = 0;
    int32_t *ids = job->ids + row * top_k;
    find_top(weights, ids, top_k, biased, count);
    for (isize i = 0; i < top_k; i++) total += scores[ids[i]];
    const float divisor = job->renormalize ? total + 1e-20f : 1;
    for (isize i = 0; i < top_k; i++) weights[i] = scores[ids[i]] / divisor * (float)job->scale;
}

static void route(const struct route *job) {
    for_each_row(route_row, job, job->num_rows, job->num_experts);
}
