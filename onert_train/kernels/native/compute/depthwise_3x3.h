/* The fast path for 3x3 depthwise convolution: the nine weights stay in registers while they slide along
 * a row.
 *
 * A filter row that lies in the padding reads the middle row instead, with zero weights. So an infinite
 * input there gives NaN.
 *
 * A Vector is LANES floats; FOR_EACH_VECTOR declares `remaining`, the floats left in the row.
 * The epilogue's gate, if set, applies the gradient of a clamp such as ReLU. */

/* Without mask registers, this path is only taken when the channels fill whole vectors. */
#define LANES_TO_USE(remaining) (HAS_MASKS ? remaining : LANES)

/* Returns whether the fast path supports this convolution. */
INLINE int can_use_3x3(const WindowParams *conv) {
    const int middle_row_inside = conv->pad_top >= 0 && conv->pad_top <= 1 &&
                                  (conv->oh - 1) * conv->stride_h - conv->pad_top + 1 < conv->h;
    const int is_supported =
        conv->dilation_h * conv->dilation_w == 1 && conv->stride_w <= 2 && !conv->epilogue.addend;
    return conv->kh == 3 && conv->kw == 3 && middle_row_inside && is_supported &&
           (HAS_MASKS || conv->c % LANES == 0);
}

/* The three image rows under the filter. */
typedef struct {
    const float *rows[3];
    Index columns, channels;
} Band;

/* Loads one vector of channels from the band's three pixels in `column`, or zeros if that is padding. */
INLINE void load_column(Vector pixels[3], const Band *band, Index column, Index c, Index remaining) {
    if (__builtin_expect((size_t)column < (size_t)band->columns, 1)) {
        UNROLL for (int i = 0; i < 3; i++) {
            pixels[i] = load(band->rows[i] + column * band->channels + c, remaining);
        }
    } else {
        UNROLL for (int i = 0; i < 3; i++) pixels[i] = SPLAT(0);
    }
}

/* Loads the nine weights, with zeros for each filter row whose entry in `rows` is -1 (padding). */
INLINE void load_weights(Vector w[3][3], const WindowParams *conv, const Index rows[3], Index c,
                         Index remaining) {
    UNROLL for (int t = 0; t < 9; t++) {
        w[t / 3][t % 3] = rows[t / 3] < 0 ? SPLAT(0) : load(conv->filter + t * conv->c + c, remaining);
    }
}

INLINE Band make_band(const float *image, const Index rows[3], Index columns, Index channels) {
    Band band = {.columns = columns, channels};
    UNROLL for (int i = 0; i < 3; i++) {
        band.rows[i] = image + rows[rows[i] < 0 ? 1 : i] * columns * channels;
    }
    return band;
}

/* Returns `sum` plus the products of three pixels with filter column `j`. */
INLINE Vector add_column_products(Vector sum, const Vector pixels[3], const Vector w[3][3], int j) {
    UNROLL for (int i = 0; i < 3; i++) sum += pixels[i] * w[i][j];
    return sum;
}

/* Computes one vector of channels for an output row. Each input column is loaded once and added to every
 * output that reads it: `one_column` and `two_columns` are the partial sums of the next outputs. */
INLINE void slide_filter(const int stride, const WindowParams *conv, const Band band, const Index rows[3],
                         float *y, Index c, Index remaining) {
    const Epilogue epilogue = conv->epilogue;
    const Vector bias = epilogue.bias ? load(epilogue.bias + c, remaining) : SPLAT(0);
    const Vector low = SPLAT(epilogue.low);
    const Vector high = SPLAT(epilogue.high);
    const Index prefetch_offset = conv->stride_h * band.columns * band.channels + c;
    const Index row_size = conv->ow * band.channels;
    const float inverse = epilogue.step ? 1 / epilogue.step : 0;
    Vector w[3][3];
    Vector pixels[3];
    Vector two_columns = bias;
    Vector one_column;
    load_weights(w, conv, rows, c, remaining);
    Index column = -conv->pad_left;
    if (stride == 1) {
        load_column(pixels, &band, column++, c, remaining);
        two_columns = add_column_products(bias, pixels, w, 0);
    }
    load_column(pixels, &band, column++, c, remaining);
    if (stride == 1) two_columns = add_column_products(two_columns, pixels, w, 1);
    one_column = add_column_products(bias, pixels, w, 0);
    for (const float *end = (y += c) + row_size; y < end; y += band.channels) {
        UNROLL for (int i = 0; i < stride * stride; i++) {
            __builtin_prefetch(
                band.rows[2 - i / 2] + (column - 2 + i % 2) * band.channels + prefetch_offset, 0, 2);
        }
        __builtin_prefetch(y + row_size, 1, 2);
        if (stride == 2) {
            load_column(pixels, &band, column++, c, remaining);
            two_columns = add_column_products(one_column, pixels, w, 1);
        }
        load_column(pixels, &band, column++, c, remaining);
        Vector sum = add_column_products(two_columns, pixels, w, 2);
        if (stride == 1) two_columns = add_column_products(one_column, pixels, w, 1);
        one_column = add_column_products(bias, pixels, w, 0);
        if (epilogue.step) sum = ROUND(sum * inverse) * epilogue.step;
        store(y, MIN(high, MAX(low, sum)), remaining);
    }
}

/* Computes one output row. */
NOINLINE void depthwise_3x3(const WindowParams *conv, Index row) {
    const Index rows[3] = {input_row_for(conv, row, 0), input_row_for(conv, row, 1),
                           input_row_for(conv, row, 2)};
    const Band band = make_band(conv->x, rows, conv->w, conv->c);
    float *y = conv->y + row * conv->ow * conv->c;
    FOR_EACH_VECTOR(c, conv->c) {
        if (conv->stride_w == 1) {
            slide_filter(1, conv, band, rows, y, c, LANES_TO_USE(remaining));
        } else {
            slide_filter(2, conv, band, rows, y, c, LANES_TO_USE(remaining));
        }
    }
}

/* Computes all three gradients for one input row, at stride 1 and with an output as large as the input.
 * The nine `dy` around an input pixel give its `dx` and, times its value, its part of `dfilter`. The
 * middle one is summed for `dbias`. */
NOINLINE void depthwise_3x3_gradients(const WindowParams *conv, Index row, float *dfilter, float *dbias) {
    const Index rows[3] = {output_row_for(conv, row, 0), row, output_row_for(conv, row, 2)};
    const Index row_size = conv->w * conv->c;
    const Band band = make_band(conv->dy, rows, conv->w, conv->c);
    const Vector low = SPLAT(conv->epilogue.low);
    const Vector high = SPLAT(conv->epilogue.high);
    const int is_gated = conv->epilogue.gate != NULL;
    FOR_EACH_VECTOR(c, conv->c) {
        const Index count = LANES_TO_USE(remaining);
        Vector w[3][3];
        Vector dw[3][3] = {{{0}}};
        Vector dy[3][3];
        Vector bias = SPLAT(0);
        load_weights(w, conv, rows, c, count);
        const float *x = conv->x + row * row_size + c;
        float *dx = conv->dx + row * row_size + c;
        load_column(dy[1], &band, -1, c, count);
        load_column(dy[0], &band, 0, c, count);
        for (Index p = 0; p < band.columns; p++, x += band.channels, dx += band.channels) {
            __builtin_prefetch(x + row_size, 0, 2);
            __builtin_prefetch(dx + row_size, 1, 2);
            __builtin_prefetch(band.rows[0] + p * band.channels + c + row_size, 0, 2);
            UNROLL for (int i = 0; i < 3; i++) {
                dy[2][i] = dy[1][i];
                dy[1][i] = dy[0][i];
            }
            load_column(dy[0], &band, p + 1, c, count);
            const Vector input = load(x, count);
            Vector sum = SPLAT(0);
            UNROLL for (int j = 0; j < 3; j++) sum = add_column_products(sum, dy[j], w, j);
            UNROLL for (int t = 0; t < 9; t++) dw[t / 3][t % 3] += input * dy[t % 3][t / 3];
            bias += dy[1][1];
            store(dx, is_gated ? apply_gate(sum, input, low, high) : sum, count);
        }
        UNROLL for (int t = 0; t < 9; t++) {
            if (rows[t / 3] >= 0) {
                store(dfilter + t * conv->c + c, load(dfilter + t * conv->c + c, count) + dw[t / 3][t % 3],
                      count);
            }
        }
        if (dbias) store(dbias + c, load(dbias + c, count) + bias, count);
    }
}
