/* The kernels' arguments. interface.py says what each op computes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t isize;

enum format { FLOAT32, BFLOAT16, FLOAT16, /* codes: */ FP8, INT8, INT4 };

#define MAX_GROUP_SIZE 256

struct linear {
    float *out;         /* [num_rows, num_outputs] */
    const float *x;     /* [num_rows, num_inputs] */
    const char *panels; /* as panels.py lays them out */
    int format;
    isize num_rows, num_outputs, num_inputs;
    isize group_size, num_unused; /* of codes */
};

struct add_rms_norm {
    float *out;
    const float *x;
    float *residual;
    const float *weight;
    float eps;
    isize num_rows, width;
};

struct silu_mul {
    float *out;
    const float *gate_up;
    isize num_rows, width;
};

struct layer {
    float *qkv;   /* [tokens, num_heads + 2 * num_kv_heads, head_dim] */
    float *cache; /* [2, num_blocks, num_kv_heads, block_size, head_dim] */
    isize num_heads, num_kv_heads, head_dim, num_blocks, block_size;
};

struct rope_store {
    struct layer layer;
    const float *cos_sin, *qk_norm;
    float eps;
    const int32_t *positions, *slots;
    isize num_rows;
};

struct attention {
    struct layer layer;
    float *out;
    const int32_t *positions, *query_starts, *context_lens, *block_starts, *block_ids;
    const int64_t *ancestors;
    isize num_requests, window, first_position;
};

struct truncate {
    float *logits;
    const float *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    isize num_rows, width;
};

struct sample {
    float *scores;
    int32_t *ids;
    const float *logits, *temperature;
    const uint64_t *keys;
    isize num_rows, width, first_id;
};

struct rank {
    float *scores; /* [num_rows, count] */
    int32_t *ids;
    const float *logits, *temperature;
    const uint64_t *keys;
    isize num_rows, width, count;
};

struct penalize; /* in table.h */

/* One instruction set's build of every kernel. */
struct kernels {
    void (*linear)(const struct linear *);
    void (*add_rms_norm)(const struct add_rms_norm *);
    void (*silu_mul)(const struct silu_mul *);
    void (*rope_store)(const struct rope_store *);
    void (*attention)(const struct attention *);
    void (*truncate)(const struct truncate *);
    void (*sample)(const struct sample *);
    void (*rank)(const struct rank *);
    void (*penalize)(const struct penalize *);
};

extern const struct kernels portable_kernels;
#ifdef __x86_64__
extern const struct kernels avx2_kernels;
void avx512_linear(const struct linear *);
#endif
