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

static void max_pool(const void *job, Share share) {
    const Sliding s = *(const Sliding *)job;
    const Range rows = my_range(share, s.n * s.oh, 1);
    for (Index row = rows.start; row < rows.stop; row++)
        for (Index p = 0, image = row / s.oh, y = row % s.oh; p < s.ow; p++) {
            const Window window = window_at(&s, image, y, p);
            ALONG(c, s.c) {
                Vector best = SPLAT(-INFINITY);
                Integers has_nan = {0};
                EACH_CELL(cell, window) {
                    const Vector x = load(s.x + cell + c, left);
                    best = MAX(x, best), has_nan |= x != x;
                }
                store(s.y + (row * s.ow + p) * s.c + c, (Vector)((Integers)best | has_nan), left);
            }
        }
}

/* Windows overlap, so a part owns whole images, or some channels of all. The gate is the input, so
 * it lets a window's gradient pass if it lets the window's result pass. */
static void max_pool_gradient(const void *job, Share share) {
    const Sliding s = *(const Sliding *)job;
    Range images = {0, s.n}, channels = {0, s.c};
    if (s.n >= share.parts) images = my_range(share, s.n, 1);
    else channels = my_range(share, s.c, LINE);
    const Vector low = SPLAT(s.finish.low), high = SPLAT(s.finish.high);
    const Integers is_open = (Integers){0} - !s.finish.gate;
    for (Index image = images.start; image < images.stop && length(channels); image++)
        for (Index y = 0, cleared = 0; y < s.oh; y++) {
            const Index reach = y + 1 < s.oh ? y * s.stride_h - s.top + (s.kh - 1) * s.dilation_h + 1 : s.h;
            for (; cleared < smaller(reach, s.h); cleared++) {
                float *line = s.dx + (image * s.h + cleared) * s.w * s.c;
                if (length(channels) == s.c) clear_run(line, s.w * s.c);
                else for (Index p = 0; p < s.w; p++) clear_run(line + p * s.c + channels.start, length(channels));
            }
            for (Index p = 0; p < s.ow; p++) {
                Window window = window_at(&s, image, y, p);
                const Index result = ((image * s.oh + y) * s.ow + p) * s.c + channels.start;
                window.first += channels.start;
                ALONG(c, length(channels)) {
                    const Vector best = load(s.y + result + c, left);
                    Vector unclaimed = WHERE(is_open | ((best > low) & (best < high)), load(s.dy + result + c, left));
                    EACH_CELL(cell, window) {
                        const Integers wins = load(s.x + cell + c, left) == best;
                        store(s.dx + cell + c, load(s.dx + cell + c, left) + WHERE(wins, unclaimed), left);
                        unclaimed = WHERE(~wins, unclaimed);
                    }
                }
            }
        }
}
