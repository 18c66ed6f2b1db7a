/* Prepares the inputs of a product with quantized weights, group by group. */
#pragma once
#include "pool.h"
#include "vector.h"

INLINE int code_bits(int format) { return format == INT4 ? 4 : 8; }

INLINE isize count_groups(const struct linear *job) {
    return ceil_div(job->num_unused + job->num_inputs, job->group_size);
}

/* For integer weights, a group's inputs are rounded to 16 bits, which integer instructions multiply
 * twice as fast as floats. The error is 2^-16 of the group's largest input. */
struct __attribute__((may_alias)) levels {
    float scale, negated_sum;
    int32_t pairs[]; /* two int16 each: the inputs whose codes lie 16 bits apart in a line */
};

/* The size of one staged group, in floats. For fp8, inputs are only padded to whole groups. */
INLINE isize staged_group_width(const struct linear *job) {
    return job->format == FP8 ? job->group_size : 2 + job->group_size / 2;
}

INLINE void round_group(struct levels *levels, const float *x, isize size, int format) {
    vec tops = splat(1e-30f);
    for (isize i = 0; i < size; i += LANES) {
        vec sizes = (vec)((ivec)load(x + i) & INT32_MAX);
        tops = where(sizes > tops, sizes, tops);
    }
    const float top = largest((const float *)&tops, LANES);
    const vec rounder = splat(0x1.8p23f); /* adding it leaves an integer in the low bits */
    vec sums = splat(0);
    for (isize i = 0; i < size; i += LANES) {
        vec shifted = load(x + i) * (INT16_MAX / top) + rounder;
        const int apart = 16 / code_bits(format);
        UNROLL for (int pair = 0; pair < LANES / 2; pair++) {
            const int first = pair + pair / apart * apart;
            levels->pairs[i / 2 + pair] =
                ((uvec)shifted)[first + apart] << 16 | (((uvec)shifted)[first] & 0xffff);
        }
        sums += shifted - rounder;
    }
    levels->scale = top / INT16_MAX;
    levels->negated_sum = -sum(sums) / (format == INT4 ? 16 : 1); /* int4 zeros are sixteenths */
}

/* [num_groups, num_rows, staged_group_width], so that a tile's rows lie together. */
static const float *stage_inputs(const struct linear *job) {
    const isize size = job->group_size, width = staged_group_width(job);
    float *staged = pool_scratch(count_groups(job) * job->num_rows * width), *next = staged;
    for (isize first = -job->num_unused; first < job->num_inputs; first += size)
        for (isize row = 0; row < job->num_rows; row++, next += width) {
            const float *x = job->x + row * job->num_inputs + first;
            float padded[MAX_GROUP_SIZE];
            if (first < 0 || first + size > job->num_inputs) {
                for (isize i = 0; i < size; i++)
                    padded[i] = first + i >= 0 && first + i < job->num_inputs ? x[i] : 0;
                x = padded;
            }
            if (job->format == FP8) __builtin_memcpy(next, x, size * sizeof(float));
            else if (job->format == INT4) round_group((struct levels *)next, x, size, INT4);
            else round_group((struct levels *)next, x, size, INT8);
        }
    return staged;
}
