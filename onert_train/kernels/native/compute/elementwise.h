/* Element-wise kernels: copies and arithmetic with broadcasting, scatter-add of rows, and fake
 * quantization.
 *
 * A Chunk is one thread's part of a kernel call. A Vector is LANES floats; FOR_EACH_VECTOR
 * declares `remaining`, the floats left in the row. */

typedef enum { COPY, ADD, SUBTRACT, MULTIPLY } BinaryOp;

#define APPLY_OP(kind, a, b) \
    (kind == COPY ? (a) : kind == ADD ? (a) + (b) : kind == SUBTRACT ? (a) - (b) : (a) * (b))

/* Applies the operation to `count` elements. It is vectorized if `out` is contiguous and each input is
 * contiguous or a broadcast scalar. */
INLINE void binary_op_row(const BinaryOp kind, const float *a, Index a_step, const float *b, Index b_step,
                          float *out, Index out_step, Index count) {
    if (out_step == 1 && (a_step | b_step | 1) == 1) {
        FOR_EACH_VECTOR(i, count) {
            const Vector x = a_step ? load(a + i, remaining) : SPLAT(*a);
            store(out + i, APPLY_OP(kind, x, b_step ? load(b + i, remaining) : SPLAT(*b)), remaining);
        }
    } else {
        for (Index i = 0; i < count; i++) {
            out[i * out_step] = APPLY_OP(kind, a[i * a_step], b[i * b_step]);
        }
    }
}

/* Applies the operation to the chunk's elements, a rectangle of the last two axes at a time. There are
 * at least two axes, and a chunk may start and end inside a row. */
INLINE void binary_op(const BinaryOp kind, const BinaryParams *args, Chunk chunk) {
    const int last = args->axes.rank - 1;
    const Index columns = args->axes.shape[last];
    const Index rows = args->axes.shape[last - 1];
    /* The strides of the last two axes: [0] between rows, [1] between columns. */
    const Index *a_steps = args->a.strides + last - 1;
    const Index *b_steps = args->b.strides + last - 1;
    const Index *out_steps = args->out.strides + last - 1;
    const Range range = chunk_range(chunk, args->axes.count, CACHE_LINE);
    for (Index i = range.start, count; i < range.stop; i += count) {
        const float *a = item_at(&args->axes, &args->a, i);
        const float *b = item_at(&args->axes, &args->b, i);
        float *out = item_at(&args->axes, &args->out, i);
        const Index width = min_index(columns - i % columns, range.stop - i);
        const Index height =
            width < columns ? 1 : min_index(rows - i / columns % rows, (range.stop - i) / columns);
        count = height * width;
        if (kind == COPY && out_steps[1] == 1 && (a_steps[1] == 1 || (a_steps[1] && a_steps[0] == 1))) {
            copy_matrix((Matrix){a, a_steps[0], a_steps[1]}, height, width, out, out_steps[0]);
        } else {
            for (Index r = 0; r < height; r++) {
                binary_op_row(kind, a + r * a_steps[0], a_steps[1], b + r * b_steps[0], b_steps[1],
                              out + r * out_steps[0], out_steps[1], width);
            }
        }
    }
}

static void copy(const void *params, Chunk chunk) { binary_op(COPY, params, chunk); }
static void add(const void *params, Chunk chunk) { binary_op(ADD, params, chunk); }
static void subtract(const void *params, Chunk chunk) { binary_op(SUBTRACT, params, chunk); }
static void multiply(const void *params, Chunk chunk) { binary_op(MULTIPLY, params, chunk); }

/* Kernel: `table[indices] += y`, the gradient of an embedding lookup. An index may repeat, so threads
 * split the table's rows. */
static void scatter_add_rows(const void *params, Chunk chunk) {
    const ScatterParams *args = params;
    const Range range = chunk_range(chunk, args->table_rows, 1);
    for (Index r = 0; r < args->rows; r++) {
        if (args->indices[r] < range.start || args->indices[r] >= range.stop) continue;
        float *row = args->table + args->indices[r] * args->columns;
        binary_op_row(ADD, row, 1, args->y + r * args->columns, 1, row, 1, args->columns);
    }
}

INLINE Vector fake_quantize_vector(Vector x, Vector step, Vector qmin, Vector qmax) {
    return MIN(qmax, MAX(qmin, ROUND(x / step))) * step;
}

/* Kernel: rounds each element to a multiple of its channel's step, between `qmin` and `qmax` steps. */
static void fake_quantize(const void *params, Chunk chunk) {
    const FakeQuantParams args = *(const FakeQuantParams *)params;
    const Index columns = args.inner > 1 ? args.inner : args.channels;
    const Range rows = chunk_range(chunk, args.outer * args.channels * args.inner / columns, 1);
    for (Index row = rows.start; row < rows.stop; row++) {
        const float *x = args.x + row * columns;
        float *y = args.y + row * columns;
        const Index c = row % args.channels;
        if (args.inner > 1) {
            FOR_EACH_VECTOR(i, columns) {
                store(y + i,
                      fake_quantize_vector(load(x + i, remaining), SPLAT(args.step[c]), SPLAT(args.qmin[c]),
                                           SPLAT(args.qmax[c])),
                      remaining);
            }
        } else {
            FOR_EACH_VECTOR(i, columns) {
                store(y + i,
                      fake_quantize_vector(load(x + i, remaining), load(args.step + i, remaining),
                                           load(args.qmin + i, remaining), load(args.qmax + i, remaining)),
                      remaining);
            }
        }
    }
}
