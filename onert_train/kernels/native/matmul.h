/* Matrix product with bias and clamp, or with accumulation. BLAS offers NumPy neither, and spends
 * much of its time copying when one side is as short as in a mobile network.
 *
 * A tile of ROWS x PANEL results stays in registers. `b` is copied, a block at a time, into panels
 * that stay in the second-level cache; `a` is read where it lies. */
enum { PANEL = 2 * LANES, DEPTH = 256, BLOCK = 256 };

typedef struct {
    Index depth;
    Matrix a;
    const float *b;
    Index b_row;
    const float *start; /* what the sums start from, or NULL */
    Index start_row;
    float *out;
    Index out_row;
    int clamps;
    float low, high;
} Tile;

INLINE void tile_of(const int rows, const int vectors, const Tile *t) {
    Vector sum[ROWS][2];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            sum[r][v] = t->start ? AT(t->start + r * t->start_row + v * LANES) : SPLAT(0);
    const float *a = t->a.data, *b = t->b;
    const Index a_row = t->a.row, a_column = t->a.column, b_row = t->b_row;
    _Pragma("GCC unroll 4") for (Index k = t->depth; k > 0; k--, a += a_column, b += b_row)
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                sum[r][v] += a[r * a_row] * AT(b + v * LANES);
    float *out = t->out;
    const Index out_row = t->out_row;
    const float low = t->low, high = t->high;
    const int clamps = t->clamps;
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            Vector result = sum[r][v];
            if (clamps) store_clamped(out + r * out_row + v * LANES, &result, low, high);
            else AT(out + r * out_row + v * LANES) = result;
        }
}

/* Constant sizes let the compiler keep each variant's sums in registers. */
static void tile(Index rows, Index columns, const Tile *t) {
    UNROLL for (int r = ROWS; r > 0; r--)
        if (rows == r) columns > LANES ? tile_of(r, 2, t) : tile_of(r, 1, t);
}

/* A tile whose width is no whole number of vectors goes through a padded copy. */
static void ragged_tile(Index rows, Index columns, Tile t) {
    float padded[ROWS * PANEL] = {0}, *out = t.out;
    Index out_row = t.out_row;
    for (Index r = 0; t.start && r < rows; r++)
        memcpy(padded + r * PANEL, t.start + r * t.start_row, columns * sizeof(float));
    t.start = t.out = padded;
    t.start_row = t.out_row = PANEL;
    tile(rows, columns, &t);
    for (Index r = 0; r < rows; r++)
        memcpy(out + r * out_row, padded + r * PANEL, columns * sizeof(float));
}

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

INLINE void transpose_four(const float *from, Index from_row, float *to) {
    Four a = *(Four *)from, b = *(Four *)(from + from_row);
    Four c = *(Four *)(from + 2 * from_row), d = *(Four *)(from + 3 * from_row);
    Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
    Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    *(Four *)to = (Four){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
    *(Four *)(to + PANEL) = (Four){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
    *(Four *)(to + 2 * PANEL) = (Four){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
    *(Four *)(to + 3 * PANEL) = (Four){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

/* Copies depth x columns of `b` into panels of depth x PANEL, filling the last with zeros. */
static void pack(Matrix b, Index depth, Index columns, float *panels) {
    Index whole = b.column == 1 ? columns / PANEL * PANEL : 0;
    for (Index k = 0; k < depth; k++)
        for (Index n = 0; n < whole; n += PANEL)
            UNROLL for (int v = 0; v < PANEL; v += LANES)
                AT(panels + n * depth + k * PANEL + v) = AT(b.data + k * b.row + n + v);
    for (Index n = whole; n < columns; n += PANEL) {
        float *panel = panels + n * depth;
        Index width = smaller(PANEL, columns - n), k = 0;
        if (width < PANEL) memset(panel, 0, depth * PANEL * sizeof(float));
        if (b.row == 1 && width % 4 == 0)
            for (; k + 4 <= depth; k += 4)
                for (Index j = 0; j < width; j += 4)
                    transpose_four(b.data + (n + j) * b.column + k, b.column,
                                   panel + k * PANEL + j);
        for (; k < depth; k++)
            for (Index j = 0; j < width; j++)
                panel[k * PANEL + j] = b.data[k * b.row + (n + j) * b.column];
    }
}

/* One row times a transposed matrix: copying `b` would take longer than the product. */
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

/* All tiles of `rows` x `columns` for the slice of the inner axis that starts at `k`. */
static void multiply_block(const Product *p, Range rows, Range columns, Index k, Index depth) {
    static _Thread_local float memory[DEPTH * BLOCK + 16];
    float *panels = (float *)(((uintptr_t)memory + 63) & ~(uintptr_t)63);
    Matrix b = {p->b.data + k * p->b.row + columns.start * p->b.column, p->b.row, p->b.column};
    pack(b, depth, columns.stop - columns.start, panels);

    const int resumes = k > 0 || p->accumulate;
    const int clamps = k + depth == p->k && (p->finish.low > -INFINITY || p->finish.high < INFINITY);
    Tile t = {.depth = depth, .a = p->a, .b_row = PANEL, .start_row = resumes ? p->out_row : 0,
              .out_row = p->out_row, .clamps = clamps, .low = p->finish.low,
              .high = p->finish.high};
    for (Index m = rows.start, height; m < rows.stop; m += height) {
        /* Two medium tiles at the end keep more sums in flight than a full and a tiny one. */
        Index left = rows.stop - m;
        height = left <= ROWS ? left : left < 2 * ROWS ? (left + 1) / 2 : ROWS;
        t.a.data = p->a.data + m * p->a.row + k * p->a.column;
        for (Index n = columns.start; n < columns.stop; n += PANEL) {
            Index width = smaller(PANEL, columns.stop - n);
            t.b = panels + (n - columns.start) * depth;
            t.out = p->out + m * p->out_row + n;
            t.start = resumes ? t.out : p->finish.bias ? p->finish.bias + n : NULL;
            if (width % LANES) ragged_tile(height, width, t);
            else tile(height, width, &t);
        }
    }
}

static void matmul(const void *job, Share share) {
    const Product *p = job;
    Range rows = {0, p->m}, columns = {0, p->n};
    if (p->n > p->m) columns = my_range(share, p->n, PANEL);
    else rows = my_range(share, p->m, ROWS);
    if (rows.start == rows.stop) return;
    if (p->m == 1 && p->a.column == 1 && p->b.row == 1) {
        row_times_transposed(p, columns);
        return;
    }
    Index depth = divide_up(divide_up(p->k, divide_up(p->k, DEPTH)), 4) * 4;
    Index block = DEPTH * BLOCK / depth / PANEL * PANEL;
    for (Index k = 0; k < p->k; k += depth)
        for (Index n = columns.start; n < columns.stop; n += block)
            multiply_block(p, rows, (Range){n, smaller(n + block, columns.stop)}, k,
                           smaller(depth, p->k - k));
}
