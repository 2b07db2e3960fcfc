/* What happens to sums on their way from the registers to memory. */

/* Where a block of results goes. Its first is `out[cell]`, and belongs to `channel`. */
typedef struct {
    float *out;
    Index cell, channel, row;
    Finish finish;
    Index ahead; /* from a cell to one that is due soon, which is then asked for */
} Target;

INLINE int clamps(const Finish *f) { return f->low > -INFINITY || f->high < INFINITY; }
INLINE Vector passed(Vector x, Vector gate, Vector low, Vector high) { return WHERE((gate > low) & (gate < high), x); }

#define EACH_SUM UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
#define LEFT (v + 1 < vectors ? LANES : left)

/* Visits each sum with its `cell` of an array that is laid out like the results. */
#define EACH_CELL_OF(array, statement) \
    do { \
        __auto_type line = array + first; \
        UNROLL for (int r = 0; r < rows; r++, line += row) { \
            OPAQUE(line); \
            UNROLL for (int v = 0; v < vectors; v++) { \
                __auto_type cell = line + v * LANES; \
                if (v * LANES % LINE == 0) __builtin_prefetch(cell + ahead); \
                statement; \
            } \
        } \
    } while (0)

/* Each test is made once for the whole block, which lies `down` and `across` from the target's
 * first result. Its last vector has `left` cells. Clamps keep NaN, so that divergence is noticed. */
INLINE void finish_block(const int rows, const int vectors, Vector sums[][VECTORS], const Target *t,
                         Index down, Index across, Index left) {
    const Finish *f = &t->finish;
    const Index row = t->row, first = t->cell + down * row + across, ahead = t->ahead;
    const Vector low = SPLAT(f->low), high = SPLAT(f->high);
    if (f->bias) EACH_SUM sums[r][v] += load(f->bias + t->channel + across + v * LANES, LEFT);
    if (f->addend) EACH_CELL_OF(f->addend, sums[r][v] += load(cell, LEFT));
    if (f->step) {
        const float step = f->step, inverse = 1 / step;
        EACH_SUM sums[r][v] = ROUND(sums[r][v] * inverse) * step;
    }
    if (f->gate) EACH_CELL_OF(f->gate, sums[r][v] = passed(sums[r][v], load(cell, LEFT), low, high));
    else if (clamps(f)) EACH_SUM sums[r][v] = MIN(high, MAX(low, sums[r][v]));
    EACH_CELL_OF(t->out, store(cell, sums[r][v], LEFT));
}

INLINE void finish_one(Vector sum, const Target *t, Index down, Index across, Index left) {
    finish_block(1, 1, (Vector[1][VECTORS]){{sum}}, t, down, across, left);
}

APART void finish_row(const float *sums, Index count, const Target *t, Index down, Index across) {
    Index i = 0;
    for (; i + VECTORS * LANES <= count; i += VECTORS * LANES) {
        Vector block[1][VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) block[0][v] = AT(sums + i + v * LANES);
        finish_block(1, VECTORS, block, t, down, across + i, LANES);
    }
    ALONG(j, count - i) finish_one(load(sums + i + j, left), t, down, across + i + j, left);
}

static void finish(const void *job, Share share) {
    const Cells *c = job;
    const Target target = {c->y, .row = c->columns, .finish = c->finish};
    const int by_rows = c->finish.bias != NULL;
    const Range mine = by_rows ? my_range(share, c->rows, 1) : my_range(share, c->rows * c->columns, LINE);
    if (!by_rows) return finish_row(c->x + mine.start, length(mine), &target, 0, mine.start);
    for (Index r = mine.start; r < mine.stop; r++)
        finish_row(c->x + r * c->columns, c->columns, &target, r, 0);
}

/* Taking several rows at once saves loads and stores of the sums. */
APART void add_columns_to(float *sums, const float *dy, Index row, Range rows, Range columns) {
    sums += columns.start, dy += columns.start;
    Index r = rows.start;
    for (; r + 8 <= rows.stop; r += 8)
        ALONG(i, length(columns)) {
            Vector sum = SPLAT(0);
            UNROLL for (int j = 0; j < 8; j++) sum += load(dy + (r + j) * row + i, left);
            store(sums + i, load(sums + i, left) + sum, left);
        }
    for (; r < rows.stop; r++)
        ALONG(i, length(columns)) store(sums + i, load(sums + i, left) + load(dy + r * row + i, left), left);
}

static void bias_gradient(const void *job, Share share) {
    const Cells *c = job;
    add_columns_to(share.sums[0], c->dy, c->columns, my_range(share, c->rows, 8), (Range){0, c->columns});
}
