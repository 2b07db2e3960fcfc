/* Cache-blocked matrix multiplication (GEMM) around the microkernel. BLAS is not used because it has no
 * fused epilogue, and spends much of its time packing when one side is as short as in a mobile network.
 *
 * `b` is packed, a block at a time, into panels that stay in the L2 cache. `a` is read in place, unless
 * it is transposed or virtual. `inner` is always a range along the summed axis, k.
 *
 * A virtual operand, such as im2col patches, is computed a block at a time by its `fetch`. The
 * microkernel computes MR rows by NR columns at once. A Chunk is one thread's part of a kernel
 * call. The epilogue adds a bias and a residual, rounds to the output's quantization step if it has
 * one, and applies a clamp such as ReLU or its gradient. */

/* The longest block along k, for a row-major and for a transposed `a`. */
enum { MAX_DEPTH = 384, MAX_TRANSPOSED_DEPTH = 192 };

/* The layout of an output whose rows are not evenly spaced, as in the input gradient of a strided
 * convolution. Each GEMM row is a pixel; pixels form lines, and lines form images. */
typedef struct {
    Index rows_per_line, lines_per_image, line_stride, image_stride;
} OutputGrid;

/* One product (m, k) @ (k, n). */
typedef struct {
    Index m, n, k;
    Operand a, b;
    Output target;
    OutputGrid grid;     /* all zero if the output rows are evenly spaced */
    const float *packed; /* all of `b` as panels, or NULL */
    /* For an integer product, the quantization scale of each column of `b`; else NULL. Each element of
     * `b` then holds two int16 values that are consecutive along k, and `k` counts those pairs. */
    const float *scales;
    float step;          /* with `scales`: the quantization step of `a` */
    Index features;      /* with `scales`: the floats in a row of `a` */
    int is_mixed;        /* whether both operands may be rounded to int16, if that saves time */
} Gemm;

typedef union {
    float value;
    int32_t bits;
} FloatBits;

/* Converts rows of `a`, whose values are whole multiples of `step`, to int16 in `buffer`. Adding 1.5 *
 * 2^23 leaves the integer in the low bits of the float. */
NOINLINE Matrix to_int16_pairs(Matrix a, Index rows, Index count, float step, float *buffer) {
    const float inverse = 1 / step;
    const Index pairs = ceil_div(count, 2);
    for (Index r = 0; r < rows; r++) {
        Int16 *quantized = (Int16 *)(buffer + r * pairs);
        quantized[2 * pairs - 1] = 0;
        INDEPENDENT for (Index i = 0; i < count; i++) {
            quantized[i] = (FloatBits){a.data[r * a.row_stride + i] * inverse + 0x1.8p23f}.bits;
        }
    }
    return (Matrix){buffer, pairs, 1};
}

/* Returns whether to copy a transposed `a` first. In place it takes one cache line per step along k, and
 * those lines evict each other. */
INLINE int should_pack_left(const Gemm *gemm, Index columns) {
    return !gemm->a.fetch && gemm->a.matrix.row_stride == 1 &&
           gemm->a.matrix.column_stride > 2 * CACHE_LINE && columns > NR;
}

/* Returns a block of `a` as the microkernel needs it: in place, or fetched, quantized or packed into
 * `buffer`. */
INLINE Matrix prepare_left_block(const Gemm *gemm, Range rows, Range inner, Index columns, float *buffer) {
    if (gemm->scales) {
        inner = (Range){2 * inner.start, min_index(2 * inner.stop, gemm->features)};
    }
    Matrix a = {buffer, round_up(length(inner), LANES), 1};
    if (gemm->a.fetch) {
        fetch_block(&gemm->a, rows, inner, buffer, a.row_stride);
    } else {
        a = submatrix(gemm->a.matrix, rows.start, inner.start);
    }
    if (gemm->scales) {
        return to_int16_pairs(a, length(rows), length(inner), gemm->step, buffer + A_BLOCK);
    }
    if (!should_pack_left(gemm, columns)) return a;
    if (length(rows) < 2 * MR) {
        copy_matrix(transposed(a), length(inner), length(rows), buffer, 2 * MR);
    } else {
        for (float *dst = buffer; dst < buffer + length(inner) * 2 * MR;
             dst += 2 * MR, a.data += a.column_stride) {
            __builtin_prefetch(a.data + 2 * CACHE_LINE - 1, 0, 2);
            UNROLL for (int i = 0; i < 2 * MR; i += LANES) {
                VECTOR_AT(dst + min_index(i, 2 * MR - LANES)) =
                    VECTOR_AT(a.data + min_index(i, 2 * MR - LANES));
            }
        }
    }
    return (Matrix){buffer, 1, 2 * MR};
}

/* Returns the output for one block along k. The output holds the partial sum between blocks, so only the
 * first block adds the bias and the addend, and only the last rounds and clamps. */
INLINE Output partial_output(const Gemm *gemm, Range inner, Index column) {
    Output target = gemm->target;
    target.channel += column;
    target.prefetch_offset = MR * target.row_stride;
    if (inner.start > 0) {
        target.epilogue.bias = NULL;
        target.epilogue.addend = target.out;
    }
    if (inner.stop < gemm->k) {
        target.epilogue =
            (Epilogue){target.epilogue.bias, target.epilogue.addend, NULL, -INFINITY, INFINITY};
    }
    return target;
}

/* Returns whether a product runs in mixed precision. In a small one, rounding the operands takes as long
 * as the integers save. The answer is the same for all chunks. */
INLINE int uses_mixed_precision(const Gemm *gemm) {
    return gemm->is_mixed && gemm->m >= MIN_MIXED_ROWS && gemm->n >= MIN_MIXED_COLUMNS &&
           gemm->k >= MIN_MIXED_DEPTH;
}

INLINE int has_transposed_left(const Gemm *gemm) {
    return !gemm->a.fetch && gemm->a.matrix.row_stride == 1 && gemm->a.matrix.column_stride > 1;
}

/* Rounds a block of `a` to int16 pairs in `buffer`, and writes the step of each row to `steps`. */
INLINE Matrix round_left_block(const Gemm *gemm, Range rows, Range inner, float *buffer, float *steps) {
    if (has_transposed_left(gemm)) {
        const Operand columns = {transposed(gemm->a.matrix)};
        round_panels(pack_panels(&columns, inner, rows, TRANSPOSED_MIXED_ROWS, buffer), buffer, steps);
        return (Matrix){buffer, 1, round_up(length(rows), LANES)};
    }
    Matrix a = {buffer, round_up(length(inner), LANES), 1};
    if (gemm->a.fetch || gemm->a.matrix.column_stride != 1) {
        fetch_block(&gemm->a, rows, inner, buffer, a.row_stride);
    } else {
        a = submatrix(gemm->a.matrix, rows.start, inner.start);
    }
    return round_rows(a, length(rows), length(inner), buffer + A_BLOCK, steps);
}

/* Multiplies a block of `a` by the packed block `b`, in groups of rows that fit `buffer`. */
static void multiply_block(const Gemm *gemm, Range rows, Range inner, Range columns, Panels b,
                           float *buffer) {
    Output target = partial_output(gemm, inner, columns.start);
    const OutputGrid grid = gemm->grid;
    const Index row_size = round_up(max_index(1, length(inner)) * (gemm->scales ? 2 : 1), LANES);
    const int is_mixed = b.scales && !gemm->scales;
    float row_steps[TRANSPOSED_MIXED_ROWS];
    if (is_mixed) b.row_scales = row_steps;
    Index max_height;
    if (is_mixed) {
        max_height = has_transposed_left(gemm) ? TRANSPOSED_MIXED_ROWS : 2 * MR;
    } else if (should_pack_left(gemm, b.columns)) {
        max_height = 2 * MR;
    } else if (gemm->a.fetch || gemm->scales) {
        max_height = max_index(1, fast_div(A_BLOCK / 2, row_size) / MR) * MR;
    } else {
        max_height = length(rows);
    }
    for (Index m = rows.start, height; m < rows.stop; m += height) {
        Index first = m * target.row_stride;
        Index remaining = rows.stop - m;
        if (grid.rows_per_line) {
            const Index line = fast_div(m, grid.rows_per_line);
            const Index within = m - line * grid.rows_per_line;
            first = fast_div(line, grid.lines_per_image) * grid.image_stride +
                    fast_mod(line, grid.lines_per_image) * grid.line_stride + within * target.row_stride;
            remaining = min_index(remaining, grid.rows_per_line - within);
        }
        if (remaining <= max_height) {
            height = remaining;
        } else if (remaining < max_height + MR) {
            height = (remaining + 1) / 2;
        } /* avoids a tiny last group */
        else {
            height = max_height;
        }
        target.offset = gemm->target.offset + first + columns.start;
        const Range group = {m, m + height};
        const Matrix a = is_mixed ? round_left_block(gemm, group, inner, buffer, row_steps)
                                  : prepare_left_block(gemm, group, inner, b.columns, buffer);
        multiply_panels(height, a, &b, &target);
    }
}

/* Computes the given rows and columns of the product: the loops over blocks of columns and of k. */
static void multiply_in_blocks(const Gemm *gemm, Range rows, Range columns, float *scratch) {
    const int is_mixed = uses_mixed_precision(gemm);
    const Index max_depth = has_transposed_left(gemm) && !is_mixed ? MAX_TRANSPOSED_DEPTH : MAX_DEPTH;
    const Index depth = even_block_size(gemm->k, max_depth, gemm->k < CACHE_LINE ? 1 : CACHE_LINE);
    const Index width = panel_width(gemm->packed ? gemm->n : length(columns));
    float column_steps[B_BLOCK / MIN_MIXED_DEPTH];
    FOR_EACH_BLOCK(block, columns, even_block_size(length(columns), fast_div(B_BLOCK, depth), width)) {
        for (Index k = 0; k < max_index(gemm->k, 1); k += depth) {
            const Range inner = {k, min_index(k + depth, gemm->k)};
            Panels b = {.depth = length(inner),
                        .columns = length(block),
                        .width = width,
                        .rows_before = k,
                        .rows_after = gemm->k - inner.stop};
            if (gemm->packed) {
                b.data = gemm->packed + block.start * gemm->k;
            } else {
                b = pack_panels(&gemm->b, inner, block, width, scratch);
            }
            b.scales = gemm->scales ? gemm->scales + gemm->target.channel + block.start : NULL;
            if (is_mixed) b = round_panels(b, scratch, column_steps);
            multiply_block(gemm, rows, inner, block, b, scratch + B_BLOCK);
        }
    }
}

/* Multiplies one row by a column-major `b`, as dot products. Packing `b` would take longer than the
 * product. */
static void row_times_transposed(const Gemm *gemm, Range columns, float *sums) {
    const float *a = gemm->a.matrix.data;
    FOR_EACH_BLOCK(block, columns, B_BLOCK) {
        for (Index n = block.start; n < block.stop; n++) {
            const float *b = submatrix(gemm->b.matrix, 0, n).data;
            Vector sum[4] = {{0}};
            Index k = 0;
            for (; k + 4 * LANES <= gemm->k; k += 4 * LANES) {
                UNROLL for (int v = 0; v < 4; v++) {
                    sum[v] += VECTOR_AT(a + k + v * LANES) * VECTOR_AT(b + k + v * LANES);
                }
            }
            FOR_EACH_VECTOR(i, gemm->k - k) {
                sum[0] += load(a + k + i, remaining) * load(b + k + i, remaining);
            }
            sums[n - block.start] = sum_lanes(sum[0] + sum[1] + sum[2] + sum[3]);
        }
        store_row(sums, length(block), &gemm->target, 0, block.start);
    }
}

/* Multiplies one row by a row-major `b`, as a sum of scaled rows of `b`, also without packing. */
static void row_times_matrix(const Gemm *gemm, Range columns, float *sums) {
    const Matrix a = gemm->a.matrix;
    FOR_EACH_BLOCK(block, columns, A_BLOCK / 2) {
        const Matrix b = submatrix(gemm->b.matrix, 0, block.start);
        zero_floats(sums, round_up(length(block), LANES));
        Index k = 0;
        for (; k + 4 <= gemm->k; k += 4) {
            FOR_EACH_VECTOR(i, length(block)) {
                Vector sum = VECTOR_AT(sums + i);
                UNROLL for (int j = 0; j < 4; j++) {
                    sum += *submatrix(a, 0, k + j).data * load(submatrix(b, k + j, 0).data + i, remaining);
                }
                VECTOR_AT(sums + i) = sum;
            }
        }
        for (; k < gemm->k; k++) {
            FOR_EACH_VECTOR(i, length(block)) {
                VECTOR_AT(sums + i) +=
                    *submatrix(a, 0, k).data * load(submatrix(b, k, 0).data + i, remaining);
            }
        }
        store_row(sums, length(block), &gemm->target, 0, block.start);
    }
}

/* Computes the chunk's rows or columns of a product. No result depends on how the work is split, so the
 * number of chunks may vary with the idle threads. */
NOINLINE void run_gemm(const Gemm *gemm, Chunk chunk) {
    Range rows = {0, gemm->m};
    Range columns = {0, gemm->n};
    /* A transposed `a` means that the product is a weight gradient. A small one is split by rows: the
     * optimizer gives each thread the same rows, which are then still in that core's cache. */
    const int is_small_weight_gradient = gemm->a.matrix.row_stride == 1 &&
                                         gemm->k * gemm->n <= B_BLOCK / 2 &&
                                         gemm->m >= 32 * chunk.num_chunks;
    if (gemm->n <= gemm->m || is_small_weight_gradient) {
        rows = chunk_range(chunk, gemm->m, gemm->m >= 2 * CACHE_LINE * chunk.num_chunks ? MR : 1);
    } else {
        columns = chunk_range(chunk, gemm->n, gemm->packed ? panel_width(gemm->n) : CACHE_LINE);
    }
    if (!length(rows) || !length(columns)) return;
    const int is_dense_float =
        !gemm->a.fetch && !gemm->b.fetch && !gemm->scales && !gemm->grid.rows_per_line;
    if (is_dense_float && gemm->m == 1 && gemm->a.matrix.column_stride == 1 &&
        gemm->b.matrix.row_stride == 1) {
        row_times_transposed(gemm, columns, chunk.scratch);
    } else if (is_dense_float && gemm->m == 1 && gemm->b.matrix.column_stride == 1) {
        row_times_matrix(gemm, columns, chunk.scratch);
    } else {
        multiply_in_blocks(gemm, rows, columns, chunk.scratch);
    }
}

/* Returns a chunk that covers all the work, with the same scratch and sums. */
INLINE Chunk whole_work(Chunk chunk) {
    return (Chunk){1, 0, TOTAL_WORK, {chunk.sums[0], chunk.sums[1]}, chunk.scratch};
}

/* Returns the matrix at a flat `index` of a batch. */
INLINE Matrix matrix_at(const Axes *axes, const Strided *array, Index index) {
    return (Matrix){item_at(axes, array, index), array->row_stride, array->column_stride};
}

/* Kernel: batched matrix product. A large batch is split between threads; otherwise each product is. */
static void matmul(const void *params, Chunk chunk) {
    const MatmulParams *args = params;
    const int split_batch = args->batch.count >= chunk.num_chunks;
    const Range range =
        split_batch ? chunk_range(chunk, args->batch.count, 1) : (Range){0, args->batch.count};
    for (Index i = range.start; i < range.stop; i++) {
        const Output target = {args->out.data, item_at(&args->batch, &args->out, i) - args->out.data, 0,
                               args->out.row_stride, args->epilogue};
        const Operand a = {matrix_at(&args->batch, &args->a, i)};
        const Operand b = {matrix_at(&args->batch, &args->b, i)};
        const Gemm gemm = {args->m, args->n, args->k, a, b, target, .is_mixed = args->is_mixed};
        run_gemm(&gemm, split_batch ? whole_work(chunk) : chunk);
    }
}
