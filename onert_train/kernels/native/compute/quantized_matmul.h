/* Matrix products with int8 or int4 weights (weight-only quantization), which are unpacked a block at a
 * time. quantized_weights.py defines the result.
 *
 * Both operands are converted to int16, and the input is quantized dynamically per row. An int8
 * input would not do: one large value in a row of a language model's gradient would round all the
 * others to zero. A "step" is the real value of one int16 unit.
 *
 * A Chunk is one thread's part of a kernel call. Panels are a product's right operand, copied
 * into strips of a few columns for the microkernel. */

enum {
    BLOCK_MULTIPLE = 32,     /* row lengths and block sizes are multiples of this */
    MAX_REQUANTIZED = 2048,  /* a row with several scales is requantized to one, with values up to this */
    QUANTIZED_COLUMNS = 192, /* output columns in a block */
    MAX_UNPACKED_ROWS = 4,   /* the most input rows for which packing is skipped */
};

/* Returns whether the weights are int8 with one scale per row, and so need no requantization. */
INLINE int is_per_row_int8(const QuantizedMatmulParams *args) {
    return args->bits == 8 && args->block_size == args->columns;
}

/* Returns the step of a weight row once it is unpacked to int16. */
INLINE float weight_step(const QuantizedMatmulParams *args, Index row) {
    if (is_per_row_int8(args)) return args->scales[row];
    const Index blocks = fast_div(args->columns, args->block_size);
    Vector largest = SPLAT(1e-30f);
    FOR_EACH_VECTOR(i, blocks) {
        largest = MAX(largest, load(args->scales + row * blocks + i, remaining));
    }
    return max_lane(largest) * (1 << (args->bits - 1)) / MAX_REQUANTIZED;
}

INLINE Vector as_floats(IntVector x) { return __builtin_convertvector(x, Vector); }

/* Widens LANES small integers to 32 bits each. This loop compiles to one instruction, and a vector cast
 * to several. */
#define WIDEN(src) \
    ({ \
        IntVector wide; \
        for (int lane = 0; lane < LANES; lane++) wide[lane] = (src)[lane]; \
        wide; \
    })

/* Unpacks some columns of a weight row to int16 multiples of `step`. */
INLINE void unpack_row(const QuantizedMatmulParams *args, Index row, Range columns, float step,
                       Int16 *dst) {
    const int8_t *quantized =
        (const int8_t *)args->weights + (row * args->columns + columns.start) * args->bits / 8;
    if (is_per_row_int8(args)) {
        for (Index i = 0; i < length(columns); i += BLOCK_MULTIPLE) {
            INDEPENDENT for (int j = 0; j < BLOCK_MULTIPLE; j++) dst[i + j] = quantized[i + j];
        }
        return;
    }
    const float *scale = args->scales + fast_div(row * args->columns + columns.start, args->block_size);
    const float inverse = 1 / step;
    for (Index i = 0, index_in_block = fast_mod(columns.start, args->block_size); i < length(columns);
         i += 2 * LANES, index_in_block += 2 * LANES) {
        if (index_in_block == args->block_size) {
            scale++;
            index_in_block = 0;
        }
        IntVector pairs;
        if (args->bits == 4) {
            pairs = WIDEN(quantized + i / 2);
        } else {
            for (int lane = 0; lane < LANES; lane++) {
                pairs[lane] = quantized[i + 2 * lane + 1] * 256 + (uint8_t)quantized[i + 2 * lane];
            }
        }
        const int unused_bits = 32 - args->bits;
        const Vector first = as_floats((IntVector)((UintVector)pairs << unused_bits) >> unused_bits);
        const Vector second = as_floats(pairs >> args->bits);
        const float factor = *scale * inverse;
        VECTOR_AT(dst + i) = round_to_pairs(first * factor, second * factor);
    }
}

/* Prefetches part of a weight row. Rows are short and far apart, so the hardware prefetcher misses them. */
INLINE void prefetch_row(const QuantizedMatmulParams *args, Index row, Range columns) {
    const uintptr_t first =
        (uintptr_t)args->weights + (row * args->columns + columns.start) * args->bits / 8;
    for (Index i = 0; i < length(columns) * args->bits / 8 + 63; i += 64) {
        __builtin_prefetch((const void *)(first + i));
    }
}

/* Prefetches the fraction `part` / `total` of the next weight block into L2, while the current one is
 * multiplied. */
INLINE void prefetch_block(const QuantizedMatmulParams *args, Range inner, Range columns, Range part,
                           Index total) {
    const Range weight_rows = args->transpose ? columns : inner;
    const Range weight_columns = args->transpose ? inner : columns;
    const Index bytes = length(weight_columns) * args->bits / 8 + 63;
    for (Index row = length(weight_rows) * part.start / total;
         row < length(weight_rows) * part.stop / total; row++) {
        const uintptr_t first =
            (uintptr_t)args->weights +
            ((weight_rows.start + row) * args->columns + weight_columns.start) * args->bits / 8;
        for (Index i = 0; i < bytes; i += 64) __builtin_prefetch((const void *)(first + i), 0, 2);
    }
}

/* Quantizes `x * factors` to int16 and returns the step; `factors` may be NULL. The step is large enough
 * that a dot product with any weights fits 32 bits. */
INLINE float quantize_input(const QuantizedMatmulParams *args, const float *x, const float *factors,
                            Index count, Int16 *dst) {
#define VALUE (factors ? load(x + i, remaining) * load(factors + i, remaining) : load(x + i, remaining))
    Vector largest = SPLAT(1e-30f);
    Vector sum = SPLAT(0);
    FOR_EACH_VECTOR(i, count) {
        largest = MAX(largest, ABS(VALUE));
        sum += ABS(VALUE);
    }
    const float int16_step = max_lane(largest) / 32767;
    const float no_overflow_step =
        sum_lanes(sum) * ((is_per_row_int8(args) ? 128 : MAX_REQUANTIZED) / 2e9f);
    const float step = int16_step > no_overflow_step ? int16_step : no_overflow_step;
    const float inverse = 1 / step; /* NaN stays NaN */
    FOR_EACH_VECTOR(i, count) store_as_int16(dst + i, VALUE * inverse);
    return step;
#undef VALUE
}

/* Unpacks a block of `w.T` into panels of int16 pairs. `steps` has one entry for each of `columns`. */
static Panels pack_transposed_weights(const QuantizedMatmulParams *args, Range inner, Range columns,
                                      const float *steps, float *buffer) {
    const Index pairs = length(inner) / 2;
    const Index width = panel_width(length(columns));
    float rows[LANES * QUANTIZED_DEPTH / 2];
    FOR_EACH_BLOCK(panel, columns, width) {
        FOR_EACH_BLOCK(block, panel, LANES) {
            for (Index i = 0, row = block.start; i < LANES; i++, row++) {
                prefetch_row(args, row + 8, inner);
                if (row < block.stop) {
                    unpack_row(args, row, inner, steps[row - columns.start], (Int16 *)(rows + i * pairs));
                } else {
                    zero_floats(rows + i * pairs, pairs);
                }
            }
            float *dst = buffer + (panel.start - columns.start) * pairs + block.start - panel.start;
            copy_matrix((Matrix){rows, 1, pairs}, pairs, LANES, dst, round_up(length(panel), LANES));
        }
    }
    return (Panels){buffer, pairs, length(columns), width};
}

/* Unpacks a block of `w` into panels, pairing the int16 of two consecutive rows. `steps` has one entry
 * for each of `inner`. */
static Panels pack_weights(const QuantizedMatmulParams *args, Range inner, Range columns,
                           const float *steps, float *buffer) {
    const Index pairs = ceil_div(length(inner), 2);
    const Index width = panel_width(length(columns));
    for (Index k = 0; k < pairs; k++) {
        uint16_t __attribute__((may_alias)) row_pair[2][QUANTIZED_COLUMNS];
        for (Index i = 0, row = inner.start + 2 * k; i < 2; i++, row++) {
            prefetch_row(args, row + 16, columns);
            if (row < inner.stop) {
                unpack_row(args, row, columns, steps[row - inner.start], (Int16 *)row_pair[i]);
            } else {
                memset(row_pair[i], 0, sizeof row_pair[i]);
            }
        }
        FOR_EACH_BLOCK(panel, ((Range){0, length(columns)}), width) {
            FOR_EACH_VECTOR(i, length(panel)) {
                const IntVector first = WIDEN(row_pair[0] + panel.start + i);
                const IntVector second = WIDEN(row_pair[1] + panel.start + i);
                VECTOR_AT(buffer + panel.start * pairs + k * length(panel) + i) =
                    (Vector)((UintVector)first | (UintVector)second << 16);
            }
        }
    }
    return (Panels){buffer, pairs, length(columns), width};
}

/* Computes the given output columns with the int16 microkernel. Without `transpose`, the weights' steps
 * lie along the summed axis, so they are folded into the input. */
static void multiply_int16(const QuantizedMatmulParams *args, const Gemm *gemm, Range columns,
                           Chunk chunk) {
    const Index depth = even_block_size(gemm->k, QUANTIZED_DEPTH, BLOCK_MULTIPLE);
    const Index row_stride = depth / 2 | CACHE_LINE;
    float *quantized = take_scratch(&chunk, QUANTIZED_ROWS * (QUANTIZED_DEPTH / 2 + CACHE_LINE));
    float *buffer = take_scratch(&chunk, QUANTIZED_COLUMNS * QUANTIZED_DEPTH / 2);
    float row_steps[QUANTIZED_ROWS], column_steps[QUANTIZED_COLUMNS], inner_steps[QUANTIZED_DEPTH];
    FOR_EACH_BLOCK(rows, ((Range){0, args->m}), even_block_size(args->m, QUANTIZED_ROWS, 1)) {
        FOR_EACH_BLOCK(inner, ((Range){0, gemm->k}), depth) {
            if (!args->transpose) {
                for (Index k = 0; k < length(inner); k++) {
                    inner_steps[k] = weight_step(args, inner.start + k);
                }
            }
            for (Index r = 0; r < length(rows); r++) {
                const float *x = args->x + (rows.start + r) * gemm->k + inner.start;
                Int16 *dst = (Int16 *)(quantized + r * row_stride);
                row_steps[r] = args->transpose ? quantize_input(args, x, NULL, length(inner), dst)
                                               : quantize_input(args, x, inner_steps, length(inner), dst);
            }
            FOR_EACH_BLOCK(block, columns, QUANTIZED_COLUMNS) {
                for (Index i = 0; i < length(block); i++) {
                    column_steps[i] = args->transpose ? weight_step(args, block.start + i) : 1;
                }
                Panels b = args->transpose
                               ? pack_transposed_weights(args, inner, block, column_steps, buffer)
                               : pack_weights(args, inner, block, inner_steps, buffer);
                Output target = partial_output(gemm, inner, block.start);
                /* The block after this one, to prefetch while this one is multiplied. */
                const int wraps = block.stop == columns.stop;
                const Index start = wraps ? columns.start : block.stop;
                const Range next = {start, min_index(start + QUANTIZED_COLUMNS, columns.stop)};
                const Range next_inner =
                    wraps ? (Range){inner.stop, min_index(inner.stop + depth, gemm->k)} : inner;
                FOR_EACH_BLOCK(tile_rows, ((Range){0, length(rows)}), MR) {
                    FOR_EACH_BLOCK(panel, ((Range){0, length(block)}), b.width) {
                        const Index done =
                            tile_rows.start * length(block) + length(tile_rows) * panel.start;
                        const Range progress = {done, done + length(tile_rows) * length(panel)};
                        if (length(next_inner)) {
                            prefetch_block(args, next_inner, next, progress, length(rows) * length(block));
                        }
                        Panels one_panel = {b.data + panel.start * b.depth, b.depth, length(panel),
                                            b.width};
                        one_panel.scales = column_steps + panel.start;
                        one_panel.row_scales = row_steps + tile_rows.start;
                        target.channel = block.start + panel.start;
                        target.offset = (rows.start + tile_rows.start) * target.row_stride + target.channel;
                        multiply_panels(length(tile_rows),
                                        (Matrix){quantized + tile_rows.start * row_stride, row_stride, 1},
                                        &one_panel, &target);
                    }
                }
            }
        }
    }
}

/* Computes `x @ w.T` as dot products. For a token or two, panels would take longer to pack than to use. */
static void multiply_few_rows(const QuantizedMatmulParams *args, const Gemm *gemm, Range columns) {
    float x[MAX_UNPACKED_ROWS][QUANTIZED_DEPTH / 2], w[QUANTIZED_DEPTH / 2], steps[MAX_UNPACKED_ROWS],
        sums[MAX_UNPACKED_ROWS][QUANTIZED_DEPTH];
    FOR_EACH_BLOCK(block, columns, QUANTIZED_DEPTH) {
        FOR_EACH_BLOCK(inner, ((Range){0, gemm->k}),
                        even_block_size(gemm->k, QUANTIZED_DEPTH, BLOCK_MULTIPLE)) {
            for (Index r = 0; r < args->m; r++) {
                steps[r] = quantize_input(args, args->x + r * gemm->k + inner.start, NULL, length(inner),
                                          (Int16 *)x[r]);
            }
            for (Index n = block.start; n < block.stop; n++) {
                const float step = weight_step(args, n);
                prefetch_row(args, n + 4, inner);
                unpack_row(args, n, inner, step, (Int16 *)w);
                for (Index r = 0; r < args->m; r++) {
                    IntVector sum = {0};
                    FOR_EACH_VECTOR(i, length(inner) / 2) {
                        sum =
                            accumulate_int16_pairs(INT16_PAIRS, VECTOR_AT(x[r] + i), VECTOR_AT(w + i), sum);
                    }
                    sums[r][n - block.start] = sum_lanes(as_floats(sum)) * step * steps[r];
                }
            }
            const Output target = partial_output(gemm, inner, 0);
            for (Index r = 0; r < args->m; r++) {
                store_row(sums[r], length(block), &target, r, block.start);
            }
        }
    }
}

/* Kernel: product with quantized weights. Threads split the output columns. */
static void quantized_matmul(const void *params, Chunk chunk) {
    const QuantizedMatmulParams *args = params;
    const Index n = args->transpose ? args->rows : args->columns;
    const Index k = args->transpose ? args->columns : args->rows;
    const Gemm gemm = {args->m, n, k, .target = {args->y, .row_stride = n, .epilogue = args->epilogue}};
    const Range columns = chunk_range(chunk, n, BLOCK_MULTIPLE);
    if (!length(columns)) return;
    if (args->transpose && args->m <= MAX_UNPACKED_ROWS) {
        multiply_few_rows(args, &gemm, columns);
    } else {
        multiply_int16(args, &gemm, columns, chunk);
    }
}
