/* Max pooling and its gradient, vectorized over channels.
 *
 * A Chunk is one thread's part of a kernel call. A Vector is LANES floats; FOR_EACH_VECTOR
 * declares `remaining`, the floats left in the row. The epilogue's gate, if set, applies the
 * gradient of a ReLU before the pooling. */

/* The part of a pooling window that lies inside the image. `first` and the steps are offsets into `x`. */
typedef struct {
    Index first, rows, columns, row_step, column_step;
} Window;

/* Returns the window positions along one axis that lie inside an image of `size`, for a window that
 * starts at `first`. */
INLINE Range taps_inside(Index first, Index taps, Index dilation, Index size) {
    if (first >= 0 && first + (taps - 1) * dilation < size) return (Range){0, taps};
    return (Range){ceil_div(max_index(0, -first), dilation),
                   min_index(taps, ceil_div(max_index(0, size - first), dilation))};
}

/* Returns the window of output pixel (y, x). */
INLINE Window window_at(const WindowParams *pool, Index image, Index y, Index x) {
    const Index top = y * pool->stride_h - pool->pad_top;
    const Index left = input_column_for(pool, x, 0);
    const Range tap_rows = taps_inside(top, pool->kh, pool->dilation_h, pool->h);
    const Range tap_columns = taps_inside(left, pool->kw, pool->dilation_w, pool->w);
    const Index row = image * pool->h + top + tap_rows.start * pool->dilation_h;
    return (Window){(row * pool->w + left + tap_columns.start * pool->dilation_w) * pool->c,
                    length(tap_rows), length(tap_columns), pool->dilation_h * pool->w * pool->c,
                    pool->dilation_w * pool->c};
}

/* Loops over a window in row-major order, with `offset` at each pixel's first channel. */
#define FOR_EACH_WINDOW_PIXEL(offset, window) \
    for (Index i = 0; i < (window).rows; i++) \
        for (Index j = 0, offset = (window).first + i * (window).row_step; j < (window).columns; \
             j++, offset += (window).column_step)

/* Repeats `statement` in branches where the compiler knows a 2x2 or 3x3 size, so that it unrolls the
 * loops. */
#define SPECIALIZE_FOR_SIZE(window, statement) \
    if ((window).rows == 2 && (window).columns == 2) statement; \
    else if ((window).rows == 3 && (window).columns == 3) statement; \
    else statement

/* Stores the maximum of each channel over a window. `sum` only detects NaN, which MAX would drop. */
INLINE void store_window_max(const WindowParams *pool, const Window window, float *y) {
    FOR_EACH_VECTOR(c, pool->c) {
        Vector best = SPLAT(-INFINITY);
        Vector sum = SPLAT(0);
        FOR_EACH_WINDOW_PIXEL(offset, window) {
            const Vector x = load(pool->x + offset + c, remaining);
            best = MAX(x, best);
            sum += ABS(x);
        }
        store(y + c, SELECT(sum != sum, sum, best), remaining); /* keeps NaN */
    }
}

/* Kernel: max pooling. Threads split the output rows. */
static void max_pool(const void *params, Chunk chunk) {
    const WindowParams pool = *(const WindowParams *)params;
    const Range rows = chunk_range(chunk, pool.n * pool.oh, 1);
    for (Index row = rows.start; row < rows.stop; row++) {
        for (Index p = 0, image = fast_div(row, pool.oh); p < pool.ow; p++) {
            const Window window = window_at(&pool, image, row - image * pool.oh, p);
            SPECIALIZE_FOR_SIZE(window,
                                store_window_max(&pool, window, pool.y + (row * pool.ow + p) * pool.c));
        }
    }
}

/* Sends a window's gradient to its first maximum. The epilogue's gate is the pool's input, so testing
 * the window's maximum is the same as testing the gate. */
INLINE void route_gradient(const int accumulate, const WindowParams *pool, const Window window,
                           Index output_offset, Index channels) {
    const Vector low = SPLAT(pool->epilogue.low);
    const Vector high = SPLAT(pool->epilogue.high);
    FOR_EACH_VECTOR(c, channels) {
        const Vector best = load(pool->y + output_offset + c, remaining);
        Vector unclaimed = load(pool->dy + output_offset + c, remaining);
        if (pool->epilogue.gate) unclaimed = apply_gate(unclaimed, best, low, high);
        FOR_EACH_WINDOW_PIXEL(offset, window) {
            const Vector claimed = KEEP_WHERE(load(pool->x + offset + c, remaining) == best, unclaimed);
            store(pool->dx + offset + c,
                  accumulate ? load(pool->dx + offset + c, remaining) + claimed : claimed, remaining);
            unclaimed = (Vector)((IntVector)unclaimed ^ (IntVector)claimed);
        }
    }
}

/* Zeroes some columns and channels of one row of `dx`. */
NOINLINE void zero_gradient(const WindowParams *pool, Index row, Range columns, Range channels) {
    float *line = pool->dx + (row * pool->w + columns.start) * pool->c + channels.start;
    if (length(channels) == pool->c) {
        zero_floats(line, length(columns) * pool->c);
    } else {
        for (Index p = 0; p < length(columns); p++) {
            zero_floats(line + p * pool->c, length(channels));
        }
    }
}

/* Kernel: the gradient of max pooling. Windows may overlap, so threads split the images or the channels.
 * If the windows tile the image instead, they overwrite `dx`, and only the pixels beyond them are
 * zeroed. */
static void max_pool_gradient(const void *params, Chunk chunk) {
    const WindowParams pool = *(const WindowParams *)params;
    Range images = {0, pool.n};
    Range channels = {0, pool.c};
    if (pool.n >= chunk.num_chunks) {
        images = chunk_range(chunk, pool.n, 1);
    } else {
        channels = chunk_range(chunk, pool.c, CACHE_LINE);
    }
    const int are_disjoint = pool.kh == pool.stride_h && pool.kw == pool.stride_w &&
                             pool.dilation_h * pool.dilation_w == 1 && !pool.pad_top && !pool.pad_left;
    for (Index image = images.start; image < images.stop && length(channels); image++) {
        for (Index y = 0, zeroed_rows = 0; y < pool.oh; y++) {
            const Index rows_needed =
                y + 1 < pool.oh ? y * pool.stride_h - pool.pad_top + (pool.kh - 1) * pool.dilation_h + 1
                                : pool.h;
            for (; zeroed_rows < min_index(rows_needed, pool.h); zeroed_rows++) {
                const Index covered = are_disjoint && zeroed_rows < pool.oh * pool.kh
                                          ? min_index(pool.w, pool.ow * pool.kw)
                                          : 0;
                zero_gradient(&pool, image * pool.h + zeroed_rows, (Range){covered, pool.w}, channels);
            }
            for (Index p = 0; p < pool.ow; p++) {
                Window window = window_at(&pool, image, y, p);
                const Index output_offset = ((image * pool.oh + y) * pool.ow + p) * pool.c + channels.start;
                window.first += channels.start;
                if (are_disjoint) {
                    SPECIALIZE_FOR_SIZE(window,
                                        route_gradient(0, &pool, window, output_offset, length(channels)));
                } else {
                    SPECIALIZE_FOR_SIZE(window,
                                        route_gradient(1, &pool, window, output_offset, length(channels)));
                }
            }
        }
    }
}
