/* The activations of gated MLPs. They are elementwise, so their bits do not depend on LANES. */
#pragma once

#include "pool.h"
#include "vector.h"

/* factor * sigmoid(x) */
INLINE vec times_sigmoid(vec factor, vec x) { return factor / (1 + exponential(-x)); }

INLINE vec activate(vec gate, vec value, enum activation activation) {
    switch (activation) {
    case GELU_TANH: /* (1 + tanh(x)) / 2 is sigmoid(2x), and 1.5957691 is 2 * sqrt(2 / pi) */
        return times_sigmoid(gate, 1.5957691f * (gate + 0.044715f * gate * gate * gate)) * value;
    case SIGMOID: return times_sigmoid(value, gate);
    case GPT_OSS:
        gate = lesser(gate, splat(7));
        value = greater(lesser(value, splat(7)), splat(-7));
        return times_sigmoid(gate, 1.702f * gate) * (value + 1);
    default: return times_sigmoid(gate, gate) * value;
    }
}

static void gate_all(float *out, const float *gates, const float *values, isize count,
                     enum activation activation) {
    for (isize i = 0; i < count; i += LANES) {
        const vec gate = load_upto(gates + i, count - i), value = load_upto(values + i, count - i);
        store_upto(out + i, activate(gate, value, activation), count - i);
    }
}

static void gate_row(const void *shared, isize row) {
    const struct gate *job = shared;
    gate_all(job->out + row * job->width, job->gates + row * job->gate_stride,
             job->values + row * job->value_stride, job->width, job->activation);
}

static void gate(const struct gate *job) { for_each_row(gate_row, job, job->num_rows, job->width); }
