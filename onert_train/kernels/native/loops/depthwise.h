/* Depthwise convolution, vectorised over channels. The forward pass and the input gradient are the
 * same sum over taps; they differ in which source cells a line of results reads. */
enum { PIXELS = 4, ABREAST = VECTORS > 2 ? 3 : 2 };

typedef struct {
    Tap *taps;
    Index tap_count, channels;
    Index count, step, size; /* results in the line; source columns between two, and in all */
    Index ahead;             /* from a source cell to the same one for the next line */
    Target target;
} Line;

/* `rows` neighbouring results share each loaded weight. Only a single one can touch padding. */
INLINE void sum_taps(const int rows, const int vectors, const Line *l, Index j, Index c, Index left) {
    Vector sums[PIXELS][VECTORS];
    EACH_SUM sums[r][v] = SPLAT(0);
    const Index next = l->step * l->channels;
    for (const Tap *tap = l->taps; tap < l->taps + l->tap_count; tap++) {
        Index column = j * l->step + tap->offset;
        if (rows == 1 && (column < 0 || column >= l->size)) continue;
        const float *x = tap->row + column * l->channels + c;
        if (tap->fetches) EACH_SUM
            if (v * LANES % LINE == 0) __builtin_prefetch(x + r * next + v * LANES + l->ahead, 0, 2);
        EACH_SUM sums[r][v] += load(tap->weights + c + v * LANES, left) * load(x + r * next + v * LANES, left);
    }
    finish_block(rows, vectors, sums, &l->target, j, c, left);
}

INLINE void sum_channels(const int pixels, const Line *l, Index j) {
    Index c = 0;
    for (; c + ABREAST * LANES <= l->channels; c += ABREAST * LANES) sum_taps(pixels, ABREAST, l, j, c, LANES);
    for (; ABREAST > 2 && c + 2 * LANES <= l->channels; c += 2 * LANES) sum_taps(pixels, 2, l, j, c, LANES);
    for (; c < l->channels; c += LANES) sum_taps(pixels, 1, l, j, c, l->channels - c);
}

APART void sum_line(const Line *line) {
    Index lowest = 0, highest = 0;
    for (Index t = 0; t < line->tap_count; t++) {
        lowest = smaller(lowest, line->taps[t].offset);
        highest = larger(highest, line->taps[t].offset);
    }
    for (Index j = 0; j < line->count;) {
        int inside = j + PIXELS <= line->count && j * line->step + lowest >= 0 &&
                     (j + PIXELS - 1) * line->step + highest < line->size;
        if (inside) sum_channels(PIXELS, line, j), j += PIXELS;
        else sum_channels(1, line, j), j += 1;
    }
}

/* Whether the filter meets each of its cells for the first time at this position. Such a tap asks
 * for the next line's cells, because strided reads from main memory are not foreseen otherwise. */
INLINE int reads_first(const Sliding *s, Index i, Index j) {
    return i >= s->kh - s->stride_h && j < s->stride_w;
}

static void depthwise(const void *job, Share share) {
    const Sliding *s = job;
    Range rows = my_range(share, s->n * s->oh, 1);
    for (Index row = rows.start; row < rows.stop; row++) {
        if (is_3x3(s) && !s->finish.gate) {
            depthwise_3x3(s, row);
            continue;
        }
        Line line = {(Tap *)share.scratch, 0, s->c, s->ow, s->stride_w, s->w, s->stride_h * s->w * s->c,
                     {s->y, row * s->ow * s->c, 0, s->c, s->finish, 2 * PIXELS * s->c}};
        for (Index i = 0; i < s->kh; i++) {
            Index source = source_row(s, row, i);
            for (Index j = 0; source >= 0 && j < s->kw; j++)
                line.taps[line.tap_count++] =
                    (Tap){s->x + source * s->w * s->c, s->filter + (i * s->kw + j) * s->c,
                          j * s->dilation_w - s->left, reads_first(s, i, j)};
        }
        sum_line(&line);
    }
}

/* Input columns that are a stride apart are read through the same taps, so each such phase of a
 * row is one line. */
static void input_gradient_row(const Sliding *s, Index row, Tap *taps) {
    for (Index phase = 0; phase < smaller(s->stride_w, s->w); phase++) {
        Line line = {taps, 0, s->c, divide_up(s->w - phase, s->stride_w), 1, s->ow, s->ow * s->c,
                     {s->dx, (row * s->w + phase) * s->c, 0, s->stride_w * s->c, s->finish, 2 * PIXELS * s->stride_w * s->c}};
        for (Index i = 0; i < s->kh; i++) {
            Index reader = reading_row(s, row, i);
            for (Index j = 0; reader >= 0 && j < s->kw; j++) {
                int shifted = phase + s->left - j * s->dilation_w, stride = s->stride_w;
                if (shifted % stride == 0)
                    taps[line.tap_count++] = (Tap){s->dy + reader * s->ow * s->c, s->filter + (i * s->kw + j) * s->c,
                                                   shifted / stride, i == 0 && j == 0};
            }
        }
        sum_line(&line);
    }
}

/* Part of an output row, and the cells that it reads through neighbouring filter columns. */
typedef struct {
    const float *x, *dy;
    float *dw;
    Index count, ahead;
} Run;

/* Up to three filter columns share each loaded gradient. */
INLINE void add_products(const int taps, const int vectors, const Sliding *s, Run run, Index c, Index left) {
    const Index channels = s->c, x_step = s->stride_w * channels, tap_step = s->dilation_w * channels;
    const float *x = run.x + c, *dy = run.dy + c;
    Vector sum[3][4] = {{{0}}};
    for (Index p = run.count; p > 0; p--, x += x_step, dy += channels)
        UNROLL for (int v = 0; v < vectors; v++) {
            if (run.ahead && v * LANES % LINE == 0) {
                __builtin_prefetch(x + run.ahead + v * LANES, 0, 2);
                if (s->stride_w > 1) __builtin_prefetch(x + run.ahead + channels + v * LANES, 0, 2);
            }
            Vector gradient = load(dy + v * LANES, left);
            UNROLL for (int t = 0; t < taps; t++) sum[t][v] += gradient * load(x + t * tap_step + v * LANES, left);
        }
    UNROLL for (int t = 0; t < taps; t++)
        UNROLL for (int v = 0; v < vectors; v++) {
            float *dw = run.dw + t * channels + c + v * LANES;
            store(dw, load(dw, left) + sum[t][v], left);
        }
}

INLINE void add_channels(const int taps, const Sliding *s, Run run) {
    Index c = 0;
    for (; c + 4 * LANES <= s->c; c += 4 * LANES) add_products(taps, 4, s, run, c, LANES);
    for (; c + 2 * LANES <= s->c; c += 2 * LANES) add_products(taps, 2, s, run, c, LANES);
    for (; c < s->c; c += LANES) add_products(taps, 1, s, run, c, s->c - c);
}

/* `row` holds the starts of the image's, the gradient's and the filter's row. */
APART void add_columns(const Sliding *s, Run row, Index j, Index taps, Range columns) {
    if (length(columns) <= 0) return;
    Run run = {row.x + source_column(s, columns.start, j) * s->c, row.dy + columns.start * s->c,
               row.dw + j * s->c, length(columns), row.ahead};
    if (taps == 3) add_channels(3, s, run);
    else add_channels(1, s, run);
}

static void weight_gradient_row(const Sliding *s, Index r, float *total) {
    for (Index i = 0; i < s->kh; i++) {
        const Index source = source_row(s, r, i);
        for (Index j = 0, taps; source >= 0 && j < s->kw; j += taps) {
            Run row = {s->x + source * s->w * s->c, s->dy + r * s->ow * s->c, total + i * s->kw * s->c, 0,
                       reads_first(s, i, j) ? s->stride_h * s->w * s->c : 0};
            taps = j + 3 <= s->kw ? 3 : 1;
            Range all = {columns_inside(s, j).start, columns_inside(s, j + taps - 1).stop};
            all.stop = larger(all.start, all.stop);
            add_columns(s, row, j, taps, all);
            for (Index t = j; taps > 1 && t < j + taps; t++) { /* what only some taps reach */
                Range own = columns_inside(s, t);
                add_columns(s, row, t, 1, (Range){own.start, smaller(own.stop, all.start)});
                add_columns(s, row, t, 1, (Range){larger(own.start, all.stop), own.stop});
            }
        }
    }
}

/* The three gradients go down the image together, so that each cell comes from memory once. */
static void depthwise_gradients(const void *job, Share share) {
    const Sliding *s = job;
    const Range rows = my_range(share, s->n * s->oh, 1), line = {0, s->ow}, channels = {0, s->c};
    const int keeps_size = s->stride_h * s->stride_w == 1 && s->top == 1 && s->left == 1 && s->h == s->oh && s->w == s->ow;
    const int is_plain = !s->finish.bias && !s->finish.step && (s->finish.gate ? s->finish.gate == s->x : !clamps(&s->finish));
    /* It takes 31 registers. */
    const int is_joint = VECTORS > 2 && is_3x3(s) && keeps_size && is_plain && s->dx && share.sums[0];
    for (Index r = rows.start; r < rows.stop; r++) {
        if (is_joint) {
            depthwise_3x3_gradients(s, r, share.sums[0], share.sums[1]);
            continue;
        }
        if (share.sums[0]) weight_gradient_row(s, r, share.sums[0]);
        if (share.sums[1]) add_columns_to(share.sums[1], s->dy + r * s->ow * s->c, s->c, line, channels);
        for (Index row = quotient(r * s->h, s->oh), stop = quotient((r + 1) * s->h, s->oh); s->dx && row < stop; row++)
            input_gradient_row(s, row, (Tap *)share.scratch);
    }
}
