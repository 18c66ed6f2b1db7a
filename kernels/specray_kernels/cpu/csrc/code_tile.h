/* A tile of a product with quantized weights, and staged inputs. Each group's sum is scaled and
 * added to the output in order, so the result is the same in any tile. */
#pragma once
#include "float_tile.h"
#include "staging.h"

#define FOR_EACH_SUM                                        \
    UNROLL for (int panel = 0; panel < num_panels; panel++) \
        UNROLL for (int part = 0; part < PARTS; part++)     \
            UNROLL for (int row = 0; row < num_rows; row++)

typedef uint8_t e4m3_line __attribute__((vector_size(PANEL)));
typedef int16_t fp8_line __attribute__((vector_size(2 * PANEL)));

INLINE vec to_float(ivec integers) { return __builtin_convertvector(integers, vec); }

/* A line has the codes of two inputs for each output. */
INLINE void add_fp8_group(tile_sums totals, const float *x, isize size, const char *header,
                          isize panel_bytes, int num_rows, int num_panels) {
    tile_sums sums = {0};
    const char *line = header + header_bytes(FP8);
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

/* Code i of each 16 bits of a line, as an int16. */
INLINE ivec unpack_codes(const char *from, int i, int format) {
    uhalves codes = (uhalves)load(from);
    int bits = code_bits(format);
    if (is_fp4(format)) { /* two of the four codes are decoded at once, each into a byte */
        codes = (uhalves)decode_fp4((uvec)(codes >> i % 2 * 4 & 0x0f0f));
        i /= 2, bits = 8;
    }
    codes >>= i * bits;
    return (ivec)((i + 1) * bits < 16 ? codes & (uint16_t)((1 << bits) - 1) : codes);
}

INLINE vec load_scales(const char *header, int part, int format) {
    if (format == MXFP4) return (vec)(widen_bytes(header + part * LANES) << 23);
    if (format != NVFP4) return (vec)((ivec)load(header + part * sizeof(vec)) & -256);
    /* An E4M3 scale has no sign. Its exponent and fraction go to their places in a float16. */
    e4m3_line bytes;
    __builtin_memcpy(&bytes, header, sizeof bytes);
    const fp8_line halves = __builtin_convertvector(bytes, fp8_line) << 7;
    return widen_float16((const char *)&halves + part * sizeof(vec) / 2);
}

INLINE vec load_zeros(const char *header, int part, int format) {
    if (is_fp4(format)) return splat(FP4_ZERO);
    return to_float((ivec)load(header + part * sizeof(vec)) & 255);
}

/* A line has 32 bits of codes for each output. An int32 sum holds up to MAX_GROUP_SIZE inputs. */
INLINE void add_integer_group(tile_sums totals, const float *x, isize size, const char *header,
                              isize panel_bytes, int format, int num_rows, int num_panels) {
    const int per_line = 16 / code_bits(format);
#define LEVELS(row) ((const struct levels *)(x + (row) * (2 + size / 2)))
    ivec sums[TILE_PANELS][TILE_ROWS][PARTS] = {0};
    const char *line = header + header_bytes(format);
    for (isize pair = 0; pair < size / 2; pair += per_line, line += 4 * PANEL)
        UNROLL for (int panel = 0; panel < num_panels; panel++) {
            __builtin_prefetch(line + panel * panel_bytes + PREFETCH_BYTES);
            UNROLL for (int i = 0; i < per_line; i++) {
                ivec codes[PARTS];
                UNROLL for (int part = 0; part < PARTS; part++)
                    codes[part] =
                        unpack_codes(line + panel * panel_bytes + part * sizeof(vec), i, format);
                UNROLL for (int row = 0; row < num_rows; row++) {
                    ivec inputs = (ivec){0} + LEVELS(row)->pairs[pair + i];
                    UNROLL for (int part = 0; part < PARTS; part++)
                        sums[panel][row][part] =
                            add_pair_products(inputs, codes[part], sums[panel][row][part]);
                }
            }
        }
    FOR_EACH_SUM {
        const vec zeros = load_zeros(header + panel * panel_bytes, part, format);
        const vec scales = load_scales(header + panel * panel_bytes, part, format);
        const vec centred =
            multiply_add(zeros, splat(LEVELS(row)->negated_sum), to_float(sums[panel][row][part]));
        totals[panel][row][part] =
            multiply_add(scales * LEVELS(row)->scale, centred, totals[panel][row][part]);
    }
#undef LEVELS
}

INLINE void multiply_codes(const struct product *job, isize first_row, isize first_panel,
                           int format, int num_rows, int num_panels) {
    const struct matrix *matrix = &job->matrix;
    const isize size = matrix->group_size, width = staged_group_width(matrix);
    const isize step = group_bytes(matrix), panel_bytes = count_groups(matrix) * step;
    const float *x = job->x + first_row * width;
    const char *group = matrix->panels + first_panel * panel_bytes;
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
