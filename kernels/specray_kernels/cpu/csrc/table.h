/* The arguments of the ops on the request table. table.py describes the fields. */
#pragma once

#include "kernels.h"

#define MAX_DRAFT_NODES 63

struct penalties {
    float presence, frequency, repetition;
};

struct table {
    int32_t *token_ids, *num_tokens, *num_computed;
    const int32_t *draft_ids, *parents, *block_ids;
    const float *temperature;
    const uint64_t *seeds;
    const struct penalties *penalties;
    int32_t *counts;
    isize num_groups, num_rows, max_blocks, block_size, max_tokens, vocab_size;
};

struct batch {
    const int32_t *rows, *offsets, *query_starts, *logit_starts;
    int32_t *token_ids, *positions;
    int64_t *ancestors;
    int32_t *slots, *parent_slots, *context_lens, *block_starts, *logit_tokens, *logit_owners;
    float *temperature;
    uint64_t *keys;
    isize num_requests, num_tokens, num_logit_rows;
};

struct gather {
    struct table table;
    struct batch batch;
};

struct accept {
    struct table table;
    struct batch batch;
    int32_t *committed, *num_kept, *sources; /* the fields of an Acceptance */
    const int32_t *sampled;
    isize num_sampled;
};

struct set_nodes {
    int32_t *draft_ids;
    const int32_t *owners, *ids;
    isize num_rows, width, node;
};

struct penalize {
    struct table table;
    struct batch batch;
    float *logits;
    isize width, first_id;
};

static inline int has_penalties(const struct table *table, isize row) {
    const struct penalties penalties = table->penalties[row];
    return penalties.presence != 0 || penalties.frequency != 0 || penalties.repetition != 1;
}

void gather_batch(const struct gather *);
void accept_batch(const struct accept *);
void set_draft_nodes(const struct set_nodes *);
