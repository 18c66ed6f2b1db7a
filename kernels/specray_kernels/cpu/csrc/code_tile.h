/* A tile of a product with quantized weights, and staged inputs. Each group's sum is scaled and
 * added to the output in order, so the result is the same in any tile. */
#pragma once
#include "float_tile.h"
#include "staging.h"

#define HEADER_BYTES (PANEL * 4)

#define FOR_EACH_SUM                                        \
    UNROLL for (int panel = 0; panel < num_panels; panel++) \
        UNROLL for (int part = 0; part < PARTS; part++)     \
            UNROLL for (int row = 0; row < num_rows; row++)

typedef int16_t fp8_line __attribute__((vector_size(2 * PANEL)));

INLINE isize group_bytes(const struct linear *job) {
    return HEADER_BYTES + job->group_size * PANEL * code_bits(job->format) / 8;
}

INLINE vec to_float(ivec integers) { return __builtin_convertvector(integers, vec); }

/* A line has the codes of two inputs for each output. */
INLINE void add_fp8_group(tile_sums totals, const float *x, isize size, const char *header,
                          isize panel_bytes, int num_rows, int num_panels) {
    tile_sums sums = {0};
    const char *line = header + HEADER_BYTES;
    for (const float *end = x + size; x < end; x += 2, line += 2 * PANEL)
        UNROLL for (int panel = 0; panel < num_panels; panel++) {
            __builtin_prefetch(line + panel * panel_bytes + PREFETCH_BYTES);
            UNROLL for (int i = 0; i < 2; i++) {
                /* Sign, exponent and fraction go to their places in a float16. */
                fp8_line bits;
                __builtin_memcpy(&bits, line + panel * panel_bytes, sizeof bits);
                bits = (i ? bits : bits << 8) >> 1 & (int16_t)0xbf80;
                vec weights[PARTS];
                load_line(weights, (const char *)&bits, FLOAT16);
                UNROLL for (int row = 0; row < num_rows; row++)
                    add_products(sums[panel][row], splat(x[row * size + i]), weights);
            }
        }
    FOR_EACH_SUM {
        vec scales = load(header + panel * panel_bytes + part * sizeof(vec));
        totals[panel][row][part] =
            multiply_add(scales, sums[panel][row][part], totals[panel][row][part]);
    }
}

/* A line has 32 bits of codes for each output. An int32 sum holds up to MAX_GROUP_SIZE inputs. */
INLINE void add_integer_group(tile_sums totals, const float *x, isize size, const char *header,
                              isize panel_bytes, int format, int num_rows, int num_panels) {
    const int bits = code_bits(format), per_line = 16 / bits;
#define LEVELS(row) ((const struct levels *)(x + (row) * (2 + size / 2)))
    ivec sums[TILE_PANELS][TILE_ROWS][PARTS] = {0};
    const char *line = header + HEADER_BYTES;
    for (isize pair = 0; pair < size / 2; pair += per_line, line += 4 * PANEL)
        UNROLL for (int panel = 0; panel < num_panels; panel++) {
            __builtin_prefetch(line + panel * panel_bytes + PREFETCH_BYTES);
            UNROLL for (int i = 0; i < per_line; i++) {
                uhalves codes[PARTS];
                UNROLL for (int part = 0; part < PARTS; part++) {
                    codes[part] = (uhalves)load(line + panel * panel_bytes + part * sizeof(vec));
                    codes[part] >>= i * bits;
                    if (i < per_line - 1) codes[part] &= (uint16_t)((1 << bits) - 1);
                }
                UNROLL for (int row = 0; row < num_rows; row++) {
                    ivec inputs = (ivec){0} + LEVELS(row)->pairs[pair + i];
                    UNROLL for (int part = 0; part < PARTS; part++)
                        sums[panel][row][part] =
                            add_pair_products(inputs, (ivec)codes[part], sums[panel][row][part]);
                }
            }
        }
    FOR_EACH_SUM {
        ivec headers = (ivec)load(header + panel * panel_bytes + part * sizeof(vec));
        vec centred = multiply_add(to_float(headers & 255), splat(LEVELS(row)->negated_sum),
                                   to_float(sums[panel][row][part]));
        totals[panel][row][part] = multiply_add((vec)(headers & -256) * LEVELS(row)->scale, centred,
                                                totals[panel][row][part]);
    }
#undef LEVELS
}

INLINE void multiply_codes(const struct linear *job, isize first_row, isize first_panel, int format,
                           int num_rows, int num_panels) {
    const isize size = job->group_size, width = staged_group_width(job), step = group_bytes(job);
    const isize panel_bytes = count_groups(job) * step;
    const float *x = job->x + first_row * width;
    const char *group = job->panels + first_panel * panel_bytes;
    tile_sums totals = {0};
    for (const char *end = group + panel_bytes; group < end; group += step) {
        UNROLL for (int panel = 0; panel < num_panels; panel++)
            __builtin_prefetch(group + panel * panel_bytes + PREFETCH_BYTES);
        if (format == FP8) add_fp8_group(totals, x, size, group, panel_bytes, num_rows, num_panels);
        else add_integer_group(totals, x, size, group, panel_bytes, format, num_rows, num_panels);
        x += job->num_rows * width;
    }
    UNROLL for (int panel = 0; panel < num_panels; panel++)
        UNROLL for (int row = 0; row < num_rows; row++)
            store_line(job, first_row + row, first_panel + panel, totals[panel][row], format);
}
