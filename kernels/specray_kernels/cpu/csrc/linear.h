/* The matrix product. Weights are widened in registers, so a step reads each one once, at its
 * stored size. Every output is one running sum over the inputs in order, whatever tile computes
 * it: that is what makes a row's result independent of the batch. */
#pragma once

#include "pool.h"
#include "vector.h"

#define PANEL 16
#define TILE_ROWS 6 /* 12 sums, 2 weights, 1 input and 1 mask fill AVX2's 16 registers */
#define TILE_PANELS 2
#define PREFETCH_BYTES 2048
#define TASK_BYTES (256 << 10) /* weights that stay in the L2 cache while all rows pass */

INLINE isize line_bytes(int format) { return PANEL * (format == FLOAT32 ? 4 : 2); }

/* A bfloat16 is the top half of a float32, so a shift and a mask widen a line, into its even and
 * its odd outputs. The other formats give the first and the last eight. */
INLINE void load_line(vec pair[2], const char *line, int format) {
    if (format == BFLOAT16) {
        uvec bits = (uvec)load(line);
        pair[0] = (vec)(bits << 16);
        pair[1] = (vec)(bits & 0xffff0000);
    } else {
        pair[0] = format == FLOAT16 ? widen_float16(line) : load(line);
        pair[1] = format == FLOAT16 ? widen_float16(line + 16) : load(line + 32);
    }
}

INLINE void store_line(float *out, vec a, vec b, int format, isize left) {
    int mixed = format == BFLOAT16;
    store_upto(out, mixed ? (vec){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]} : a, left);
    store_upto(out + LANES, mixed ? (vec){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]} : b,
               left - LANES);
}

/* `format`, `num_rows` and `num_panels` are constants once inlined, so the sums are registers. */
INLINE void multiply_tile(const struct linear *job, isize first_row, isize first_panel, int format,
                          int num_rows, int num_panels) {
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
    UNROLL for (int panel = 0; panel < num_panels; panel++) {
        isize column = (first_panel + panel) * PANEL;
        UNROLL for (int row = 0; row < num_rows; row++)
            store_line(job->out + (first_row + row) * job->num_outputs + column,
                       sums[panel][row][0], sums[panel][row][1], format, job->num_outputs - column);
    }
}

INLINE void multiply_rows(const struct linear *job, isize first_row, isize panel, isize end,
                          int format, int num_rows) {
    /* Few rows are too few independent sums to keep the multipliers busy. */
    if (num_rows <= 2)
        for (; panel + TILE_PANELS <= end; panel += TILE_PANELS)
            multiply_tile(job, first_row, panel, format, num_rows, TILE_PANELS);
    for (; panel < end; panel++) multiply_tile(job, first_row, panel, format, num_rows, 1);
}

INLINE void multiply_panels(const struct linear *job, isize first, isize end, int format) {
    isize row = 0;
    for (isize tiles = ceil_div(job->num_rows, TILE_ROWS); tiles; tiles--) {
        isize num_rows = ceil_div(job->num_rows - row, tiles);
        switch (num_rows) {
        case 1: multiply_rows(job, row, first, end, format, 1); break;
        case 2: multiply_rows(job, row, first, end, format, 2); break;
        case 3: multiply_rows(job, row, first, end, format, 3); break;
        case 4: multiply_rows(job, row, first, end, format, 4); break;
        case 5: multiply_rows(job, row, first, end, format, 5); break;
        default: multiply_rows(job, row, first, end, format, 6);
        }
        row += num_rows;
    }
}

struct linear_split {
    const struct linear *job;
    isize num_panels, num_tasks;
};

static void linear_task(const void *shared, isize task) {
    const struct linear_split *split = shared;
    isize first = split->num_panels * task / split->num_tasks;
    isize end = split->num_panels * (task + 1) / split->num_tasks;
    switch (split->job->format) {
    case BFLOAT16: multiply_panels(split->job, first, end, BFLOAT16); break;
    case FLOAT16: multiply_panels(split->job, first, end, FLOAT16); break;
    default: multiply_panels(split->job, first, end, FLOAT32);
    }
}

static void linear(const struct linear *job) {
    isize num_panels = ceil_div(job->num_outputs, PANEL);
    isize num_bytes = num_panels * job->num_inputs * line_bytes(job->format);
    /* A single tile of rows reads each weight once, and long runs suit the prefetcher. */
    isize task_bytes = job->num_rows <= TILE_ROWS ? 4 * TASK_BYTES : TASK_BYTES;
    isize num_tasks = ceil_div(num_bytes, task_bytes * pool_size()) * pool_size();
    if (num_bytes * job->num_rows < TASK_BYTES / 4) num_tasks = 1;
    struct linear_split split = {job, num_panels, min(num_tasks, num_panels)};
    pool_run(linear_task, &split, split.num_tasks);
}
