/* The delta rule's recurrence for one value head. The columns of S are independent, so a strip of
 * them stays in the L1 cache while all of a request's tokens pass. One sweep over the strip both
 * applies a token's update and reads what the next token needs:
 *
 *     u = rate * (v - decay * kS)      out = decay * qS + (q . k) u      S = decay * S + outer(k, u)
 *
 * Each value goes through the same operations in any sweep, so prompts, drafts and commits agree
 * bit for bit with decoding token by token. */
#pragma once

#include "vector.h"

#define STRIP_VECTORS 4

/* One token's inputs to a head. */
struct delta_token {
    const float *query, *key, *value;
    float *out; /* NULL in a commit */
    float decay, rate, query_dot_key;
};

/* Some columns of S. */
struct strip {
    float *rows;
    isize stride;
};

struct readings {
    vec by_key[STRIP_VECTORS], by_query[STRIP_VECTORS];
};

enum sweep_step { UPDATE = 1, READ_BY_KEY = 2, READ_BY_QUERY = 4 };

/* Writes `from`, updated by `token`, to `to`, and reads the result for `next`. `steps` says which
 * of these happen. It and `num_vectors` are constants once inlined. */
INLINE struct readings sweep(int steps, struct strip to, struct strip from,
                             const struct delta_token *token, const vec *u,
                             const struct delta_token *next, isize key_dim, isize left,
                             int num_vectors) {
    struct readings sums = {0};
    const struct delta_token writer = *token, reader = *next;
    for (isize i = 0; i < key_dim; i++) {
        const vec written_key = splat(writer.key[i]), key = splat(reader.key[i]);
        const vec query = splat(steps & READ_BY_QUERY ? reader.query[i] : 0);
        UNROLL for (int j = 0; j < num_vectors; j++) {
            vec s = load_upto(from.rows + i * from.stride + j * LANES, left);
            if (steps & UPDATE) {
                s = multiply_add(written_key, u[j], s * writer.decay);
                store_upto(to.rows + i * to.stride + j * LANES, s, left);
            }
            if (steps & READ_BY_KEY) sums.by_key[j] = multiply_add(key, s, sums.by_key[j]);
            if (steps & READ_BY_QUERY) sums.by_query[j] = multiply_add(query, s, sums.by_query[j]);
        }
    }
    return sums;
}

INLINE void run_strip(struct strip state, struct strip work, const struct delta_token *tokens,
                      isize count, isize key_dim, isize column, isize left, int num_vectors,
                      int is_commit) {
    const int read = is_commit ? READ_BY_KEY : READ_BY_KEY | READ_BY_QUERY;
    struct strip from = state;
    struct readings sums = sweep(read, from, from, tokens, NULL, tokens, key_dim, left, num_vectors);
    for (const struct delta_token *token = tokens;; token++, from = work) {
        vec u[STRIP_VECTORS];
        UNROLL for (int j = 0; j < num_vectors; j++) {
            const isize at = column + j * LANES;
            const vec value = load_upto(token->value + at, left);
            u[j] = token->rate * (value - token->decay * sums.by_key[j]);
            const vec out = token->decay * sums.by_query[j] + token->query_dot_key * u[j];
            if (!is_commit) store_upto(token->out + at, out, left);
        }
        if (token == tokens + count - 1) {
            if (is_commit) sweep(UPDATE, state, from, token, u, token, key_dim, left, num_vectors);
            return;
        }
        sums = sweep(UPDATE | read, work, from, token, u, token + 1, key_dim, left, num_vectors);
    }
}

/* A commit advances `state` [key_dim, value_dim], and a pass writes the tokens' outputs instead.
 * `work` has room for a strip. */
INLINE void run_delta_rule(float *state, float *work, const struct delta_token *tokens, isize count,
                           isize key_dim, isize value_dim, int is_commit) {
    const struct strip copy = {work, STRIP_VECTORS * LANES};
    isize at = 0;
    for (; at + STRIP_VECTORS * LANES <= value_dim; at += STRIP_VECTORS * LANES)
        run_strip((struct strip){state + at, value_dim}, copy, tokens, count, key_dim, at, LANES,
                  STRIP_VECTORS, is_commit);
    for (; at < value_dim; at += LANES)
        run_strip((struct strip){state + at, value_dim}, copy, tokens, count, key_dim, at,
                  value_dim - at, 1, is_commit);
}
