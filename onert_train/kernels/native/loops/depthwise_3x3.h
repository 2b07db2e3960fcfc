/* The usual depthwise filter, whose nine weights stay in registers while they slide along a line.
 *
 * A filter row that lies in the padding reads the middle row instead, with weights of zero. So
 * there an infinite cell gives NaN. */

/* Without masks, these loops take only whole vectors. */
#define WHOLE_VECTOR(left) (HAS_MASKS ? left : LANES)

INLINE int is_3x3(const Sliding *s) {
    const int is_inside = s->top >= 0 && s->top <= 1 && (s->oh - 1) * s->stride_h - s->top + 1 < s->h;
    const int is_plain = s->dilation_h * s->dilation_w == 1 && s->stride_w <= 2 && !s->finish.addend;
    return s->kh == 3 && s->kw == 3 && is_inside && is_plain && (HAS_MASKS || s->c % LANES == 0);
}

typedef struct {
    const float *lines[3];
    Index columns, channels;
} Band;

INLINE void load_column(Vector cells[3], const Band *b, Index column, Index c, Index left) {
    if (__builtin_expect((size_t)column < (size_t)b->columns, 1))
        UNROLL for (int i = 0; i < 3; i++) cells[i] = load(b->lines[i] + column * b->channels + c, left);
    else UNROLL for (int i = 0; i < 3; i++) cells[i] = SPLAT(0);
}

INLINE void load_weights(Vector w[3][3], const Sliding *s, const Index rows[3], Index c, Index left) {
    UNROLL for (int t = 0; t < 9; t++) w[t / 3][t % 3] = rows[t / 3] < 0 ? SPLAT(0) : load(s->filter + t * s->c + c, left);
}

INLINE Band band_of(const float *image, const Index rows[3], Index columns, Index channels) {
    Band b = {.columns = columns, channels};
    UNROLL for (int i = 0; i < 3; i++) b.lines[i] = image + rows[rows[i] < 0 ? 1 : i] * columns * channels;
    return b;
}

INLINE Vector column_sum(Vector sum, const Vector cells[3], const Vector w[3][3], int j) {
    UNROLL for (int i = 0; i < 3; i++) sum += cells[i] * w[i][j];
    return sum;
}

/* Each loaded column adds to all results that read it, which wait in `nearly` and `begun`. */
INLINE void slide(const int stride, const Sliding *s, const Band b, const Index rows[3], float *y, Index c, Index left) {
    const Finish f = s->finish;
    const Vector bias = f.bias ? load(f.bias + c, left) : SPLAT(0), low = SPLAT(f.low), high = SPLAT(f.high);
    const Index ahead = s->stride_h * b.columns * b.channels + c, line = s->ow * b.channels;
    const float inverse = f.step ? 1 / f.step : 0;
    Vector w[3][3], cells[3], nearly = bias, begun;
    load_weights(w, s, rows, c, left);
    Index column = -s->left;
    if (stride == 1) load_column(cells, &b, column++, c, left), nearly = column_sum(bias, cells, w, 0);
    load_column(cells, &b, column++, c, left);
    if (stride == 1) nearly = column_sum(nearly, cells, w, 1);
    begun = column_sum(bias, cells, w, 0);
    for (const float *end = (y += c) + line; y < end; y += b.channels) {
        UNROLL for (int i = 0; i < stride * stride; i++)
            __builtin_prefetch(b.lines[2 - i / 2] + (column - 2 + i % 2) * b.channels + ahead, 0, 2);
        __builtin_prefetch(y + line, 1, 2);
        if (stride == 2) load_column(cells, &b, column++, c, left), nearly = column_sum(begun, cells, w, 1);
        load_column(cells, &b, column++, c, left);
        Vector sum = column_sum(nearly, cells, w, 2);
        if (stride == 1) nearly = column_sum(begun, cells, w, 1);
        begun = column_sum(bias, cells, w, 0);
        if (f.step) sum = ROUND(sum * inverse) * f.step;
        store(y, MIN(high, MAX(low, sum)), left);
    }
}

APART void depthwise_3x3(const Sliding *s, Index row) {
    const Index rows[3] = {source_row(s, row, 0), source_row(s, row, 1), source_row(s, row, 2)};
    const Band b = band_of(s->x, rows, s->w, s->c);
    float *y = s->y + row * s->ow * s->c;
    ALONG(c, s->c) {
        if (s->stride_w == 1) slide(1, s, b, rows, y, c, WHOLE_VECTOR(left));
        else slide(2, s, b, rows, y, c, WHOLE_VECTOR(left));
    }
}

/* At stride 1 and with an output as large as the input, an input cell's nine gradients give its own,
 * and with its value those of the weights. The middle one is summed for the bias. */
APART void depthwise_3x3_gradients(const Sliding *s, Index row, float *dfilter, float *dbias) {
    const Index rows[3] = {reading_row(s, row, 0), row, reading_row(s, row, 2)}, line = s->w * s->c;
    const Band b = band_of(s->dy, rows, s->w, s->c);
    const Vector low = SPLAT(s->finish.low), high = SPLAT(s->finish.high);
    const int is_gated = s->finish.gate != NULL;
    ALONG(c, s->c) {
        const Index count = WHOLE_VECTOR(left);
        Vector w[3][3], dw[3][3] = {{{0}}}, dy[3][3], bias = SPLAT(0);
        load_weights(w, s, rows, c, count);
        const float *x = s->x + row * line + c;
        float *dx = s->dx + row * line + c;
        load_column(dy[1], &b, -1, c, count), load_column(dy[0], &b, 0, c, count);
        for (Index p = 0; p < b.columns; p++, x += b.channels, dx += b.channels) {
            __builtin_prefetch(x + line, 0, 2), __builtin_prefetch(dx + line, 1, 2);
            __builtin_prefetch(b.lines[0] + p * b.channels + c + line, 0, 2);
            UNROLL for (int i = 0; i < 3; i++) dy[2][i] = dy[1][i], dy[1][i] = dy[0][i];
            load_column(dy[0], &b, p + 1, c, count);
            const Vector cell = load(x, count);
            Vector sum = SPLAT(0);
            UNROLL for (int j = 0; j < 3; j++) sum = column_sum(sum, dy[j], w, j);
            UNROLL for (int t = 0; t < 9; t++) dw[t / 3][t % 3] += cell * dy[t % 3][t / 3];
            bias += dy[1][1];
            store(dx, is_gated ? passed(sum, cell, low, high) : sum, count);
        }
        UNROLL for (int t = 0; t < 9; t++)
            if (rows[t / 3] >= 0) store(dfilter + t * s->c + c, load(dfilter + t * s->c + c, count) + dw[t / 3][t % 3], count);
        if (dbias) store(dbias + c, load(dbias + c, count) + bias, count);
    }
}
