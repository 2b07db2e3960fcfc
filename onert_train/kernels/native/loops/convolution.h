/* Dense convolution as products whose factors are fetched a block at a time, so that no matrix of
 * patches is ever whole. Filters are (o, kh, kw, c). */

INLINE Index patch_size(const Sliding *s) { return s->kh * s->kw * s->c; }
INLINE Index pixels(const Sliding *s) { return s->n * s->oh * s->ow; }

/* Of a packed filter, where a cell is a float or a pair of codes. */
INLINE Index filter_cells(const Sliding *s) { return s->scales ? divide_up(patch_size(s), 2) : patch_size(s); }

INLINE Factor filters_as_columns(const Sliding *s) { return (Factor){{s->filter, 1, filter_cells(s)}}; }

static void pack_filters(const void *job, Share share) {
    const Sliding *s = job;
    const Factor filters = filters_as_columns(s);
    const Index width = panel_width(s->o), depth = filter_cells(s);
    const Range mine = my_range(share, s->o, width);
    if (length(mine)) pack(&filters, (Range){0, depth}, mine, width, s->panels + mine.start * depth);
}

static void convolve(const void *job, Share share) {
    const Sliding *s = job;
    const Product p = {pixels(s), s->o, filter_cells(s), patches(s), filters_as_columns(s),
                       {s->y, .row = s->o, .finish = s->finish}, .packed = s->panels, s->scales,
                       s->step, patch_size(s)};
    multiply_share(&p, share);
}

/* Input cells that are a stride apart are read through the same taps. Along one axis, for one such
 * phase, these are the taps from the last down, as a window of stride 1 over the results. */
typedef struct {
    Index cells, taps, last_tap, tap_step, dilation, padding;
} Phase;

static Phase phase_of(Index phase, Index cells, Index taps, Index stride, Index dilation, Index padding) {
    Phase p = {divide_up(cells - phase, stride), .tap_step = 1, .dilation = 1};
    for (Index tap = taps - 1; tap >= 0; tap--) {
        const Index shifted = phase + padding - tap * dilation;
        if (shifted % stride) continue;
        if (p.taps == 0) p.last_tap = tap, p.padding = -shifted / stride;
        if (p.taps++ == 1) p.tap_step = p.last_tap - tap, p.dilation = shifted / stride + p.padding;
    }
    return p;
}

typedef struct {
    const Sliding *whole;
    Phase down, across;
} Taps;

/* The matrix with a row for each of a phase's taps and each output channel. */
static void fetch_taps(const Factor *f, Range rows, Range columns, float *to, Index to_row) {
    const Taps *t = f->source;
    const Sliding *s = t->whole;
    for (Index row = rows.start, count; row < rows.stop; row += count) {
        const Index tap = row / s->o, o = row % s->o;
        const Index i = t->down.last_tap - tap / t->across.taps * t->down.tap_step;
        const Index j = t->across.last_tap - tap % t->across.taps * t->across.tap_step;
        const Matrix filters = {s->filter + (i * s->kw + j) * s->c, patch_size(s), 1};
        count = smaller(s->o - o, rows.stop - row);
        copy_matrix(from(filters, o, columns.start), count, length(columns), to + (row - rows.start) * to_row, to_row);
    }
}

INLINE Product pointwise_input_gradient(const Sliding *s) {
    return (Product){pixels(s), s->c, s->o, {{s->dy, s->o, 1}}, {{s->filter, s->c, 1}},
                     {s->dx, .row = s->c, .finish = s->finish}};
}

static void input_gradient(const Sliding *s, Share share) {
    Product p = pointwise_input_gradient(s);
    if (!patches(s).fetch) return multiply_share(&p, share);
    for (Index y = 0; y < smaller(s->stride_h, s->h); y++)
        for (Index x = 0; x < smaller(s->stride_w, s->w); x++) {
            const Phase down = phase_of(y, s->h, s->kh, s->stride_h, s->dilation_h, s->top);
            const Phase across = phase_of(x, s->w, s->kw, s->stride_w, s->dilation_w, s->left);
            const Taps taps = {s, down, across};
            const Sliding back = {s->n, s->oh, s->ow, s->o, down.cells, across.cells, s->c,
                                  larger(1, down.taps), larger(1, across.taps), 1, 1, down.dilation,
                                  across.dilation, down.padding, across.padding, .x = s->dy};
            p.m = pixels(&back), p.k = down.taps * across.taps * s->o;
            p.a = patches(&back), p.b = (Factor){.fetch = fetch_taps, &taps};
            p.target.cell = (y * s->w + x) * s->c, p.target.row = s->stride_w * s->c;
            if (s->stride_h * s->stride_w > 1)
                p.lines = (Lines){across.cells, down.cells, s->stride_h * s->w * s->c, s->h * s->w * s->c};
            multiply_share(&p, share);
        }
}

INLINE Product weight_gradient(const Sliding *s, float *total) {
    Product p = {s->o, patch_size(s), pixels(s), {{s->dy, 1, s->o}}, patches(s),
                 {total, .row = patch_size(s), .finish = PLAIN}};
    p.target.finish.addend = total;
    return p;
}

INLINE void add_to_bias(const Sliding *s, Share share) {
    if (s->dbias) add_columns_to(s->dbias, s->dy, s->o, (Range){0, pixels(s)}, my_range(share, s->o, LINE));
}

/* Lays two jobs end to end, and gives the share's part in the first or the second. With two threads
 * each then has a job to itself, and repeats none of the other's copying. */
INLINE Share part_in(int job, int has_both, Share share) {
    if (!has_both) return share;
    share.start = smaller(WHOLE, larger(0, 2 * share.start - job * WHOLE));
    share.stop = smaller(WHOLE, larger(0, 2 * share.stop - job * WHOLE));
    return share;
}

static void convolve_gradients(const void *job, Share share) {
    const Sliding *s = job;
    const Product p = weight_gradient(s, s->dfilter);
    const Share of_weights = part_in(0, s->dx && s->dfilter, share), of_input = part_in(1, s->dx && s->dfilter, share);
    add_to_bias(s, of_weights);
    if (s->dfilter && of_weights.start < of_weights.stop) multiply_share(&p, of_weights);
    if (s->dx && of_input.start < of_input.stop) input_gradient(s, of_input);
}

/* Where filters are small and images large, memory sets the pace. So each block of pixels gives all
 * that it can while it is in the cache: the bias's gradient, the filters' and, if `dx` is set and
 * the convolution is pointwise, the input's. */
static void convolve_gradients_by_rows(const void *job, Share share) {
    const Sliding *s = job;
    const Range mine = my_range(share, pixels(s), 2 * ROWS), outputs = {0, s->o};
    const Range inputs = {0, s->c}, patch = {0, patch_size(s)};
    const Product dw = weight_gradient(s, share.sums[0]), dx = pointwise_input_gradient(s);
    float *room = take(&share, 2 * A_BLOCK), *panels = take(&share, B_BLOCK);
    const Panels filters = s->dx ? pack(&dx.b, outputs, inputs, panel_width(s->c), share.scratch) : (Panels){0};
    const Index width = panel_width(patch.stop), most = B_BLOCK / 2 / round_up(patch.stop, width);
    IN_PIECES(rows, mine, piece(length(mine), smaller(most, 96), most < ROWS ? 1 : ROWS)) {
        Product block = dw;
        block.k = rows.stop;
        multiply_block(&block, outputs, rows, patch, pack(&dw.b, rows, patch, width, panels), room);
        if (share.sums[1]) add_columns_to(share.sums[1], s->dy, s->o, rows, outputs);
        if (s->dx) multiply_block(&dx, rows, outputs, inputs, filters, room);
    }
}
