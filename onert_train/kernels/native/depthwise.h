/* Depthwise convolution, vectorised over channels. The forward pass and the input gradient are the
 * same sum over taps; they differ in which source cells a line of results reads. */
enum { PIXELS = 4 };

typedef struct {
    Tap *taps;
    Index tap_count, channels;
    Index count, step, size; /* results in the line; source columns between two, and in all */
    float *out;
    Index out_step;
    Finish finish;
    Index ahead; /* from a source cell to the same one for the next line */
} Line;

/* `pixels` neighbouring results share each loaded weight. Only a single one can touch padding. */
INLINE void sum_taps(const int pixels, const int vectors, const Line *l, Index j, Index c) {
    Vector sum[PIXELS][2];
    UNROLL for (int p = 0; p < pixels; p++)
        UNROLL for (int v = 0; v < vectors; v++)
            sum[p][v] = l->finish.bias ? AT(l->finish.bias + c + v * LANES) : SPLAT(0);
    const Index next = l->step * l->channels;
    for (const Tap *tap = l->taps; tap < l->taps + l->tap_count; tap++) {
        Index column = j * l->step + tap->offset;
        if (pixels == 1 && (column < 0 || column >= l->size)) continue;
        const float *x = tap->row + column * l->channels + c;
        if (tap->fetches)
            UNROLL for (int p = 0; p < pixels; p++) __builtin_prefetch(x + p * next + l->ahead, 0, 2);
        UNROLL for (int v = 0; v < vectors; v++) {
            Vector weight = AT(tap->weights + c + v * LANES);
            UNROLL for (int p = 0; p < pixels; p++)
                sum[p][v] += weight * AT(x + p * next + v * LANES);
        }
    }
    const Vector low = SPLAT(l->finish.low), high = SPLAT(l->finish.high);
    const Index out_step = l->out_step;
    float *out = l->out + j * out_step + c;
    UNROLL for (int p = 0; p < pixels; p++, out += out_step) {
        __builtin_prefetch(out + 2 * PIXELS * out_step, 1);
        UNROLL for (int v = 0; v < vectors; v++) AT(out + v * LANES) = CLAMP(sum[p][v], low, high);
    }
}

static void sum_taps_of_one_channel(const Line *l, Index j, Index c) {
    float sum = l->finish.bias ? l->finish.bias[c] : 0;
    for (const Tap *tap = l->taps; tap < l->taps + l->tap_count; tap++) {
        Index column = j * l->step + tap->offset;
        if (column >= 0 && column < l->size)
            sum += tap->weights[c] * tap->row[column * l->channels + c];
    }
    l->out[j * l->out_step + c] = clamp_one(sum, l->finish.low, l->finish.high);
}

INLINE void sum_channels(const int pixels, const Line *l, Index j) {
    Index c = 0;
    for (; c + 2 * LANES <= l->channels; c += 2 * LANES) sum_taps(pixels, 2, l, j, c);
    for (; c + LANES <= l->channels; c += LANES) sum_taps(pixels, 1, l, j, c);
    for (; c < l->channels; c++)
        for (int p = 0; p < pixels; p++) sum_taps_of_one_channel(l, j + p, c);
}

static void sum_line(const Line line) {
    Index lowest = 0, highest = 0;
    for (Index t = 0; t < line.tap_count; t++) {
        lowest = smaller(lowest, line.taps[t].offset);
        highest = larger(highest, line.taps[t].offset);
    }
    for (Index j = 0; j < line.count;) {
        int inside = j + PIXELS <= line.count && j * line.step + lowest >= 0 &&
                     (j + PIXELS - 1) * line.step + highest < line.size;
        if (inside) sum_channels(PIXELS, &line, j), j += PIXELS;
        else sum_channels(1, &line, j), j += 1;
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
        Line line = {share.scratch, 0, s->c, s->ow, s->stride_w, s->w,
                     s->y + row * s->ow * s->c, s->c, s->finish, s->stride_h * s->w * s->c};
        for (Index i = 0; i < s->kh; i++) {
            Index source = source_row(s, row, i);
            for (Index j = 0; source >= 0 && j < s->kw; j++)
                line.taps[line.tap_count++] =
                    (Tap){s->x + source * s->w * s->c, s->filter + (i * s->kw + j) * s->c,
                          j * s->dilation_w - s->left, reads_first(s, i, j)};
        }
        sum_line(line);
    }
}

/* Input columns that are a stride apart are read through the same taps, so each such phase of a
 * row is one line. */
static void depthwise_input_gradient(const void *job, Share share) {
    const Sliding *s = job;
    Range rows = my_range(share, s->n * s->h, 1);
    for (Index row = rows.start; row < rows.stop; row++)
        for (Index phase = 0; phase < smaller(s->stride_w, s->w); phase++) {
            Line line = {share.scratch, 0, s->c, divide_up(s->w - phase, s->stride_w), 1, s->ow,
                         s->dx + (row * s->w + phase) * s->c, s->stride_w * s->c, s->finish,
                         s->ow * s->c};
            for (Index i = 0; i < s->kh; i++) {
                Index reader = reading_row(s, row, i);
                for (Index j = 0; reader >= 0 && j < s->kw; j++) {
                    Index shifted = phase + s->left - j * s->dilation_w;
                    if (shifted % s->stride_w == 0)
                        line.taps[line.tap_count++] =
                            (Tap){s->dy + reader * s->ow * s->c,
                                  s->filter + (i * s->kw + j) * s->c, shifted / s->stride_w,
                                  i == 0 && j == 0};
                }
            }
            sum_line(line);
        }
}

/* Part of an output row, and the cells that it reads through neighbouring filter columns. */
typedef struct {
    const float *x, *dy;
    float *dw;
    Index count, ahead;
} Products;

/* Up to three filter columns share each loaded gradient. */
INLINE void add_products(const int taps, const int vectors, const Sliding *s, Products run, Index c) {
    const Index channels = s->c, x_step = s->stride_w * channels, tap_step = s->dilation_w * channels;
    const float *x = run.x + c, *dy = run.dy + c;
    Vector sum[3][4] = {{{0}}};
    for (Index p = run.count; p > 0; p--, x += x_step, dy += channels)
        UNROLL for (int v = 0; v < vectors; v++) {
            if (run.ahead && v * LANES % LINE == 0) {
                __builtin_prefetch(x + run.ahead + v * LANES, 0, 2);
                if (s->stride_w > 1) __builtin_prefetch(x + run.ahead + channels + v * LANES, 0, 2);
            }
            Vector gradient = AT(dy + v * LANES);
            UNROLL for (int t = 0; t < taps; t++) sum[t][v] += gradient * AT(x + t * tap_step + v * LANES);
        }
    UNROLL for (int t = 0; t < taps; t++)
        UNROLL for (int v = 0; v < vectors; v++) AT(run.dw + t * channels + c + v * LANES) += sum[t][v];
}

INLINE void add_channels(const int taps, const Sliding *s, Products run) {
    Index c = 0;
    for (; c + 4 * LANES <= s->c; c += 4 * LANES) add_products(taps, 4, s, run, c);
    for (; c + 2 * LANES <= s->c; c += 2 * LANES) add_products(taps, 2, s, run, c);
    for (; c + LANES <= s->c; c += LANES) add_products(taps, 1, s, run, c);
    for (; c < s->c; c++)
        for (int t = 0; t < taps; t++)
            for (Index p = 0; p < run.count; p++)
                run.dw[t * s->c + c] +=
                    run.x[(p * s->stride_w + t * s->dilation_w) * s->c + c] * run.dy[p * s->c + c];
}

/* `row` holds the starts of the image's, the gradient's and the filter's row. */
static void add_columns(const Sliding *s, Products row, Index j, Index taps, Range columns) {
    if (length(columns) <= 0) return;
    Products run = {row.x + source_column(s, columns.start, j) * s->c, row.dy + columns.start * s->c,
                    row.dw + j * s->c, length(columns), row.ahead};
    if (taps == 3) add_channels(3, s, run);
    else add_channels(1, s, run);
}

static void depthwise_weight_gradient(const void *job, Share share) {
    const Sliding *s = job;
    Range rows = my_range(share, s->n * s->oh, 1);
    for (Index r = rows.start; r < rows.stop; r++)
        for (Index i = 0; i < s->kh; i++) {
            const Index source = source_row(s, r, i);
            for (Index j = 0, taps; source >= 0 && j < s->kw; j += taps) {
                Products row = {s->x + source * s->w * s->c, s->dy + r * s->ow * s->c,
                                share.sums + i * s->kw * s->c, 0,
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
