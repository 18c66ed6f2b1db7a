/* The gated delta net. A task has one request's key head and the value heads that share it, so no
 * two tasks touch the same channels or the same part of a state. */
#pragma once

#include "context.h"
#include "delta_rule.h"
#include "gate.h"
#include "rowwise.h"

#define LENGTH_EPS 1e-6f

INLINE isize input_width(const struct recurrence *net) {
    return net->num_channels + 2 * net->num_value_heads;
}

/* One request's part of a pass or a commit. */
struct chain {
    const float *inputs; /* [count, input_width] */
    float *history;      /* [width - 1, num_channels] */
    isize count;
};

/* The channels of a token, or for a negative index, of one before the first. */
INLINE const float *channels_of(const struct recurrence *net, struct chain chain, isize token) {
    return token < 0 ? chain.history + (net->width - 1 + token) * net->num_channels
                     : chain.inputs + token * input_width(net);
}

/* Fills `out` [tokens, dim] with the SiLU of the convolution of the channels from `first` on. */
static void convolve(float *out, const struct recurrence *net, struct chain chain, isize first,
                     isize dim) {
    for (isize token = 0; token < chain.count; token++, out += dim) {
        const float *taps[net->width];
        for (isize tap = 0; tap < net->width; tap++)
            taps[tap] = channels_of(net, chain, token + tap + 1 - net->width) + first;
        for (isize i = 0; i < dim; i += LANES) {
            vec x = splat(0);
            for (isize tap = 0; tap < net->width; tap++) {
                const float *weights = net->convolution + tap * net->num_channels + first;
                x = multiply_add(load_upto(weights + i, dim - i), load_upto(taps[tap] + i, dim - i), x);
            }
            store_upto(out + i, times_sigmoid(x, x), dim - i);
        }
    }
}

static void advance_history(const struct recurrence *net, struct chain chain, isize first,
                            isize dim) {
    for (isize row = 0; row < net->width - 1; row++)
        copy(chain.history + row * net->num_channels + first,
             channels_of(net, chain, chain.count + row + 1 - net->width) + first, dim);
}

static void set_lengths(float *vectors, isize count, isize dim, float length) {
    for (float *x = vectors; x < vectors + count * dim; x += dim) {
        const float scale = length / __builtin_sqrtf(dot(x, x, dim) + LENGTH_EPS);
        for (isize i = 0; i < dim; i++) x[i] *= scale;
    }
}

INLINE void set_decay_and_rate(struct delta_token *token, const struct recurrence *net,
                               const float *ba, isize head) {
    const float a = ba[net->num_value_heads + head] + net->decay_biases[head];
    const float softplus = a > 20 ? a : __builtin_log1pf(exponential(splat(a))[0]);
    token->decay = exponential(splat(-net->decay_rates[head] * softplus))[0];
    token->rate = times_sigmoid(splat(1), splat(ba[head]))[0];
}

/* Runs the first `count` tokens of a request. Without a `pass` to write to, it commits them. */
INLINE void run_key_head(const struct recurrence *net, const struct delta_net *pass, isize request,
                         isize key_head, isize count) {
    const struct ragged *ragged = &net->ragged;
    const isize key_dim = net->key_dim, value_dim = net->value_dim, size = key_dim * value_dim;
    const isize start = ragged->query_starts[request];
    float *state = net->states + ragged->block_ids[ragged->block_starts[request]] * net->state_stride;
    const struct chain chain = {net->inputs + start * input_width(net),
                                state + net->num_value_heads * size, count};

    const isize token_floats = count * sizeof(struct delta_token) / sizeof(float);
    const isize work_floats = key_dim * STRIP_VECTORS * LANES;
    float *work = pool_scratch(work_floats + token_floats + count * (2 * key_dim + value_dim));
    struct delta_token *tokens = (struct delta_token *)(work + work_floats);
    float *queries = work + work_floats + token_floats;
    float *keys = queries + count * key_dim, *values = keys + count * key_dim;

    const isize first_query = key_head * key_dim;
    const isize first_key = first_query + net->num_key_heads * key_dim;
    convolve(keys, net, chain, first_key, key_dim);
    set_lengths(keys, count, key_dim, 1);
    if (pass) {
        convolve(queries, net, chain, first_query, key_dim);
        set_lengths(queries, count, key_dim, 1 / __builtin_sqrtf(key_dim));
    } else {
        advance_history(net, chain, first_query, key_dim);
        advance_history(net, chain, first_key, key_dim);
    }

    const isize group = net->num_value_heads / net->num_key_heads;
    for (isize head = key_head * group; head < (key_head + 1) * group; head++) {
        /* Strips cut across the rows of S, which the processor would not prefetch well. */
        for (isize i = 0; i < size; i += 16) __builtin_prefetch(state + head * size + i, 0, 2);
        const isize first_value = 2 * net->num_key_heads * key_dim + head * value_dim;
        convolve(values, net, chain, first_value, value_dim);
        for (isize i = 0; i < count; i++) {
            struct delta_token *token = tokens + i;
            *token = (struct delta_token){queries + i * key_dim, keys + i * key_dim,
                                          values + i * value_dim};
            set_decay_and_rate(token, net, channels_of(net, chain, i) + net->num_channels, head);
            if (!pass) continue;
            token->out = pass->out + ((start + i) * net->num_value_heads + head) * value_dim;
            token->query_dot_key = dot(token->query, token->key, key_dim);
        }
        run_delta_rule(state + head * size, work, tokens, count, key_dim, value_dim, !pass);
        if (!pass) advance_history(net, chain, first_value, value_dim);
        for (isize i = 0; pass && i < count; i++) {
            const float *z = pass->qkvz + (start + i) * pass->qkvz_stride + net->num_channels;
            normalize(tokens[i].out, tokens[i].out, pass->norm, value_dim, pass->eps);
            gate_all(tokens[i].out, z + head * value_dim, tokens[i].out, value_dim, SILU);
        }
    }
}

static void keep_inputs(const void *shared, isize token) {
    const struct delta_net *job = shared;
    const struct recurrence *net = &job->net;
    float *inputs = net->inputs + token * input_width(net);
    copy(inputs, job->qkvz + token * job->qkvz_stride, net->num_channels);
    copy(inputs + net->num_channels, job->ba + token * job->ba_stride, 2 * net->num_value_heads);
}

static void delta_net_task(const void *shared, isize task) {
    const struct delta_net *job = shared;
    const struct recurrence *net = &job->net;
    const isize request = task / net->num_key_heads;
    const isize count = net->ragged.query_starts[request + 1] - net->ragged.query_starts[request];
    if (count) run_key_head(net, job, request, task % net->num_key_heads, count);
}

static void delta_net(const struct delta_net *job) {
    const struct recurrence *net = &job->net;
    for_each_row(keep_inputs, job, count_tokens(&net->ragged), input_width(net));
    pool_run(delta_net_task, job, net->ragged.num_requests * net->num_key_heads);
}

static void commit_task(const void *shared, isize task) {
    const struct commit_delta_net *job = shared;
    const struct recurrence *net = &job->net;
    const isize request = task / net->num_key_heads;
    const isize count = net->ragged.query_starts[request + 1] - net->ragged.query_starts[request];
    const isize num_kept = min(count, job->num_kept[request]);
    if (num_kept) run_key_head(net, NULL, request, task % net->num_key_heads, num_kept);
}

static void commit_delta_net(const struct commit_delta_net *job) {
    pool_run(commit_task, job, job->net.ragged.num_requests * job->net.num_key_heads);
}
