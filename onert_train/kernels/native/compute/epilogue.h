/* The epilogue: bias, residual addend, rounding, and a clamp or its gradient, applied to accumulators on
 * their way from registers to memory. epilogue.py defines it. The gradient of a bias is here too.
 *
 * A Chunk is one thread's part of a kernel call, and its `sums` are its own accumulators, which
 * are added up afterwards. A Vector is LANES floats; FOR_EACH_VECTOR declares `remaining`, the
 * floats left in the row. */

/* The destination of a block of results, and the epilogue to apply to them. */
typedef struct {
    float *out;
    Index offset;  /* of the block's first element in `out` */
    Index channel; /* of that element, to index the bias */
    Index row_stride;
    Epilogue epilogue;
    Index prefetch_offset; /* distance from an element to the one to prefetch */
} Output;

INLINE int has_clamp(const Epilogue *epilogue) {
    return epilogue->low > -INFINITY || epilogue->high < INFINITY;
}

/* Returns `x` where `low < gate < high`, and 0 elsewhere: the gradient of a clamp. */
INLINE Vector apply_gate(Vector x, Vector gate, Vector low, Vector high) {
    return KEEP_WHERE((gate > low) & (gate < high), x);
}

/* Loops over a register tile of `rows` x `vectors` accumulators; both must be constants in scope. */
#define FOR_EACH_SUM(r, v) UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)

/* The count to load or store for vector `v` of a tile's row. Only the last vector can be partial. */
#define VALID_LANES (v + 1 < vectors ? LANES : remaining)

/* Runs `statement` for each accumulator, with `address` at its place in `array`, which has the output's
 * layout. For use in `store_tile` only. */
#define FOR_EACH_SUM_IN(array, statement) \
    do { \
        __auto_type row_start = array + first; \
        UNROLL for (int r = 0; r < rows; r++, row_start += row_stride) { \
            OPTIMIZATION_BARRIER(row_start); \
            UNROLL for (int v = 0; v < vectors; v++) { \
                __auto_type address = row_start + v * LANES; \
                if (v * LANES % CACHE_LINE == 0) __builtin_prefetch(address + prefetch_offset); \
                statement; \
            } \
        } \
    } while (0)

/* Applies the epilogue to a register tile and stores it at (`row`, `column`) from the target's first
 * element. The last vector of each row has `remaining` elements. Each condition is tested once per tile.
 * Clamps keep NaN, so that divergence is noticed. */
INLINE void store_tile(const int rows, const int vectors, Vector sums[][NR_VECTORS], const Output *target,
                       Index row, Index column, Index remaining) {
    const Epilogue *epilogue = &target->epilogue;
    const Index row_stride = target->row_stride;
    const Index first = target->offset + row * row_stride + column;
    const Index prefetch_offset = target->prefetch_offset;
    const Vector low = SPLAT(epilogue->low);
    const Vector high = SPLAT(epilogue->high);
    if (epilogue->bias) {
        FOR_EACH_SUM(r, v) {
            sums[r][v] += load(epilogue->bias + target->channel + column + v * LANES, VALID_LANES);
        }
    }
    if (epilogue->addend) {
        FOR_EACH_SUM_IN(epilogue->addend, sums[r][v] += load(address, VALID_LANES));
    }
    if (epilogue->step) {
        const float step = epilogue->step;
        const float inverse = 1 / step;
        FOR_EACH_SUM(r, v) sums[r][v] = ROUND(sums[r][v] * inverse) * step;
    }
    if (epilogue->gate) {
        FOR_EACH_SUM_IN(epilogue->gate,
                        sums[r][v] = apply_gate(sums[r][v], load(address, VALID_LANES), low, high));
    } else if (has_clamp(epilogue)) {
        FOR_EACH_SUM(r, v) sums[r][v] = MIN(high, MAX(low, sums[r][v]));
    }
    FOR_EACH_SUM_IN(target->out, store(address, sums[r][v], VALID_LANES));
}

/* Applies the epilogue to one vector and stores it. */
INLINE void store_vector(Vector sum, const Output *target, Index row, Index column, Index remaining) {
    store_tile(1, 1, (Vector[1][NR_VECTORS]){{sum}}, target, row, column, remaining);
}

/* Applies the epilogue to `count` sums in memory, and stores them from (`row`, `column`) on. */
NOINLINE void store_row(const float *sums, Index count, const Output *target, Index row, Index column) {
    Index i = 0;
    for (; i + NR_VECTORS * LANES <= count; i += NR_VECTORS * LANES) {
        Vector tile[1][NR_VECTORS];
        UNROLL for (int v = 0; v < NR_VECTORS; v++) tile[0][v] = VECTOR_AT(sums + i + v * LANES);
        store_tile(1, NR_VECTORS, tile, target, row, column + i, LANES);
    }
    FOR_EACH_VECTOR(j, count - i) {
        store_vector(load(sums + i + j, remaining), target, row, column + i + j, remaining);
    }
}

/* Kernel: `y = epilogue(x)`. Without a bias, the matrix is treated as one long row. */
static void apply_epilogue(const void *params, Chunk chunk) {
    const RowParams *args = params;
    const Output target = {args->y, .row_stride = args->columns, .epilogue = args->epilogue};
    const int by_rows = args->epilogue.bias != NULL;
    const Range range = by_rows ? chunk_range(chunk, args->rows, 1)
                                : chunk_range(chunk, args->rows * args->columns, CACHE_LINE);
    if (!by_rows) {
        return store_row(args->x + range.start, length(range), &target, 0, range.start);
    }
    for (Index r = range.start; r < range.stop; r++) {
        store_row(args->x + r * args->columns, args->columns, &target, r, 0);
    }
}

/* Adds the column sums of a block of `dy` to `sums`. Taking eight rows at once saves loads and stores of
 * `sums`. */
NOINLINE void add_column_sums(float *sums, const float *dy, Index row_stride, Range rows, Range columns) {
    sums += columns.start;
    dy += columns.start;
    Index r = rows.start;
    for (; r + 8 <= rows.stop; r += 8) {
        FOR_EACH_VECTOR(i, length(columns)) {
            Vector sum = SPLAT(0);
            UNROLL for (int j = 0; j < 8; j++) sum += load(dy + (r + j) * row_stride + i, remaining);
            store(sums + i, load(sums + i, remaining) + sum, remaining);
        }
    }
    for (; r < rows.stop; r++) {
        FOR_EACH_VECTOR(i, length(columns)) {
            store(sums + i, load(sums + i, remaining) + load(dy + r * row_stride + i, remaining),
                  remaining);
        }
    }
}

/* Kernel: adds the column sums of `dy` to the bias gradient. */
static void bias_gradient(const void *params, Chunk chunk) {
    const RowParams *args = params;
    add_column_sums(chunk.sums[0], args->dy, args->columns, chunk_range(chunk, args->rows, 8),
                    (Range){0, args->columns});
}
