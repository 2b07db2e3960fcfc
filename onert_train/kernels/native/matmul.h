/* Matrix product with bias and clamp, or with accumulation. BLAS offers NumPy neither, and spends
 * much of its time copying when one side is as short as in a mobile network.
 *
 * A tile of ROWS x PANEL results stays in registers. `b` is copied, a block at a time, into panels
 * that stay in the second-level cache. `a` is read where it lies, unless it is transposed. */
enum { PANEL = 2 * LANES, DEPTH = 256, BLOCK = 128 };

/* A row of tiles. */
typedef struct {
    Index depth, columns;
    Matrix a;
    const float *panels;
    const float *start; /* what the sums start from, or NULL */
    Index start_row;
    float *out;
    Index out_row;
    int clamps;
    float low, high;
} Strip;

INLINE void tile(const int rows, const int vectors, const Strip *s, Index n) {
    Vector sum[ROWS][2];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            sum[r][v] = s->start ? AT(s->start + r * s->start_row + n + v * LANES) : SPLAT(0);
    const float *a = s->a.data, *b = s->panels + n * s->depth;
    const Index a_row = s->a.row, a_column = s->a.column, out_row = s->out_row;
    _Pragma("GCC unroll 4") for (Index k = s->depth; k > 0; k--, a += a_column, b += PANEL)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) sum[r][v] += a[r * a_row] * AT(b + v * LANES);
    const Vector low = SPLAT(s->low), high = SPLAT(s->high);
    if (s->clamps)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = CLAMP(sum[r][v], low, high);
    float *out = s->out + n;
    UNROLL for (int r = 0; r < rows; r++, out += out_row) {
        __builtin_prefetch(out + rows * out_row, 1);
        UNROLL for (int v = 0; v < vectors; v++) AT(out + v * LANES) = sum[r][v];
    }
}

/* Constant sizes let the compiler keep each variant's sums in registers. */
static void whole_tiles(Index rows, const Strip *s) {
    UNROLL for (int r = ROWS; r > 0; r--)
        if (rows == r) {
            Index n = 0;
            for (; n + PANEL <= s->columns; n += PANEL) tile(r, 2, s, n);
            if (n < s->columns) tile(r, 1, s, n);
        }
}

/* A last tile whose width is no whole number of vectors goes through a padded copy. */
static void ragged_tile(Index rows, Strip s, Index n, Index width) {
    float padded[ROWS * PANEL] = {0}, *out = s.out + n;
    const Index out_row = s.out_row;
    for (Index r = 0; s.start && r < rows; r++)
        move_run(0, padded + r * PANEL, s.start + r * s.start_row + n, width);
    s.panels += n * s.depth;
    s.start = s.out = padded;
    s.start_row = s.out_row = PANEL;
    s.columns = divide_up(width, LANES) * LANES;
    whole_tiles(rows, &s);
    for (Index r = 0; r < rows; r++) move_run(0, out + r * out_row, padded + r * PANEL, width);
}

typedef float Four __attribute__((vector_size(16), aligned(4)));

INLINE void transpose_four(const float *from, Index from_row, float *to) {
    Four a = *(Four *)from, b = *(Four *)(from + from_row);
    Four c = *(Four *)(from + 2 * from_row), d = *(Four *)(from + 3 * from_row);
    Four ab_low = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    Four cd_low = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    *(Four *)to = SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
    *(Four *)(to + PANEL) = SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
    *(Four *)(to + 2 * PANEL) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
    *(Four *)(to + 3 * PANEL) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
}

/* Copies depth x columns of `b` into panels of depth x PANEL, filling the last with zeros. */
static void pack(Matrix b, Index depth, Index columns, float *panels) {
    Index whole = b.column == 1 ? columns / PANEL * PANEL : 0;
    for (Index k = 0; k < depth; k++)
        for (Index n = 0; n < whole; n += PANEL)
            move_run(0, panels + n * depth + k * PANEL, b.data + k * b.row + n, PANEL);
    for (Index n = whole; n < columns; n += PANEL) {
        float *panel = panels + n * depth;
        Index width = smaller(PANEL, columns - n), k = 0;
        if (width % LANES) memset(panel, 0, depth * PANEL * sizeof(float));
        if (b.column == 1)
            for (; k < depth; k++) move_run(0, panel + k * PANEL, b.data + k * b.row + n, width);
        else if (b.row == 1 && width % 4 == 0)
            for (Index j = 0; j < width; j += 4)
                for (k = 0; k + 4 <= depth; k += 4)
                    transpose_four(b.data + (n + j) * b.column + k, b.column, panel + k * PANEL + j);
        for (; k < depth; k++)
            for (Index j = 0; j < width; j++)
                panel[k * PANEL + j] = b.data[k * b.row + (n + j) * b.column];
    }
}

/* A transposed `a` has a cache line per inner step, and those lines evict each other. */
static Matrix gather_rows(Matrix a, Index rows, Index depth, float *copy) {
    for (Index k = 0; k < depth; k++) {
        const float *column = a.data + k * a.column;
        __builtin_prefetch(column + LINE + ROWS, 0, 2);
        if (rows == ROWS) memcpy(copy + k * ROWS, column, ROWS * sizeof(float));
        else move_run(0, copy + k * ROWS, column, rows);
    }
    return (Matrix){copy, 1, ROWS};
}

static void multiply_block(const Product *p, Range rows, Range inner, Range columns) {
    static _Thread_local float memory[DEPTH * BLOCK + LINE];
    float *panels = (float *)(((uintptr_t)memory + 63) & ~(uintptr_t)63), copy[DEPTH * ROWS];
    const Index k = inner.start, n = columns.start, width = length(columns);
    Matrix b = {p->b.data + k * p->b.row + n * p->b.column, p->b.row, p->b.column};
    pack(b, length(inner), width, panels);

    const Finish f = p->finish;
    const int resumes = k > 0 || p->accumulate;
    const int gathers = p->a.row == 1 && p->a.column > 2 * LINE && width > 2 * PANEL;
    Strip s = {.depth = length(inner), .panels = panels, .out_row = p->out_row,
               .columns = width % LANES ? width / PANEL * PANEL : width,
               .start_row = resumes ? p->out_row : 0, .low = f.low, .high = f.high,
               .clamps = inner.stop == p->k && (f.low > -INFINITY || f.high < INFINITY)};
    for (Index m = rows.start, height; m < rows.stop; m += height) {
        /* Two medium tiles at the end keep more sums in flight than a full and a tiny one. */
        Index left = rows.stop - m;
        height = left <= ROWS ? left : left < 2 * ROWS ? (left + 1) / 2 : ROWS;
        s.a = (Matrix){p->a.data + m * p->a.row + k * p->a.column, p->a.row, p->a.column};
        if (gathers) s.a = gather_rows(s.a, height, s.depth, copy);
        s.out = p->out + m * p->out_row + n;
        s.start = resumes ? s.out : f.bias ? f.bias + n : NULL;
        whole_tiles(height, &s);
        if (s.columns < width) ragged_tile(height, s, s.columns, width - s.columns);
    }
}

/* For this shape and the next, copying `b` would take longer than the product. */
static void row_times_transposed(const Product *p, Range columns) {
    for (Index n = columns.start; n < columns.stop; n++) {
        const float *a = p->a.data, *b = p->b.data + n * p->b.column;
        Vector sums[4] = {{0}};
        Index k = 0;
        for (; k + 4 * LANES <= p->k; k += 4 * LANES)
            UNROLL for (int v = 0; v < 4; v++)
                sums[v] += AT(a + k + v * LANES) * AT(b + k + v * LANES);
        Vector total = sums[0] + sums[1] + sums[2] + sums[3];
        float sum = p->accumulate ? p->out[n] : p->finish.bias ? p->finish.bias[n] : 0;
        for (int lane = 0; lane < LANES; lane++) sum += total[lane];
        for (; k < p->k; k++) sum += a[k] * b[k];
        p->out[n] = clamp_one(sum, p->finish.low, p->finish.high);
    }
}

/* With a single row or a single inner step, each result row is a sum of scaled rows of `b`. */
static void add_scaled_rows(const Product *p, Range rows, Range columns) {
    for (Index m = rows.start; m < rows.stop; m++) {
        float *out = p->out + m * p->out_row;
        for (Index n = columns.start; !p->accumulate && n < columns.stop; n++) out[n] = 0;
        for (Index k = 0; k < p->k; k++) {
            const float factor = p->a.data[m * p->a.row + k * p->a.column];
            const float *b = p->b.data + k * p->b.row;
            for (Index n = columns.start; n < columns.stop; n++) out[n] += factor * b[n];
        }
    }
}

/* The size of equal pieces of `total` that are multiples of `unit` and at most `most`. */
INLINE Index piece(Index total, Index most, Index unit) {
    return divide_up(divide_up(total, divide_up(total, most / unit * unit)), unit) * unit;
}

static void multiply_in_blocks(const Product *p, Range rows, Range columns) {
    const Index depth = piece(p->k, p->a.row == 1 ? DEPTH / 2 : DEPTH, 4);
    const Index width = piece(length(columns), DEPTH * BLOCK / depth, PANEL);
    for (Index k = 0; k < p->k; k += depth)
        for (Index n = columns.start; n < columns.stop; n += width)
            multiply_block(p, rows, (Range){k, smaller(k + depth, p->k)},
                           (Range){n, smaller(n + width, columns.stop)});
}

static void matmul(const void *job, Share share) {
    const Product *p = job;
    Range rows = {0, p->m}, columns = {0, p->n};
    if (p->n > p->m) columns = my_range(share, p->n, PANEL);
    else rows = my_range(share, p->m, ROWS);
    if (!length(rows) || !length(columns)) return;
    const int is_plain = !p->finish.bias && p->finish.low == -INFINITY && p->finish.high == INFINITY;
    if (p->m == 1 && p->a.column == 1 && p->b.row == 1) row_times_transposed(p, columns);
    else if ((p->m == 1 || p->k == 1) && p->b.column == 1 && is_plain) add_scaled_rows(p, rows, columns);
    else multiply_in_blocks(p, rows, columns);
}
