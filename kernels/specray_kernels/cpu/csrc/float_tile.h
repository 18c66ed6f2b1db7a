/* A tile of a product with float weights. Every output is one running sum over the inputs in order,
 * whatever tile computes it: that is what makes a row's result independent of the batch. */
#pragma once
#include "product.h"

#define PARTS (PANEL / LANES) /* vectors in a line of a panel */
#define PREFETCH_BYTES 4096

typedef vec tile_sums[TILE_PANELS][TILE_ROWS][PARTS];

/* A bfloat16 is the top half of a float32. With eight lanes, a shift and a mask are the quickest
 * way to widen a line, into its even and its odd outputs. */
INLINE void load_line(vec parts[PARTS], const char *line, int format) {
    UNROLL for (int part = 0; part < PARTS; part++)
        if (format == FLOAT32) parts[part] = load(line + part * sizeof(vec));
        else if (format == FLOAT16) parts[part] = widen_float16(line + part * sizeof(vec) / 2);
#if PARTS == 2
        else parts[part] = (vec)(part ? (uvec)load(line) & 0xffff0000 : (uvec)load(line) << 16);
#else
        else parts[part] = widen_bfloat16(line);
#endif
}

INLINE void store_line(const struct product *job, isize row, isize panel, const vec parts[PARTS],
                       int format) {
    UNROLL for (int part = 0; part < PARTS; part++) {
        const isize column = panel * PANEL + part * LANES;
        vec v = parts[part];
#if PARTS == 2
        const vec a = parts[0], b = parts[1];
        if (format == BFLOAT16)
            v = part ? (vec){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]}
                     : (vec){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
#endif
        store_upto(job->out + row * job->out_stride + column, v, job->matrix.num_outputs - column);
    }
}

INLINE void add_products(vec sums[PARTS], vec input, const vec weights[PARTS]) {
    UNROLL for (int part = 0; part < PARTS; part++)
        sums[part] = multiply_add(input, weights[part], sums[part]);
}

/* `format`, `num_rows` and `num_panels` are constants once inlined, so the sums are registers. */
INLINE void multiply_floats(const struct product *job, isize first_row, isize first_panel,
                            int format, int num_rows, int num_panels) {
    const isize depth = job->matrix.num_inputs, panel_bytes = depth * line_bytes(format);
    const float *x = job->x + first_row * job->x_stride;
    const char *line = job->matrix.panels + first_panel * panel_bytes;
    tile_sums sums = {0};
    _Pragma("GCC unroll 2") for (isize i = 0; i < depth; i++, line += line_bytes(format)) {
        UNROLL for (int panel = 0; panel < num_panels; panel++) {
            vec weights[PARTS];
            __builtin_prefetch(line + panel * panel_bytes + PREFETCH_BYTES);
            load_line(weights, line + panel * panel_bytes, format);
            UNROLL for (int row = 0; row < num_rows; row++)
                add_products(sums[panel][row], splat(x[row * job->x_stride + i]), weights);
        }
    }
    UNROLL for (int panel = 0; panel < num_panels; panel++)
        UNROLL for (int row = 0; row < num_rows; row++)
            store_line(job, first_row + row, first_panel + panel, sums[panel][row], format);
}
