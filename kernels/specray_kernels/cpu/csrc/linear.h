/* The matrix product, cut into tiles and tasks. Weights are widened in registers, so a step reads
 * each one once, at its stored size. */
#pragma once
#include "code_tile.h"
#include "float_tile.h"
#include "pool.h"

#define TASK_BYTES (256 << 10) /* weights that stay in the L2 cache while all rows pass */

INLINE void multiply_tile(const struct linear *job, isize row, isize panel, int format,
                          int num_rows, int num_panels) {
    if (format >= FP8) multiply_codes(job, row, panel, format, num_rows, num_panels);
    else multiply_floats(job, row, panel, format, num_rows, num_panels);
}

INLINE void multiply_rows(const struct linear *job, isize row, isize panel, isize end, int format,
                          int num_rows) {
    /* Few rows are too few independent sums to keep the multipliers busy. */
    const int most = num_rows > 2 ? 1 : num_rows == 1 && format == INT4 ? TILE_PANELS : 2;
    for (; most > 1 && panel + most <= end; panel += most)
        multiply_tile(job, row, panel, format, num_rows, most);
    for (; panel < end; panel++) multiply_tile(job, row, panel, format, num_rows, 1);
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
    struct linear job;
    isize num_panels, num_tasks;
};

static void linear_task(const void *shared, isize task) {
    const struct linear_split *split = shared;
    const struct linear *job = &split->job;
    const isize unit = job->num_rows > 2 ? 1 : TILE_PANELS; /* tiles are not to be cut */
    const isize num_units = ceil_div(split->num_panels, unit);
    isize first = num_units * task / split->num_tasks * unit;
    isize end = min(num_units * (task + 1) / split->num_tasks * unit, split->num_panels);
    switch (job->format) {
    case BFLOAT16: multiply_panels(job, first, end, BFLOAT16); break;
    case FLOAT16: multiply_panels(job, first, end, FLOAT16); break;
    case FP8: multiply_panels(job, first, end, FP8); break;
    case INT8: multiply_panels(job, first, end, INT8); break;
    case INT4: multiply_panels(job, first, end, INT4); break;
    default: multiply_panels(job, first, end, FLOAT32);
    }
}

static void linear(const struct linear *job) {
    struct linear_split split = {*job, ceil_div(job->num_outputs, PANEL)};
    isize panel_bytes = job->num_inputs * line_bytes(job->format);
    if (job->format >= FP8) {
        split.job.x = stage_inputs(job);
        panel_bytes = count_groups(job) * group_bytes(job, job->format);
    }
    isize num_bytes = split.num_panels * panel_bytes;
    /* A single tile of rows reads each weight once, and long runs suit the prefetcher. */
    isize task_bytes = job->num_rows <= TILE_ROWS ? 4 * TASK_BYTES : TASK_BYTES;
    isize num_tasks = ceil_div(num_bytes, task_bytes * pool_size()) * pool_size();
    if (num_bytes * job->num_rows < TASK_BYTES / 4) num_tasks = 1;
    split.num_tasks = min(num_tasks, split.num_panels);
    pool_run(linear_task, &split, split.num_tasks);
}
