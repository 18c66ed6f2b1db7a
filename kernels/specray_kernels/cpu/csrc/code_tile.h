/* A tile of a product with quantized weights. Inputs stay in float32.
 *
 * A line has 16 bits for each output of a panel: the codes of two or four inputs. An integer code is
 * masked where it lies, without a shift, and its input has been divided to make up for that. A
 * group adds scale * (sum of code * input - zero * sum of inputs) to an output, in any tile alike. */
#pragma once
#include "float_tile.h"
#include "pool.h"

#define HEADER_BYTES (PANEL * 4)

typedef int16_t halves __attribute__((vector_size(32)));

INLINE int code_bits(int format) { return format == INT4 ? 4 : 8; }
INLINE int codes_per_line(int format) { return 16 / code_bits(format); }

INLINE isize count_groups(const struct linear *job) {
    return ceil_div(job->num_unused + job->num_inputs, job->group_size);
}

INLINE isize group_bytes(const struct linear *job, int format) {
    return HEADER_BYTES + job->group_size / codes_per_line(format) * line_bytes(format);
}

/* A staged row: the inputs, padded to whole groups and divided, then minus each group's sum. */
INLINE isize staged_width(const struct linear *job) {
    return count_groups(job) * (job->group_size + 1);
}

static const float *stage_inputs(const struct linear *job) {
    const isize num_groups = count_groups(job), size = job->group_size, width = staged_width(job);
    vec factors = splat(1);
    for (int lane = 0; lane < LANES && job->format != FP8; lane++)
        factors[lane] /= 1 << lane % codes_per_line(job->format) * code_bits(job->format);
    float *staged = pool_scratch(job->num_rows * width);
    for (isize row = 0; row < job->num_rows; row++) {
        float *x = staged + row * width;
        __builtin_memset(x, 0, size * sizeof(float));
        __builtin_memset(x + (num_groups - 1) * size, 0, size * sizeof(float));
        __builtin_memcpy(x + job->num_unused, job->x + row * job->num_inputs,
                         job->num_inputs * sizeof(float));
        for (isize group = 0; group < num_groups; group++) {
            vec total = splat(0);
            for (float *at = x + group * size; at < x + (group + 1) * size; at += LANES) {
                total += load(at);
                store(at, load(at) * factors);
            }
            x[num_groups * size + group] = -sum(total);
        }
    }
    return staged;
}

INLINE vec to_float(ivec integers) { return __builtin_convertvector(integers, vec); }

INLINE void load_codes(vec pair[2], const char *line, int index, int format) {
    if (format == FP8) { /* sign, exponent and fraction go to their places in a float16 */
        halves bits = (halves)load(line);
        bits = (index ? bits : bits << 8) >> 1 & (int16_t)0xbf80;
        load_line(pair, (const char *)&bits, FLOAT16);
    } else {
        const int32_t mask = ((1 << code_bits(format)) - 1) << index * code_bits(format);
        pair[0] = to_float((ivec)load(line) & mask);
        pair[1] = to_float((ivec)((uvec)load(line) >> 16) & mask);
    }
}

/* As multiply_floats, but `job->x` is staged. */
INLINE void multiply_codes(const struct linear *job, isize first_row, isize first_panel, int format,
                           int num_rows, int num_panels) {
    const isize num_groups = count_groups(job), width = staged_width(job);
    const isize panel_bytes = num_groups * group_bytes(job, format);
    const float *x = job->x + first_row * width, *negated_sums = x + num_groups * job->group_size;
    const char *line = job->panels + first_panel * panel_bytes;
    vec totals[TILE_PANELS][TILE_ROWS][2] = {0};
#define FOR_EACH_SUM                                          \
    UNROLL for (int panel = 0; panel < num_panels; panel++)   \
        UNROLL for (int half = 0; half < 2; half++)           \
            UNROLL for (int row = 0; row < num_rows; row++)
#define HEADER ((ivec)load(headers + panel * panel_bytes + half * sizeof(vec)))
    for (isize group = 0; group < num_groups; group++) {
        const char *headers = line, *end = line + group_bytes(job, format);
        vec sums[TILE_PANELS][TILE_ROWS][2];
        UNROLL for (int panel = 0; panel < num_panels; panel++)
            __builtin_prefetch(headers + panel * panel_bytes + PREFETCH_BYTES);
        FOR_EACH_SUM sums[panel][row][half] =
            format == FP8 ? splat(0) : to_float(HEADER & 255) * negated_sums[row * width + group];
        for (line += HEADER_BYTES; line < end; line += line_bytes(format)) {
            UNROLL for (int panel = 0; panel < num_panels; panel++) {
                __builtin_prefetch(line + panel * panel_bytes + PREFETCH_BYTES);
                UNROLL for (int index = 0; index < codes_per_line(format); index++) {
                    vec codes[2];
                    load_codes(codes, line + panel * panel_bytes, index, format);
                    UNROLL for (int row = 0; row < num_rows; row++) {
                        vec input = splat(x[row * width + index]);
                        sums[panel][row][0] = multiply_add(input, codes[0], sums[panel][row][0]);
                        sums[panel][row][1] = multiply_add(input, codes[1], sums[panel][row][1]);
                    }
                }
            }
            x += codes_per_line(format);
        }
        FOR_EACH_SUM totals[panel][row][half] =
            multiply_add((vec)(format == FP8 ? HEADER : HEADER & -256), sums[panel][row][half],
                         totals[panel][row][half]);
    }
#undef HEADER
#undef FOR_EACH_SUM
    UNROLL for (int panel = 0; panel < num_panels; panel++)
        UNROLL for (int row = 0; row < num_rows; row++)
            store_line(job, first_row + row, first_panel + panel, totals[panel][row][0],
                       totals[panel][row][1], format);
}
