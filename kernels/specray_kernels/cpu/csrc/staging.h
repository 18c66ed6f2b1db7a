/* Prepares the inputs of a product with quantized weights, group by group. */
#pragma once
#include "pool.h"
#include "product.h"

/* Except for fp8, a group's inputs are rounded to 16 bits, which integer instructions multiply
 * twice as fast as floats. The error is 2^-16 of the group's largest input. */
struct __attribute__((may_alias)) levels {
    float scale, negated_sum;
    int32_t pairs[]; /* two int16 each: the inputs whose codes lie 16 bits apart in a line */
};

/* The size of one staged group, in floats. For fp8, inputs are only padded to whole groups. */
INLINE isize staged_group_width(const struct matrix *matrix) {
    return matrix->format == FP8 ? matrix->group_size : 2 + matrix->group_size / 2;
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
    /* FP4_LEVELS are doubled, and widening an E4M3 scale divides it by 256. */
    levels->scale = top / INT16_MAX * (format == NVFP4 ? 128 : format == MXFP4 ? 0.5f : 1);
    levels->negated_sum = -sum(sums) / (format == INT4 ? 16 : 1); /* int4 zeros are sixteenths */
}

/* [num_groups, num_rows, staged_group_width], so that a tile's rows lie together. */
static void stage_inputs(float *staged, const struct product *job) {
    const struct matrix *matrix = &job->matrix;
    const isize size = matrix->group_size, width = staged_group_width(matrix);
    const int32_t *order = matrix->input_order;
    for (isize first = -matrix->num_unused; first < matrix->num_inputs; first += size)
        for (isize row = 0; row < job->num_rows; row++, staged += width) {
            const float *inputs = job->x + row * job->x_stride, *x = inputs + first;
            float gathered[MAX_GROUP_SIZE];
            if (order || first < 0 || first + size > matrix->num_inputs) {
                for (isize i = first; i < first + size; i++)
                    gathered[i - first] =
                        i >= 0 && i < matrix->num_inputs ? inputs[order ? order[i] : i] : 0;
                x = gathered;
            }
            struct levels *levels = (struct levels *)staged;
            switch (matrix->format) {
            case FP8: copy(staged, x, size); break;
            case INT8: round_group(levels, x, size, INT8); break;
            case INT4: round_group(levels, x, size, INT4); break;
            case NVFP4: round_group(levels, x, size, NVFP4); break;
            default: round_group(levels, x, size, MXFP4);
            }
        }
}

/* Replaces each product's inputs by their staged form, in the calling thread's scratch. */
static void stage_all(struct product *products, isize count) {
    const isize row_floats = count_groups(&products->matrix) * staged_group_width(&products->matrix);
    isize num_rows = 0;
    for (isize i = 0; i < count; i++) num_rows += products[i].num_rows;
    float *staged = pool_scratch(num_rows * row_floats);
    for (struct product *job = products; job < products + count; job++) {
        stage_inputs(staged, job);
        job->x = staged;
        staged += job->num_rows * row_floats;
    }
}
