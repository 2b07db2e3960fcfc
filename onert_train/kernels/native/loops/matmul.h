/* Matrix products in blocks. BLAS offers NumPy no finish, and spends much of its time copying when
 * one side is as short as in a mobile network.
 *
 * `b` is copied, a block at a time, into panels that stay in the second-level cache. `a` is read
 * where it lies, unless it is transposed or has to be fetched. */
enum { DEPTH = 384, TRANSPOSED_DEPTH = 192 };

/* Rows of results that are evenly spaced only within a line, and lines only within an image. */
typedef struct {
    Index rows, lines, line_step, image_step;
} Lines;

typedef struct {
    Index m, n, k;
    Factor a, b;
    Target target;
    Lines lines;         /* if `rows` is set */
    const float *packed; /* all of `b` as panels, or NULL */
    const float *scales; /* if `b` holds pairs of codes; `k` then counts pairs */
    float step;          /* of `a`'s codes */
    Index features;      /* in a row of `a` */
} Product;

/* `a` holds whole multiples of the step. Adding 1.5 * 2^23 leaves them in the lowest bits. */
APART Matrix as_codes(Matrix a, Index rows, Index count, float step, float *room) {
    typedef int16_t Code __attribute__((may_alias));
    const float inverse = 1 / step;
    const Index pairs = divide_up(count, 2);
    for (Index r = 0; r < rows; r++) {
        Code *codes = (Code *)(room + r * pairs);
        codes[2 * pairs - 1] = 0;
        INDEPENDENT for (Index i = 0; i < count; i++)
            codes[i] = (union { float value; int32_t bits; }){a.data[r * a.row + i] * inverse + 0x1.8p23f}.bits;
    }
    return (Matrix){room, pairs, 1};
}

/* A transposed `a` has a cache line per inner step, and those lines evict each other. */
INLINE int gathers(const Product *p, Index columns) {
    return !p->a.fetch && p->a.matrix.row == 1 && p->a.matrix.column > 2 * LINE && columns > PANEL;
}

INLINE Matrix left_block(const Product *p, Range rows, Range inner, Index columns, float *room) {
    if (p->scales) inner = (Range){2 * inner.start, smaller(2 * inner.stop, p->features)};
    Matrix a = {room, round_up(length(inner), LANES), 1};
    if (p->a.fetch) fetch(&p->a, rows, inner, room, a.row);
    else a = from(p->a.matrix, rows.start, inner.start);
    if (p->scales) return as_codes(a, length(rows), length(inner), p->step, room + A_BLOCK);
    if (!gathers(p, columns)) return a;
    if (length(rows) < 2 * ROWS) copy_matrix(transposed(a), length(inner), length(rows), room, 2 * ROWS);
    else for (float *to = room; to < room + length(inner) * 2 * ROWS; to += 2 * ROWS, a.data += a.column) {
        __builtin_prefetch(a.data + 2 * LINE - 1, 0, 2);
        UNROLL for (int i = 0; i < 2 * ROWS; i += LANES) AT(to + smaller(i, 2 * ROWS - LANES)) = AT(a.data + smaller(i, 2 * ROWS - LANES));
    }
    return (Matrix){room, 1, 2 * ROWS};
}

/* Between the blocks of one sum, the results hold it as far as it has come. */
INLINE Target block_target(const Product *p, Range inner, Index column) {
    Target t = p->target;
    t.channel += column, t.ahead = ROWS * t.row;
    if (inner.start > 0) t.finish.bias = NULL, t.finish.addend = t.out;
    if (inner.stop < p->k) t.finish = (Finish){t.finish.bias, t.finish.addend, NULL, -INFINITY, INFINITY};
    return t;
}

static void multiply_block(const Product *p, Range rows, Range inner, Range columns, Panels b,
                           float *room) {
    Target t = block_target(p, inner, columns.start);
    const Lines l = p->lines;
    const Index cells = round_up(larger(1, length(inner)) * (p->scales ? 2 : 1), LANES);
    const Index group = gathers(p, b.columns) ? 2 * ROWS
                        : p->a.fetch || p->scales ? larger(1, quotient(A_BLOCK / 2, cells) / ROWS) * ROWS
                                                  : length(rows);
    for (Index m = rows.start, height; m < rows.stop; m += height) {
        Index first = m * t.row, left = rows.stop - m;
        if (l.rows) {
            const Index line = quotient(m, l.rows), within = m - line * l.rows;
            first = quotient(line, l.lines) * l.image_step + rest_of(line, l.lines) * l.line_step + within * t.row;
            left = smaller(left, l.rows - within);
        }
        height = left <= group ? left : left < group + ROWS ? (left + 1) / 2 : group;
        t.cell = p->target.cell + first + columns.start;
        multiply_panels(height, left_block(p, (Range){m, m + height}, inner, b.columns, room), &b, &t);
    }
}

static void multiply_in_blocks(const Product *p, Range rows, Range columns, float *scratch) {
    const int is_transposed = !p->a.fetch && p->a.matrix.row == 1 && p->a.matrix.column > 1;
    const Index depth = piece(p->k, is_transposed ? TRANSPOSED_DEPTH : DEPTH, p->k < LINE ? 1 : LINE);
    const Index width = panel_width(p->packed ? p->n : length(columns));
    IN_PIECES(some, columns, piece(length(columns), quotient(B_BLOCK, depth), width))
        for (Index k = 0; k < larger(p->k, 1); k += depth) {
            const Range inner = {k, smaller(k + depth, p->k)};
            Panels b = {NULL, length(inner), length(some), width, k, p->k - inner.stop};
            if (p->packed) b.data = p->packed + some.start * p->k;
            else b = pack(&p->b, inner, some, width, scratch);
            b.scales = p->scales ? p->scales + p->target.channel + some.start : NULL;
            multiply_block(p, rows, inner, some, b, scratch + B_BLOCK);
        }
}

/* For this shape and the next, copying `b` would take longer than the product. */
static void row_times_transposed(const Product *p, Range columns, float *sums) {
    const float *a = p->a.matrix.data;
    IN_PIECES(some, columns, B_BLOCK) {
        for (Index n = some.start; n < some.stop; n++) {
            const float *b = from(p->b.matrix, 0, n).data;
            Vector sum[4] = {{0}};
            Index k = 0;
            for (; k + 4 * LANES <= p->k; k += 4 * LANES)
                UNROLL for (int v = 0; v < 4; v++) sum[v] += AT(a + k + v * LANES) * AT(b + k + v * LANES);
            ALONG(i, p->k - k) sum[0] += load(a + k + i, left) * load(b + k + i, left);
            sums[n - some.start] = sum_lanes(sum[0] + sum[1] + sum[2] + sum[3]);
        }
        finish_row(sums, length(some), &p->target, 0, some.start);
    }
}

/* A single row of results is a sum of scaled rows of `b`. */
static void row_times_matrix(const Product *p, Range columns, float *sums) {
    const Matrix a = p->a.matrix;
    IN_PIECES(some, columns, A_BLOCK / 2) {
        const Matrix b = from(p->b.matrix, 0, some.start);
        clear_run(sums, round_up(length(some), LANES));
        Index k = 0;
        for (; k + 4 <= p->k; k += 4)
            ALONG(i, length(some)) {
                Vector sum = AT(sums + i);
                UNROLL for (int j = 0; j < 4; j++) sum += *from(a, 0, k + j).data * load(from(b, k + j, 0).data + i, left);
                AT(sums + i) = sum;
            }
        for (; k < p->k; k++)
            ALONG(i, length(some)) AT(sums + i) += *from(a, 0, k).data * load(from(b, k, 0).data + i, left);
        finish_row(sums, length(some), &p->target, 0, some.start);
    }
}

/* No result depends on how the parts are cut, so their number may follow the idle threads. */
APART void multiply_share(const Product *p, Share share) {
    Range rows = {0, p->m}, columns = {0, p->n};
    /* A small gradient of weights is cut as the update and the next forward pass will cut it. */
    const int follows_weights = p->a.matrix.row == 1 && p->k * p->n <= B_BLOCK / 2 && p->m >= 32 * share.parts;
    if (p->n <= p->m || follows_weights) rows = my_range(share, p->m, p->m >= 2 * LINE * share.parts ? ROWS : 1);
    else columns = my_range(share, p->n, p->packed ? panel_width(p->n) : LINE);
    if (!length(rows) || !length(columns)) return;
    const int is_plain = !p->a.fetch && !p->b.fetch && !p->scales && !p->lines.rows;
    if (is_plain && p->m == 1 && p->a.matrix.column == 1 && p->b.matrix.row == 1)
        row_times_transposed(p, columns, share.scratch);
    else if (is_plain && p->m == 1 && p->b.matrix.column == 1) row_times_matrix(p, columns, share.scratch);
    else multiply_in_blocks(p, rows, columns, share.scratch);
}

INLINE Share alone(Share share) { return (Share){1, 0, WHOLE, {share.sums[0], share.sums[1]}, share.scratch}; }

INLINE Matrix matrix_at(const Axes *axes, const Strided *array, Index index) {
    return (Matrix){item(axes, array, index), array->row, array->column};
}

static void matmul(const void *job, Share share) {
    const Products *p = job;
    const int has_enough = p->batch.count >= share.parts;
    const Range mine = has_enough ? my_range(share, p->batch.count, 1) : (Range){0, p->batch.count};
    for (Index i = mine.start; i < mine.stop; i++) {
        const Target target = {p->out.data, item(&p->batch, &p->out, i) - p->out.data, 0, p->out.row, p->finish};
        const Factor a = {matrix_at(&p->batch, &p->a, i)}, b = {matrix_at(&p->batch, &p->b, i)};
        multiply_share(&(Product){p->m, p->n, p->k, a, b, target}, has_enough ? alone(share) : share);
    }
}
