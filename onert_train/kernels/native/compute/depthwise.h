/* Depthwise convolution and its gradients, vectorized over channels. A "tap" is one filter position. The
 * forward pass and the input gradient are the same sum over taps; they differ in which pixels the taps
 * read.
 *
 * A Chunk is one thread's part of a kernel call, and its `sums` are its own accumulators, which
 * are added up afterwards. LANES is the number of floats in a SIMD vector, and `remaining` the
 * channels left to load. */

/* The register tile: neighbouring pixels, and vectors of channels. */
enum { TILE_PIXELS = 4, TILE_VECTORS = NR_VECTORS > 2 ? 3 : 2 };

/* One row of results, described as a sum over taps. */
typedef struct {
    Tap *taps;
    Index tap_count, channels;
    Index count; /* pixels to compute */
    Index step;  /* input columns between two of them */
    Index input_width;
    Index prefetch_offset; /* from an input element to the same one for the next row */
    Output target;
} RowSum;

/* Computes a tile of `rows` pixels from pixel `j` and channel `c` on. The pixels share each loaded
 * weight. Only a tile of one pixel may touch padding. */
INLINE void sum_taps(const int rows, const int vectors, const RowSum *line, Index j, Index c,
                     Index remaining) {
    Vector sums[TILE_PIXELS][NR_VECTORS];
    FOR_EACH_SUM(r, v) sums[r][v] = SPLAT(0);
    const Index pixel_stride = line->step * line->channels;
    for (const Tap *tap = line->taps; tap < line->taps + line->tap_count; tap++) {
        Index column = j * line->step + tap->offset;
        if (rows == 1 && (column < 0 || column >= line->input_width)) continue;
        const float *x = tap->input_row + column * line->channels + c;
        if (tap->prefetches) {
            FOR_EACH_SUM(r, v) {
                if (v * LANES % CACHE_LINE == 0) {
                    __builtin_prefetch(x + r * pixel_stride + v * LANES + line->prefetch_offset, 0, 2);
                }
            }
        }
        FOR_EACH_SUM(r, v) {
            sums[r][v] += load(tap->weights + c + v * LANES, remaining) *
                          load(x + r * pixel_stride + v * LANES, remaining);
        }
    }
    store_tile(rows, vectors, sums, &line->target, j, c, remaining);
}

/* Computes all channels of `pixels` pixels from pixel `j` on. */
INLINE void sum_channels(const int pixels, const RowSum *line, Index j) {
    Index c = 0;
    for (; c + TILE_VECTORS * LANES <= line->channels; c += TILE_VECTORS * LANES) {
        sum_taps(pixels, TILE_VECTORS, line, j, c, LANES);
    }
    for (; TILE_VECTORS > 2 && c + 2 * LANES <= line->channels; c += 2 * LANES) {
        sum_taps(pixels, 2, line, j, c, LANES);
    }
    for (; c < line->channels; c += LANES) sum_taps(pixels, 1, line, j, c, line->channels - c);
}

/* Computes a row: in full tiles where no tap touches padding, and pixel by pixel at the edges. */
NOINLINE void sum_row(const RowSum *line) {
    Index lowest = 0;
    Index highest = 0;
    for (Index t = 0; t < line->tap_count; t++) {
        lowest = min_index(lowest, line->taps[t].offset);
        highest = max_index(highest, line->taps[t].offset);
    }
    for (Index j = 0; j < line->count;) {
        int inside = j + TILE_PIXELS <= line->count && j * line->step + lowest >= 0 &&
                     (j + TILE_PIXELS - 1) * line->step + highest < line->input_width;
        if (inside) {
            sum_channels(TILE_PIXELS, line, j);
            j += TILE_PIXELS;
        } else {
            sum_channels(1, line, j);
            j += 1;
        }
    }
}

/* Returns whether tap (i, j) is the first to read its input pixels. Such a tap prefetches for the next
 * row, because the hardware prefetcher does not predict strided reads from main memory. */
INLINE int is_first_reader(const WindowParams *conv, Index i, Index j) {
    return i >= conv->kh - conv->stride_h && j < conv->stride_w;
}

/* Kernel: the forward convolution. Threads split the output rows. */
static void depthwise(const void *params, Chunk chunk) {
    const WindowParams *conv = params;
    Range rows = chunk_range(chunk, conv->n * conv->oh, 1);
    for (Index row = rows.start; row < rows.stop; row++) {
        if (can_use_3x3(conv) && !conv->epilogue.gate) {
            depthwise_3x3(conv, row);
            continue;
        }
        RowSum line = {
            .taps = (Tap *)chunk.scratch,
            .channels = conv->c,
            .count = conv->ow,
            .step = conv->stride_w,
            .input_width = conv->w,
            .prefetch_offset = conv->stride_h * conv->w * conv->c,
            .target = {.out = conv->y,
                       .offset = row * conv->ow * conv->c,
                       .row_stride = conv->c,
                       .epilogue = conv->epilogue,
                       .prefetch_offset = 2 * TILE_PIXELS * conv->c},
        };
        for (Index i = 0; i < conv->kh; i++) {
            Index input_row = input_row_for(conv, row, i);
            if (input_row < 0) continue;
            for (Index j = 0; j < conv->kw; j++) {
                line.taps[line.tap_count++] = (Tap){
                    conv->x + input_row * conv->w * conv->c, conv->filter + (i * conv->kw + j) * conv->c,
                    j * conv->dilation_w - conv->pad_left, is_first_reader(conv, i, j)};
            }
        }
        sum_row(&line);
    }
}

/* Computes one row of `dx`. Input columns that are a stride apart are read through the same taps, so
 * each such phase is one RowSum. */
static void input_gradient_row(const WindowParams *conv, Index row, Tap *taps) {
    for (Index phase = 0; phase < min_index(conv->stride_w, conv->w); phase++) {
        RowSum line = {
            .taps = taps,
            .channels = conv->c,
            .count = ceil_div(conv->w - phase, conv->stride_w),
            .step = 1,
            .input_width = conv->ow,
            .prefetch_offset = conv->ow * conv->c,
            .target = {.out = conv->dx,
                       .offset = (row * conv->w + phase) * conv->c,
                       .row_stride = conv->stride_w * conv->c,
                       .epilogue = conv->epilogue,
                       .prefetch_offset = 2 * TILE_PIXELS * conv->stride_w * conv->c},
        };
        for (Index i = 0; i < conv->kh; i++) {
            Index output_row = output_row_for(conv, row, i);
            if (output_row < 0) continue;
            for (Index j = 0; j < conv->kw; j++) {
                int shifted = phase + conv->pad_left - j * conv->dilation_w;
                int stride = conv->stride_w;
                if (shifted % stride == 0) {
                    taps[line.tap_count++] = (Tap){conv->dy + output_row * conv->ow * conv->c,
                                                   conv->filter + (i * conv->kw + j) * conv->c,
                                                   shifted / stride, i == 0 && j == 0};
                }
            }
        }
        sum_row(&line);
    }
}

/* A span of `count` pixels of `dy`, the input that they read, and the filter gradient to add to. */
typedef struct {
    const float *x, *dy;
    float *dw;
    Index count, prefetch_offset;
} GradientSpan;

/* Adds the span's products to the gradients of `taps` neighbouring filter columns (1 or 3), which share
 * each loaded `dy`. */
INLINE void add_products(const int taps, const int vectors, const WindowParams *conv, GradientSpan span,
                         Index c, Index remaining) {
    const Index channels = conv->c;
    const Index x_step = conv->stride_w * channels;
    const Index tap_step = conv->dilation_w * channels;
    const float *x = span.x + c;
    const float *dy = span.dy + c;
    Vector sum[3][4] = {{{0}}};
    for (Index p = span.count; p > 0; p--, x += x_step, dy += channels) {
        UNROLL for (int v = 0; v < vectors; v++) {
            if (span.prefetch_offset && v * LANES % CACHE_LINE == 0) {
                __builtin_prefetch(x + span.prefetch_offset + v * LANES, 0, 2);
                if (conv->stride_w > 1) {
                    __builtin_prefetch(x + span.prefetch_offset + channels + v * LANES, 0, 2);
                }
            }
            Vector gradient = load(dy + v * LANES, remaining);
            UNROLL for (int t = 0; t < taps; t++) {
                sum[t][v] += gradient * load(x + t * tap_step + v * LANES, remaining);
            }
        }
    }
    UNROLL for (int t = 0; t < taps; t++) {
        UNROLL for (int v = 0; v < vectors; v++) {
            float *dw = span.dw + t * channels + c + v * LANES;
            store(dw, load(dw, remaining) + sum[t][v], remaining);
        }
    }
}

INLINE void add_products_for_all_channels(const int taps, const WindowParams *conv, GradientSpan span) {
    Index c = 0;
    for (; c + 4 * LANES <= conv->c; c += 4 * LANES) {
        add_products(taps, 4, conv, span, c, LANES);
    }
    for (; c + 2 * LANES <= conv->c; c += 2 * LANES) {
        add_products(taps, 2, conv, span, c, LANES);
    }
    for (; c < conv->c; c += LANES) add_products(taps, 1, conv, span, c, conv->c - c);
}

/* Adds the output `columns` to the gradient of `taps` filter columns from `j` on. `row` points to the
 * starts of the rows of `x`, `dy` and the filter gradient. */
NOINLINE void add_span_gradient(const WindowParams *conv, GradientSpan row, Index j, Index taps,
                                Range columns) {
    if (length(columns) <= 0) return;
    GradientSpan span = {row.x + input_column_for(conv, columns.start, j) * conv->c,
                         row.dy + columns.start * conv->c, row.dw + j * conv->c, length(columns),
                         row.prefetch_offset};
    if (taps == 3) {
        add_products_for_all_channels(3, conv, span);
    } else {
        add_products_for_all_channels(1, conv, span);
    }
}

/* Adds the contribution of output row `r` to the filter gradient `total`. */
static void weight_gradient_row(const WindowParams *conv, Index r, float *total) {
    for (Index i = 0; i < conv->kh; i++) {
        const Index input_row = input_row_for(conv, r, i);
        if (input_row < 0) continue;
        for (Index j = 0, taps; j < conv->kw; j += taps) {
            GradientSpan row = {conv->x + input_row * conv->w * conv->c, conv->dy + r * conv->ow * conv->c,
                                total + i * conv->kw * conv->c, 0,
                                is_first_reader(conv, i, j) ? conv->stride_h * conv->w * conv->c : 0};
            taps = j + 3 <= conv->kw ? 3 : 1;
            Range shared = {unpadded_columns(conv, j).start, unpadded_columns(conv, j + taps - 1).stop};
            shared.stop = max_index(shared.start, shared.stop);
            add_span_gradient(conv, row, j, taps, shared);
            if (taps == 1) continue;
            /* Then the edge columns, which only some of the taps reach. */
            for (Index t = j; t < j + taps; t++) {
                Range columns = unpadded_columns(conv, t);
                add_span_gradient(conv, row, t, 1,
                                  (Range){columns.start, min_index(columns.stop, shared.start)});
                add_span_gradient(conv, row, t, 1,
                                  (Range){max_index(columns.start, shared.stop), columns.stop});
            }
        }
    }
}

/* Kernel: whichever of `dx`, `dfilter` (sums[0]) and `dbias` (sums[1]) are wanted. They go down the
 * image together, so that each element is read from memory once. */
static void depthwise_gradients(const void *params, Chunk chunk) {
    const WindowParams *conv = params;
    const Range rows = chunk_range(chunk, conv->n * conv->oh, 1);
    const Range row_pixels = {0, conv->ow};
    const Range channels = {0, conv->c};
    const int keeps_size = conv->stride_h * conv->stride_w == 1 && conv->pad_top == 1 &&
                           conv->pad_left == 1 && conv->h == conv->oh && conv->w == conv->ow;
    const int has_simple_epilogue =
        !conv->epilogue.bias && !conv->epilogue.step &&
        (conv->epilogue.gate ? conv->epilogue.gate == conv->x : !has_clamp(&conv->epilogue));
    /* The fused path needs 31 vector registers. */
    const int use_fused_3x3 = NR_VECTORS > 2 && can_use_3x3(conv) && keeps_size && has_simple_epilogue &&
                              conv->dx && chunk.sums[0];
    for (Index r = rows.start; r < rows.stop; r++) {
        if (use_fused_3x3) {
            depthwise_3x3_gradients(conv, r, chunk.sums[0], chunk.sums[1]);
            continue;
        }
        if (chunk.sums[0]) weight_gradient_row(conv, r, chunk.sums[0]);
        if (chunk.sums[1]) {
            add_column_sums(chunk.sums[1], conv->dy + r * conv->ow * conv->c, conv->c, row_pixels,
                            channels);
        }
        for (Index row = fast_div(r * conv->h, conv->oh), stop = fast_div((r + 1) * conv->h, conv->oh);
             conv->dx && row < stop; row++) {
            input_gradient_row(conv, row, (Tap *)chunk.scratch);
        }
    }
}
