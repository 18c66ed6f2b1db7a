/* A tile of a product with float weights. Every output is one running sum over the inputs in order,
 * whatever tile computes it: that is what makes a row's result independent of the batch. */
#pragma once
#include "vector.h"

#define PANEL 16
#define TILE_ROWS 6   /* 12 sums, 2 weights, 1 input and 1 mask fill AVX2's 16 registers */
#define TILE_PANELS 4 /* at most */
#define PREFETCH_BYTES 2048

INLINE isize line_bytes(int format) { return PANEL * (format == FLOAT32 ? 4 : 2); }

/* Masks widen these formats, into a line's even and its odd outputs. The others give the first and
 * the last eight. */
INLINE int is_interleaved(int format) { return format == BFLOAT16 || format >= INT8; }

INLINE void load_line(vec pair[2], const char *line, int format) {
    if (format == BFLOAT16) { /* the top half of a float32 */
        uvec bits = (uvec)load(line);
        pair[0] = (vec)(bits << 16);
        pair[1] = (vec)(bits & 0xffff0000);
    } else {
        pair[0] = format == FLOAT16 ? widen_float16(line) : load(line);
        pair[1] = format == FLOAT16 ? widen_float16(line + 16) : load(line + 32);
    }
}

INLINE void store_line(const struct linear *job, isize row, isize panel, vec a, vec b, int format) {
    float *out = job->out + row * job->num_outputs + panel * PANEL;
    const isize left = job->num_outputs - panel * PANEL;
    const int mixed = is_interleaved(format);
    store_upto(out, mixed ? (vec){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]} : a, left);
    store_upto(out + LANES, mixed ? (vec){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]} : b,
               left - LANES);
}

/* `format`, `num_rows` and `num_panels` are constants once inlined, so the sums are registers. */
INLINE void multiply_floats(const struct linear *job, isize first_row, isize first_panel,
                            int format, int num_rows, int num_panels) {
    const isize depth = job->num_inputs, panel_bytes = depth * line_bytes(format);
    const float *x = job->x + first_row * depth;
    const char *line = job->panels + first_panel * panel_bytes;
    vec sums[TILE_PANELS][TILE_ROWS][2] = {0};
    _Pragma("GCC unroll 2") for (isize i = 0; i < depth; i++, line += line_bytes(format)) {
        UNROLL for (int panel = 0; panel < num_panels; panel++) {
            vec weights[2];
            __builtin_prefetch(line + panel * panel_bytes + PREFETCH_BYTES);
            load_line(weights, line + panel * panel_bytes, format);
            UNROLL for (int row = 0; row < num_rows; row++) {
                vec input = splat(x[row * depth + i]);
                sums[panel][row][0] = multiply_add(input, weights[0], sums[panel][row][0]);
                sums[panel][row][1] = multiply_add(input, weights[1], sums[panel][row][1]);
            }
        }
    }
    UNROLL for (int panel = 0; panel < num_panels; panel++)
        UNROLL for (int row = 0; row < num_rows; row++)
            store_line(job, first_row + row, first_panel + panel, sums[panel][row][0],
                       sums[panel][row][1], format);
}
