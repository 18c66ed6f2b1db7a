/* A mixture of experts. Each pair of a token and one of its experts gets a row, and the rows are
 * sorted by expert, so that a call reads each chosen expert's weights once. */
#pragma once

#include <stdlib.h>

#include "gate.h"
#include "linear.h"

struct mixture {
    const struct mix_experts *job;
    const isize *rows; /* [tokens, top_k] each pair's row */
    float *states;     /* [pairs, hidden size] the experts' inputs, and later their outputs */
};

/* A counting sort. Expert i gets the rows from starts[i] to starts[i + 1]. */
static void sort_pairs(isize *rows, isize *starts, const struct mix_experts *job) {
    const isize num_pairs = job->num_rows * job->top_k;
    for (isize expert = 0; expert <= job->num_experts; expert++) starts[expert] = 0;
    for (isize pair = 0; pair < num_pairs; pair++) rows[pair] = starts[job->ids[pair] + 1]++;
    for (isize expert = 0; expert < job->num_experts; expert++)
        starts[expert + 1] += starts[expert];
    for (isize pair = 0; pair < num_pairs; pair++) rows[pair] += starts[job->ids[pair]];
}

static void spread_token(const void *shared, isize token) {
    const struct mixture *mixture = shared;
    const struct mix_experts *job = mixture->job;
    const isize width = job->down.num_outputs;
    for (isize pair = token * job->top_k; pair < (token + 1) * job->top_k; pair++)
        copy(mixture->states + mixture->rows[pair] * width, job->x + token * width, width);
}

/* Adds in the order of the token's own choices, which no other token affects. */
static void combine_token(const void *shared, isize token) {
    const struct mixture *mixture = shared;
    const struct mix_experts *job = mixture->job;
    const isize width = job->down.num_outputs;
    float *restrict out = __builtin_memset(job->out + token * width, 0, width * sizeof(float));
    for (isize pair = token * job->top_k; pair < (token + 1) * job->top_k; pair++) {
        const float *result = mixture->states + mixture->rows[pair] * width;
        for (isize i = 0; i < width; i++) out[i] += job->weights[pair] * result[i];
    }
}

static void multiply_sorted(float *out, const float *x, isize width, const struct matrix *stack,
                            const isize *starts, isize num_experts) {
    struct product products[num_experts];
    isize count = 0;
    for (isize expert = 0; expert < num_experts; expert++) {
        const isize row = starts[expert], num_rows = starts[expert + 1] - row;
        if (num_rows)
            products[count++] = (struct product){
                one_of(stack, expert), out + row * stack->num_outputs, x + row * width,
                num_rows, .out_stride = stack->num_outputs, .x_stride = width};
    }
    multiply(products, count);
}

static void mix_experts(const struct mix_experts *job) {
    if (!job->num_rows) return;
    const isize num_pairs = job->num_rows * job->top_k;
    const isize width = job->down.num_outputs, size = job->gate_up.num_outputs / 2;
    isize starts[job->num_experts + 1], *rows = allocate(num_pairs * sizeof(isize));
    float *states = allocate(num_pairs * (width + 3 * size) * sizeof(float));
    float *gate_up = states + num_pairs * width, *neurons = gate_up + num_pairs * 2 * size;
    const struct mixture mixture = {job, rows, states};

    sort_pairs(rows, starts, job);
    for_each_row(spread_token, &mixture, job->num_rows, job->top_k * width);
    multiply_sorted(gate_up, states, width, &job->gate_up, starts, job->num_experts);
    gate(&(struct gate){neurons, gate_up, gate_up + size, job->activation, num_pairs, size,
                        .gate_stride = 2 * size, .value_stride = 2 * size});
    multiply_sorted(states, neurons, size, &job->down, starts, job->num_experts);
    for_each_row(combine_token, &mixture, job->num_rows, job->top_k * width);
    free(states);
    free(rows);
}
