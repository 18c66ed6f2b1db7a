/* One matrix product, and the sizes of its weights as panels.py lays them out. */
#pragma once
#include "vector.h"

#define PANEL 16
#define TILE_PANELS 2 /* at most; a matrix has a multiple of it */

struct product {
    struct matrix matrix;
    float *out;
    const float *x; /* for codes, it is replaced by its staged form */
    isize num_rows, out_stride, x_stride;
};

INLINE int is_fp4(int format) { return format == NVFP4 || format == MXFP4; }
INLINE int code_bits(int format) { return format == INT4 || is_fp4(format) ? 4 : 8; }
INLINE isize line_bytes(int format) { return PANEL * (format == FLOAT32 ? 4 : 2); }
INLINE isize header_bytes(int format) { return PANEL * (is_fp4(format) ? 1 : 4); }

INLINE isize count_groups(const struct matrix *matrix) {
    return ceil_div(matrix->num_unused + matrix->num_inputs, matrix->group_size);
}

INLINE isize group_bytes(const struct matrix *matrix) {
    const int format = matrix->format;
    return header_bytes(format) + matrix->group_size * PANEL * code_bits(format) / 8;
}

/* A strip has TILE_PANELS panels. */
INLINE isize count_strips(const struct matrix *matrix) {
    return ceil_div(matrix->num_outputs, TILE_PANELS * PANEL);
}

INLINE isize matrix_bytes(const struct matrix *matrix) {
    const isize panel_bytes = matrix->format >= FP8
                                  ? count_groups(matrix) * group_bytes(matrix)
                                  : matrix->num_inputs * line_bytes(matrix->format);
    return count_strips(matrix) * TILE_PANELS * panel_bytes;
}

INLINE struct matrix one_of(const struct matrix *stack, isize index) {
    struct matrix matrix = *stack;
    matrix.panels += index * matrix_bytes(stack);
    if (matrix.bias) matrix.bias += index * matrix.num_outputs;
    if (matrix.factors) matrix.factors += index * matrix.num_outputs;
    return matrix;
}
