/* Window geometry. Rows are counted through all images. */

/* The input row that filter row `i` reads for an output row, or -1 for padding. */
INLINE Index source_row(const Sliding *s, Index output_row, Index i) {
    Index row = output_row % s->oh * s->stride_h - s->top + i * s->dilation_h;
    return row < 0 || row >= s->h ? -1 : output_row / s->oh * s->h + row;
}

/* The output row that reads an input row through filter row `i`, or -1. */
INLINE Index reading_row(const Sliding *s, Index input_row, Index i) {
    Index shifted = input_row % s->h + s->top - i * s->dilation_h;
    if (shifted < 0 || shifted % s->stride_h || shifted / s->stride_h >= s->oh) return -1;
    return input_row / s->h * s->oh + shifted / s->stride_h;
}

INLINE Index source_column(const Sliding *s, Index output_column, Index j) {
    return output_column * s->stride_w - s->left + j * s->dilation_w;
}

/* The output columns for which filter column `j` lies inside the image. */
INLINE Range columns_inside(const Sliding *s, Index j) {
    Index offset = source_column(s, 0, j);
    return (Range){divide_up(larger(0, -offset), s->stride_w),
                   smaller(s->ow, divide_up(larger(0, s->w - offset), s->stride_w))};
}

/* The cells of one run that lie inside the image, where `first` is the run's first in its line. */
INLINE void copy_inside(float *to, const float *line, Index first, Index count, Index line_size) {
    if (line && first >= 0 && first + count <= line_size) return copy_run(to, line + first, count);
    const Range inside = {larger(0, -first), smaller(count, line_size - first)};
    clear_run(to, count);
    if (line && length(inside) > 0) copy_run(to + inside.start, line + first + inside.start, length(inside));
}

/* The matrix with a row for each window over `x`. Without dilation, a filter row is one run. */
static void fetch_patches(const Factor *f, Range rows, Range columns, float *to, Index to_row) {
    const Sliding s = *(const Sliding *)f->source;
    const uint32_t taps = s.dilation_w == 1 ? s.kw : 1, runs = s.kw / taps, run = taps * s.c;
    const Index line_size = s.w * s.c, first_line = rows.start / s.ow, first_image = first_line / s.oh;
    for (Index column = columns.start, count; column < columns.stop; column += count) {
        const uint32_t index = (uint32_t)column / run, within = (uint32_t)column % run;
        const Index down = index / runs * s.dilation_h - s.top;
        const Index across = source_column(&s, 0, index % runs) * s.c + within;
        count = smaller(run - within, columns.stop - column);
        float *cells = to + column - columns.start;
        Index image = first_image, y = first_line - first_image * s.oh, x = rows.start - first_line * s.ow;
        for (Index left = length(rows); left > 0; x = 0) {
            const Index source = y * s.stride_h + down;
            const float *line = source < 0 || source >= s.h ? NULL : s.x + (image * s.h + source) * line_size;
            for (; x < s.ow && left > 0; x++, left--, cells += to_row)
                copy_inside(cells, line, x * s.stride_w * s.c + across, count, line_size);
            if (++y == s.oh) y = 0, image++;
        }
    }
}

INLINE Factor patches(const Sliding *s) {
    const int is_pointwise = s->kh * s->kw * s->stride_h * s->stride_w == 1 && !s->top && !s->left &&
                             s->h == s->oh && s->w == s->ow;
    return is_pointwise ? (Factor){{s->x, s->c, 1}} : (Factor){.fetch = fetch_patches, s};
}
