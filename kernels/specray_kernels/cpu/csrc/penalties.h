/* Presence, frequency and repetition penalties. */
#pragma once

#include "pool.h"
#include "table.h"
#include "vector.h"

/* `stored` is as in the table's `counts`. */
INLINE vec apply_penalties(vec logits, ivec stored, struct penalties penalties) {
    const vec counts = __builtin_convertvector(stored >> 1, vec);
    const vec repeated =
        where(logits > 0, logits / penalties.repetition, logits * penalties.repetition);
    return where(stored > 0, repeated, logits) - penalties.frequency * counts -
           penalties.presence * where(stored > 1, splat(1), splat(0));
}

static void penalize_row(const void *shared, isize logit_row) {
    const struct penalize *job = shared;
    const struct table *table = &job->table;
    const isize row = job->batch.logit_owners[logit_row];
    if (!has_penalties(table, row)) return;
    const struct penalties penalties = table->penalties[row];
    const int32_t *counts = table->counts + row * table->vocab_size + job->first_id;
    float *logits = job->logits + logit_row * job->width;
    /* The last shard may be padded beyond the vocabulary. */
    const isize width = min(job->width, table->vocab_size - job->first_id);

    /* The table does not count the ancestors' tokens. Their logits are computed first, from the
     * original values, and written after the loop over the whole row. */
    isize columns[MAX_DRAFT_NODES], num_drafted = 0;
    float results[MAX_DRAFT_NODES];
    int64_t ancestors = job->batch.ancestors[job->batch.logit_tokens[logit_row]];
    for (; ancestors; ancestors &= ancestors - 1) {
        const isize node = row * MAX_DRAFT_NODES + __builtin_ctzll(ancestors);
        const isize column = table->draft_ids[node] - job->first_id;
        if (column < 0 || column >= width) continue;
        int32_t stored = counts[column] + 2;
        for (isize i = 0; i < num_drafted; i++) stored += 2 * (columns[i] == column);
        columns[num_drafted] = column;
        results[num_drafted++] =
            apply_penalties(splat(logits[column]), (ivec){0} + stored, penalties)[0];
    }
    for (isize i = 0; i < width; i += LANES) {
        const ivec stored = (ivec)load_upto((const float *)counts + i, width - i);
        const vec values = load_upto(logits + i, width - i);
        store_upto(logits + i, apply_penalties(values, stored, penalties), width - i);
    }
    /* In order, so that a token drafted twice ends with its full count. */
    for (isize i = 0; i < num_drafted; i++) logits[columns[i]] = results[i];
}

static void penalize(const struct penalize *job) {
    const isize num_rows = job->batch.logit_starts[job->batch.num_requests];
    isize num_penalized = 0;
    for (isize i = 0; i < num_rows; i++)
        num_penalized += has_penalties(&job->table, job->batch.logit_owners[i]);
    if (num_penalized) for_each_row(penalize_row, job, num_rows, job->width);
}
