/* The matrix product, cut into tiles and tasks. Weights are widened in registers, so a step reads
 * each one once, at its stored size. */
#pragma once
#include "code_tile.h"
#include "float_tile.h"
#include "pool.h"

#define TASK_BYTES (256 << 10) /* weights that stay in the L2 cache while all rows pass */

INLINE void multiply_rows(const struct linear *job, isize row, isize panel, isize end, int format,
                          int num_rows) {
    /* Independent sums keep the multipliers busy, so take as many as fit in the registers. */
    const int num_panels = num_rows <= 2 || PARTS == 1 ? TILE_PANELS : 1;
    for (; panel < end; panel += num_panels)
        if (format >= FP8) multiply_codes(job, row, panel, format, num_rows, num_panels);
        else multiply_floats(job, row, panel, format, num_rows, num_panels);
}

INLINE void multiply_panels(const struct linear *job, isize first, isize end, int format) {
    isize row = 0;
    for (isize tiles = ceil_div(job->num_rows, TILE_ROWS); tiles; tiles--) {
        isize num_rows = ceil_div(job->num_rows - row, tiles);
#define CASE(n) if (n <= TILE_ROWS && num_rows == n) multiply_rows(job, row, first, end, format, n)
        CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); CASE(7); CASE(8);
#undef CASE
        row += num_rows;
    }
}

struct linear_split {
    struct linear job;
    isize num_strips, num_tasks; /* a strip has TILE_PANELS panels */
};

static void linear_task(const void *shared, isize task) {
    const struct linear_split *split = shared;
    const struct linear *job = &split->job;
    isize first = split->num_strips * task / split->num_tasks * TILE_PANELS;
    isize end = split->num_strips * (task + 1) / split->num_tasks * TILE_PANELS;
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
    struct linear_split split = {*job, ceil_div(job->num_outputs, TILE_PANELS * PANEL)};
    isize panel_bytes = job->num_inputs * line_bytes(job->format);
    if (job->format >= FP8) {
        split.job.x = stage_inputs(job);
        panel_bytes = count_groups(job) * group_bytes(job);
    }
    isize num_bytes = split.num_strips * TILE_PANELS * panel_bytes;
    /* A single tile of rows reuses no weights, so its tasks are longer, which helps prefetching. */
    isize task_bytes = job->num_rows <= TILE_ROWS ? 4 * TASK_BYTES : TASK_BYTES;
    isize num_tasks = ceil_div(num_bytes, task_bytes * pool_size()) * pool_size();
    if (num_bytes * job->num_rows < TASK_BYTES / 4) num_tasks = 1;
    split.num_tasks = min(num_tasks, split.num_strips);
    pool_run(linear_task, &split, split.num_tasks);
}
