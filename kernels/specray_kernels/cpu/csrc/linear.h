/* Matrix products, cut into tiles and tasks. Weights are widened in registers, so a step reads
 * each one once, at its stored size. */
#pragma once
#include "code_tile.h"
#include "float_tile.h"
#include "pool.h"

#define TASK_BYTES (256 << 10) /* weights that stay in the L2 cache while all rows pass */

INLINE void multiply_rows(const struct product *job, isize row, isize panel, isize end, int format,
                          int num_rows) {
    /* Independent sums keep the multipliers busy, so take as many as fit in the registers. */
    const int num_panels = num_rows <= 2 || PARTS == 1 ? TILE_PANELS : 1;
    for (; panel < end; panel += num_panels)
        if (format >= FP8) multiply_codes(job, row, panel, format, num_rows, num_panels);
        else multiply_floats(job, row, panel, format, num_rows, num_panels);
}

INLINE void multiply_panels(const struct product *job, isize first, isize end, int format) {
    isize row = 0;
    for (isize tiles = ceil_div(job->num_rows, TILE_ROWS); tiles; tiles--) {
        isize num_rows = ceil_div(job->num_rows - row, tiles);
#define CASE(n) if (n <= TILE_ROWS && num_rows == n) multiply_rows(job, row, first, end, format, n)
        CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); CASE(7); CASE(8);
#undef CASE
        row += num_rows;
    }
}

static void apply_factors_and_bias(const struct product *job, isize first, isize end) {
    const struct matrix *matrix = &job->matrix;
    for (isize row = 0; row < job->num_rows; row++) {
        float *restrict out = job->out + row * job->out_stride;
        if (matrix->factors) for (isize i = first; i < end; i++) out[i] *= matrix->factors[i];
        if (matrix->bias) for (isize i = first; i < end; i++) out[i] += matrix->bias[i];
    }
}

struct split {
    const struct product *products;
    isize num_parts; /* each product's tasks */
};

static void multiply_task(const void *shared, isize task) {
    const struct split *split = shared;
    const struct product *job = split->products + task / split->num_parts;
    const isize num_strips = count_strips(&job->matrix), part = task % split->num_parts;
    const isize first = num_strips * part / split->num_parts * TILE_PANELS;
    const isize end = num_strips * (part + 1) / split->num_parts * TILE_PANELS;
    switch (job->matrix.format) {
#define CASE(format) case format: multiply_panels(job, first, end, format); break
        CASE(FLOAT32); CASE(BFLOAT16); CASE(FLOAT16);
        CASE(FP8); CASE(INT8); CASE(INT4); CASE(NVFP4); CASE(MXFP4);
#undef CASE
    }
    apply_factors_and_bias(job, first * PANEL, min(end * PANEL, job->matrix.num_outputs));
}

/* Runs products whose matrices are of one stack, all in one round of the pool. */
static void multiply(struct product *products, isize count) {
    const struct matrix *matrix = &products->matrix;
    if (matrix->format >= FP8) stage_all(products, count);
    isize most_rows = 0;
    for (isize i = 0; i < count; i++) most_rows = max(most_rows, products[i].num_rows);
    const isize num_bytes = count * matrix_bytes(matrix);
    /* A single tile of rows reuses no weights, so its tasks are longer, which helps prefetching. */
    const isize task_bytes = most_rows <= TILE_ROWS ? 4 * TASK_BYTES : TASK_BYTES;
    const isize num_tasks = ceil_div(num_bytes, task_bytes * pool_size()) * pool_size();
    const struct split split = {products, min(ceil_div(num_tasks, count), count_strips(matrix))};
    if (num_bytes * most_rows >= TASK_BYTES / 4)
        pool_run(multiply_task, &split, count * split.num_parts);
    else for (isize i = 0; i < count; i++) multiply_task(&(struct split){products, 1}, i);
}

static void linear(const struct linear *job) {
    const isize width = job->matrix.num_outputs;
    struct product products[job->num_heads];
    for (isize head = 0; head < job->num_heads; head++)
        products[head] = (struct product){
            one_of(&job->matrix, head), job->out + head * width, job->x + head * job->head_stride,
            job->num_rows, .out_stride = job->num_heads * width, .x_stride = job->row_stride};
    multiply(products, job->num_heads);
}
