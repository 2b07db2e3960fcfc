/* Window geometry. Rows are counted through all images. */

/* The input row that filter row `i` reads for an output row, or -1 for padding. */
INLINE Index source_row(const Sliding *s, Index output_row, Index i) {
    const Index image = quotient(output_row, s->oh);
    const Index row = (output_row - image * s->oh) * s->stride_h - s->top + i * s->dilation_h;
    return row < 0 || row >= s->h ? -1 : image * s->h + row;
}

/* The output row that reads an input row through filter row `i`, or -1. */
INLINE Index reading_row(const Sliding *s, Index input_row, Index i) {
    const Index image = quotient(input_row, s->h), shifted = input_row - image * s->h + s->top - i * s->dilation_h;
    const Index row = shifted < 0 ? s->oh : quotient(shifted, s->stride_h);
    return row >= s->oh || row * s->stride_h != shifted ? -1 : image * s->oh + row;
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

/* One run of each of `windows` windows that lie `step` apart, from the cell `first` of an image
 * line on. What lies outside the line, or in no line, is padding. */
INLINE void copy_runs(float *to, Index to_row, const float *line, Index line_size, Index first, Index step,
                      Index windows, Index count) {
    for (; windows > 0; windows--, to += to_row, first += step) {
        for (; line && first >= 0 && first + count <= line_size; to += to_row, first += step) {
            copy_run(to, line + first, count);
            if (!--windows) return;
        }
        const Range inside = {larger(0, -first), smaller(count, line_size - first)};
        clear_run(to, count);
        if (line && length(inside) > 0) copy_run(to + inside.start, line + first + inside.start, length(inside));
    }
}

/* The usual lengths have loops of their own, in which a run takes no test and no branch. */
APART void copy_line(float *to, Index to_row, const float *line, Index line_size, Index first, Index step,
                     Index windows, Index count) {
    if (count < LANES) copy_runs(to, to_row, line, line_size, first, step, windows, count);
    else if (count == PANEL) copy_runs(to, to_row, line, line_size, first, step, windows, PANEL);
    else if (count <= 2 * LANES) copy_runs(to, to_row, line, line_size, first, step, windows, count);
    else copy_runs(to, to_row, line, line_size, first, step, windows, count);
}

/* The matrix with a row for each window over `x`. Without dilation, a filter row is one run. */
static void fetch_patches(const Factor *f, Range rows, Range columns, float *to, Index to_row) {
    const Sliding *s = f->source;
    const Index taps = s->dilation_w == 1 ? s->kw : 1, runs = s->dilation_w == 1 ? 1 : s->kw, run = taps * s->c;
    const Index line_size = s->w * s->c, step = s->stride_w * s->c;
    const Index first_line = quotient(rows.start, s->ow), first_image = quotient(first_line, s->oh);
    const Index first_run = quotient(columns.start, run);
    Index i = quotient(first_run, runs), j = first_run - i * runs, within = columns.start - first_run * run;
    for (Index column = columns.start, count; column < columns.stop; column += count, within = 0) {
        count = smaller(run - within, columns.stop - column);
        float *cells = to + column - columns.start;
        Index image = first_image, y = first_line - first_image * s->oh, x = rows.start - first_line * s->ow;
        for (Index left = length(rows), windows; left > 0; left -= windows, cells += windows * to_row, x = 0) {
            const Index source = y * s->stride_h - s->top + i * s->dilation_h;
            const float *line = source < 0 || source >= s->h ? NULL : s->x + (image * s->h + source) * line_size;
            windows = smaller(left, s->ow - x);
            copy_line(cells, to_row, line, line_size, source_column(s, x, j) * s->c + within, step, windows, count);
            if (++y == s->oh) y = 0, image++;
        }
        if (++j == runs) j = 0, i++;
    }
}

INLINE Factor patches(const Sliding *s) {
    const int is_pointwise = s->kh * s->kw * s->stride_h * s->stride_w == 1 && !s->top && !s->left &&
                             s->h == s->oh && s->w == s->ow;
    return is_pointwise ? (Factor){{s->x, s->c, 1}} : (Factor){.fetch = fetch_patches, s};
}
