/* Gathers a pass's inputs from the request table, and advances the table after the pass. Both
 * touch a few integers for each token, so they use neither vectors nor threads. */
#include "table.h"

#include "noise.h"

struct entry {
    int32_t token_id, position;
    int64_t ancestors;
    isize parent; /* the entry one position earlier */
};

static struct entry describe_entry(const struct table *table, isize row, isize index) {
    const isize num_tokens = table->num_tokens[row], node = index - num_tokens;
    if (node < 0) {
        int32_t token_id = table->token_ids[row * table->max_tokens + index];
        return (struct entry){token_id, index, 0, index ? index - 1 : 0};
    }
    const int32_t *parents = table->parents + row * MAX_DRAFT_NODES;
    struct entry entry = {table->draft_ids[row * MAX_DRAFT_NODES + node], num_tokens - 1, 0,
                          num_tokens + parents[node]};
    for (isize ancestor = node; ancestor >= 0; ancestor = parents[ancestor]) {
        entry.ancestors |= INT64_C(1) << ancestor;
        entry.position++;
    }
    return entry;
}

static int32_t find_slot(const struct table *table, isize group, isize row, uint32_t index) {
    const int32_t *blocks = table->block_ids + (group * table->num_rows + row) * table->max_blocks;
    const uint32_t size = table->block_size; /* a 32-bit division is quicker */
    return blocks[index / size] * size + index % size;
}

static void gather_request(const struct table *table, const struct batch *batch, isize request) {
    const isize row = batch->rows[request], end = batch->query_starts[request + 1];
    isize token = batch->query_starts[request];
    batch->context_lens[request] = batch->block_starts[request] = 0;
    if (token == end) return;

    isize index = table->num_computed[row] + batch->offsets[request];
    for (; token < end; token++, index++) {
        const struct entry entry = describe_entry(table, row, index);
        batch->token_ids[token] = entry.token_id;
        batch->positions[token] = entry.position;
        batch->ancestors[token] = entry.ancestors;
        for (isize group = 0; group < table->num_groups; group++) {
            const isize cell = group * batch->num_tokens + token;
            batch->slots[cell] = find_slot(table, group, row, index);
            batch->parent_slots[cell] = find_slot(table, group, row, entry.parent);
        }
        const isize logit_row = batch->logit_starts[request + 1] - (end - token);
        if (logit_row < batch->logit_starts[request]) continue;
        batch->logit_tokens[logit_row] = token;
        batch->logit_owners[logit_row] = row;
        batch->temperature[logit_row] = table->temperature[row];
        batch->keys[logit_row] = random_bits(table->seeds[row], entry.position + 1);
    }
    batch->context_lens[request] = index;
    batch->block_starts[request] = row * table->max_blocks;
}

void gather_batch(const struct gather *job) {
    const struct batch *batch = &job->batch;
    const isize num_requests = batch->num_requests;
    for (isize request = 0; request < num_requests; request++)
        gather_request(&job->table, batch, request);

    for (isize token = batch->query_starts[num_requests]; token < batch->num_tokens; token++) {
        batch->token_ids[token] = batch->positions[token] = batch->ancestors[token] = 0;
        for (isize group = 0; group < job->table.num_groups; group++) {
            const isize cell = group * batch->num_tokens + token;
            batch->slots[cell] = batch->parent_slots[cell] = -1;
        }
    }
    for (isize i = batch->logit_starts[num_requests]; i < batch->num_logit_rows; i++) {
        batch->logit_tokens[i] = batch->logit_owners[i] = 0;
        batch->temperature[i] = 0;
        batch->keys[i] = 0;
    }
}

static void commit(const struct table *table, isize row, int32_t token_id) {
    table->token_ids[row * table->max_tokens + table->num_tokens[row]++] = token_id;
    if (has_penalties(table, row)) table->counts[row * table->vocab_size + token_id] += 2;
}

static void accept_draft(const struct accept *job, isize request, isize num_nodes) {
    const struct table *table = &job->table;
    const isize row = job->batch.rows[request];
    const int32_t *draft_ids = table->draft_ids + row * MAX_DRAFT_NODES;
    const int32_t *parents = table->parents + row * MAX_DRAFT_NODES;
    /* Those of node 0. Node -1, the last committed token, comes just before it. */
    const isize first_row = job->batch.logit_starts[request + 1] - num_nodes;
    const isize first_token = job->batch.query_starts[request + 1] - num_nodes;

    for (isize node = -1, depth = -1; node < num_nodes; depth++) {
        const int32_t token_id = job->sampled[first_row + node];
        commit(table, row, token_id);
        job->committed[first_row + node] = token_id;
        job->sources[first_token + depth] = first_token + node;
        const isize parent = node++; /* children come after their parent */
        while (node < num_nodes && (parents[node] != parent || draft_ids[node] != token_id)) node++;
    }
}

void accept_batch(const struct accept *job) {
    const struct table *table = &job->table;
    const struct batch *batch = &job->batch;
    for (isize i = 0; i < job->num_sampled; i++) job->committed[i] = -1;
    for (isize token = 0; token < batch->num_tokens; token++) job->sources[token] = token;

    for (isize request = 0; request < batch->num_requests; request++) {
        const isize row = batch->rows[request];
        const isize count = batch->query_starts[request + 1] - batch->query_starts[request];
        job->num_kept[request] = 0;
        if (!count) continue;
        isize end = table->num_computed[row] + count;
        if (end >= table->num_tokens[row]) {
            accept_draft(job, request, end - table->num_tokens[row]);
            end = table->num_tokens[row] - 1;
        }
        job->num_kept[request] = end - table->num_computed[row];
        table->num_computed[row] = end;
    }
}

void set_draft_nodes(const struct set_nodes *job) {
    for (isize row = 0; row < job->num_rows; row++)
        job->draft_ids[job->owners[row] * MAX_DRAFT_NODES + job->node] = job->ids[row * job->width];
}
