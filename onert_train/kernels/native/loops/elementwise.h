/* Copies and arithmetic between arrays that broadcast, rows of a table, and rounding. */
typedef enum { COPY, ADD, SUBTRACT, MULTIPLY } Arithmetic;

#define COMBINED(kind, a, b) (kind == COPY ? (a) : kind == ADD ? (a) + (b) : kind == SUBTRACT ? (a) - (b) : (a) * (b))

INLINE void combine_run(const Arithmetic kind, const float *a, Index a_step, const float *b, Index b_step,
                        float *out, Index out_step, Index count) {
    if (out_step == 1 && (a_step | b_step | 1) == 1)
        ALONG(i, count) {
            const Vector x = a_step ? load(a + i, left) : SPLAT(*a);
            store(out + i, COMBINED(kind, x, b_step ? load(b + i, left) : SPLAT(*b)), left);
        }
    else
        for (Index i = 0; i < count; i++) out[i * out_step] = COMBINED(kind, a[i * a_step], b[i * b_step]);
}

/* There are at least two axes. A part may start and end inside a row. */
INLINE void combine(const Arithmetic kind, const Pairs *p, Share share) {
    const int last = p->axes.rank - 1;
    const Index columns = p->axes.shape[last], rows = p->axes.shape[last - 1];
    const Index *a_steps = p->a.strides + last, *b_steps = p->b.strides + last, *steps = p->out.strides + last;
    const Range mine = my_range(share, p->axes.count, LINE);
    for (Index i = mine.start, count; i < mine.stop; i += count) {
        const float *a = item(&p->axes, &p->a, i), *b = item(&p->axes, &p->b, i);
        float *out = item(&p->axes, &p->out, i);
        const Index width = smaller(columns - i % columns, mine.stop - i);
        const Index height = width < columns ? 1 : smaller(rows - i / columns % rows, (mine.stop - i) / columns);
        count = height * width;
        if (kind == COPY && *steps == 1 && (*a_steps == 1 || (*a_steps && a_steps[-1] == 1)))
            copy_matrix((Matrix){a, a_steps[-1], *a_steps}, height, width, out, steps[-1]);
        else for (Index r = 0; r < height; r++)
            combine_run(kind, a + r * a_steps[-1], *a_steps, b + r * b_steps[-1], *b_steps, out + r * steps[-1], *steps, width);
    }
}

static void copy(const void *job, Share share) { combine(COPY, job, share); }
static void add(const void *job, Share share) { combine(ADD, job, share); }
static void subtract(const void *job, Share share) { combine(SUBTRACT, job, share); }
static void multiply(const void *job, Share share) { combine(MULTIPLY, job, share); }

/* A row may be picked twice, so a part owns rows of the table. */
static void add_rows(const void *job, Share share) {
    const Lookup *l = job;
    const Range mine = my_range(share, l->table_rows, 1);
    for (Index r = 0; r < l->rows; r++) {
        if (l->picks[r] < mine.start || l->picks[r] >= mine.stop) continue;
        float *row = l->table + l->picks[r] * l->columns;
        combine_run(ADD, row, 1, l->y + r * l->columns, 1, row, 1, l->columns);
    }
}

INLINE Vector nearest(Vector x, Vector step, Vector least, Vector most) {
    return MIN(most, MAX(least, ROUND(x / step))) * step;
}

static void round_channels(const void *job, Share share) {
    const Rounding r = *(const Rounding *)job;
    const Index columns = r.inner > 1 ? r.inner : r.channels;
    const Range rows = my_range(share, r.outer * r.channels * r.inner / columns, 1);
    for (Index row = rows.start; row < rows.stop; row++) {
        const float *x = r.x + row * columns;
        float *y = r.y + row * columns;
        const Index c = row % r.channels;
        if (r.inner > 1) ALONG(i, columns)
            store(y + i, nearest(load(x + i, left), SPLAT(r.step[c]), SPLAT(r.least[c]), SPLAT(r.most[c])), left);
        else ALONG(i, columns)
            store(y + i, nearest(load(x + i, left), load(r.step + i, left), load(r.least + i, left), load(r.most + i, left)), left);
    }
}
