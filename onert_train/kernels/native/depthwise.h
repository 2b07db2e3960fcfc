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
        UNROLL for (int v = 0; v < vectors; v++) {
            Vector weight = AT(tap->weights + c + v * LANES);
            UNROLL for (int p = 0; p < pixels; p++)
                sum[p][v] += weight * AT(x + p * next + v * LANES);
        }
    }
    UNROLL for (int p = 0; p < pixels; p++)
        UNROLL for (int v = 0; v < vectors; v++) {
            Vector result = sum[p][v];
            store_clamped(l->out + (j + p) * l->out_step + c + v * LANES, &result, l->finish.low,
                          l->finish.high);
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

static void depthwise(const void *job, Share share) {
    const Sliding *s = job;
    Range rows = my_range(share, s->n * s->oh, 1);
    for (Index row = rows.start; row < rows.stop; row++) {
        Line line = {share.scratch, 0, s->c, s->ow, s->stride_w, s->w,
                     s->y + row * s->ow * s->c, s->c, s->finish};
        for (Index i = 0; i < s->kh; i++) {
            Index source = source_row(s, row, i);
            for (Index j = 0; source >= 0 && j < s->kw; j++)
                line.taps[line.tap_count++] =
                    (Tap){s->x + source * s->w * s->c, s->filter + (i * s->kw + j) * s->c,
                          j * s->dilation_w - s->left};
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
                         s->dx + (row * s->w + phase) * s->c, s->stride_w * s->c, s->finish};
            for (Index i = 0; i < s->kh; i++) {
                Index reader = reading_row(s, row, i);
                for (Index j = 0; reader >= 0 && j < s->kw; j++) {
                    Index shifted = phase + s->left - j * s->dilation_w;
                    if (shifted % s->stride_w == 0)
                        line.taps[line.tap_count++] =
                            (Tap){s->dy + reader * s->ow * s->c,
                                  s->filter + (i * s->kw + j) * s->c, shifted / s->stride_w};
                }
            }
            sum_line(line);
        }
}

INLINE void add_products(const int vectors, const float *x, Index x_step, const float *dy,
                         Index dy_step, Index count, float *dw) {
    Vector sum[4] = {{0}};
    for (; count > 0; count--, x += x_step, dy += dy_step)
        UNROLL for (int v = 0; v < vectors; v++) sum[v] += AT(x + v * LANES) * AT(dy + v * LANES);
    UNROLL for (int v = 0; v < vectors; v++) AT(dw + v * LANES) += sum[v];
}

static void depthwise_weight_gradient(const void *job, Share share) {
    const Sliding *s = job;
    const Index channels = s->c, x_step = s->stride_w * channels;
    Range rows = my_range(share, s->n * s->oh, 1);
    for (Index row = rows.start; row < rows.stop; row++)
        for (Index i = 0; i < s->kh; i++) {
            Index source = source_row(s, row, i);
            for (Index j = 0; source >= 0 && j < s->kw; j++) {
                Range inside = columns_inside(s, j);
                Index count = inside.stop - inside.start, c = 0;
                if (count <= 0) continue;
                const float *x = s->x + (source * s->w + source_column(s, inside.start, j)) * channels;
                const float *dy = s->dy + (row * s->ow + inside.start) * channels;
                float *dw = share.sums + (i * s->kw + j) * channels;
                for (; c + 4 * LANES <= channels; c += 4 * LANES)
                    add_products(4, x + c, x_step, dy + c, channels, count, dw + c);
                for (; c + 2 * LANES <= channels; c += 2 * LANES)
                    add_products(2, x + c, x_step, dy + c, channels, count, dw + c);
                for (; c + LANES <= channels; c += LANES)
                    add_products(1, x + c, x_step, dy + c, channels, count, dw + c);
                for (; c < channels; c++)
                    for (Index p = 0; p < count; p++) dw[c] += x[p * x_step + c] * dy[p * channels + c];
            }
        }
}
