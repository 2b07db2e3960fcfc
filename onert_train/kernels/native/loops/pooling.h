/* Max pooling. */

/* The cells of window `p` in a row of windows that lie inside the image. */
typedef struct {
    Index first, rows, columns, row_step, column_step;
} Window;

INLINE Range taps_inside(Index first, Index taps, Index dilation, Index size) {
    if (first >= 0 && first + (taps - 1) * dilation < size) return (Range){0, taps};
    return (Range){divide_up(larger(0, -first), dilation), smaller(taps, divide_up(larger(0, size - first), dilation))};
}

INLINE Window window_at(const Sliding *s, Index image, Index y, Index x) {
    const Index top = y * s->stride_h - s->top, left = source_column(s, x, 0);
    const Range down = taps_inside(top, s->kh, s->dilation_h, s->h), across = taps_inside(left, s->kw, s->dilation_w, s->w);
    const Index row = image * s->h + top + down.start * s->dilation_h;
    return (Window){(row * s->w + left + across.start * s->dilation_w) * s->c, length(down), length(across),
                    s->dilation_h * s->w * s->c, s->dilation_w * s->c};
}

#define EACH_CELL(cell, window) \
    for (Index i = 0; i < (window).rows; i++) \
        for (Index j = 0, cell = (window).first + i * (window).row_step; j < (window).columns; j++, cell += (window).column_step)

/* The usual windows get a constant size, so that their loops unroll. */
#define WITH_SIZE(window, statement) \
    if ((window).rows == 2 && (window).columns == 2) statement; \
    else if ((window).rows == 3 && (window).columns == 3) statement; \
    else statement

INLINE void find_largest(const Sliding *s, const Window window, float *y) {
    ALONG(c, s->c) {
        Vector best = SPLAT(-INFINITY), sum = SPLAT(0);
        EACH_CELL(cell, window) {
            const Vector x = load(s->x + cell + c, left);
            best = MAX(x, best), sum += ABS(x);
        }
        store(y + c, PICK(sum != sum, sum, best), left); /* keeps NaN */
    }
}

static void max_pool(const void *job, Share share) {
    const Sliding s = *(const Sliding *)job;
    const Range rows = my_range(share, s.n * s.oh, 1);
    for (Index row = rows.start; row < rows.stop; row++)
        for (Index p = 0, image = quotient(row, s.oh); p < s.ow; p++) {
            const Window window = window_at(&s, image, row - image * s.oh, p);
            WITH_SIZE(window, find_largest(&s, window, s.y + (row * s.ow + p) * s.c));
        }
}

/* The gate is the input, so it lets a window's gradient pass if it lets the window's result pass. */
INLINE void route(const int adds, const Sliding *s, const Window window, Index result, Index channels) {
    const Vector low = SPLAT(s->finish.low), high = SPLAT(s->finish.high);
    ALONG(c, channels) {
        const Vector best = load(s->y + result + c, left);
        Vector unclaimed = load(s->dy + result + c, left);
        if (s->finish.gate) unclaimed = passed(unclaimed, best, low, high);
        EACH_CELL(cell, window) {
            const Vector claimed = WHERE(load(s->x + cell + c, left) == best, unclaimed);
            store(s->dx + cell + c, adds ? load(s->dx + cell + c, left) + claimed : claimed, left);
            unclaimed = (Vector)((Integers)unclaimed ^ (Integers)claimed);
        }
    }
}

APART void clear_cells(const Sliding *s, Index row, Range columns, Range channels) {
    float *line = s->dx + (row * s->w + columns.start) * s->c + channels.start;
    if (length(channels) == s->c) clear_run(line, length(columns) * s->c);
    else for (Index p = 0; p < length(columns); p++) clear_run(line + p * s->c, length(channels));
}

/* Windows may overlap, so a part owns whole images, or some channels of all. Where they lie side by
 * side instead, only the cells beyond them need clearing. */
static void max_pool_gradient(const void *job, Share share) {
    const Sliding s = *(const Sliding *)job;
    Range images = {0, s.n}, channels = {0, s.c};
    if (s.n >= share.parts) images = my_range(share, s.n, 1);
    else channels = my_range(share, s.c, LINE);
    const int are_apart = s.kh == s.stride_h && s.kw == s.stride_w && s.dilation_h * s.dilation_w == 1 && !s.top && !s.left;
    for (Index image = images.start; image < images.stop && length(channels); image++)
        for (Index y = 0, cleared = 0; y < s.oh; y++) {
            const Index reach = y + 1 < s.oh ? y * s.stride_h - s.top + (s.kh - 1) * s.dilation_h + 1 : s.h;
            for (; cleared < smaller(reach, s.h); cleared++) {
                const Index covered = are_apart && cleared < s.oh * s.kh ? smaller(s.w, s.ow * s.kw) : 0;
                clear_cells(&s, image * s.h + cleared, (Range){covered, s.w}, channels);
            }
            for (Index p = 0; p < s.ow; p++) {
                Window window = window_at(&s, image, y, p);
                const Index result = ((image * s.oh + y) * s.ow + p) * s.c + channels.start;
                window.first += channels.start;
                if (are_apart) { WITH_SIZE(window, route(0, &s, window, result, length(channels))); }
                else { WITH_SIZE(window, route(1, &s, window, result, length(channels))); }
            }
        }
}
