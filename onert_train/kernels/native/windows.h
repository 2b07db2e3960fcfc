/* Window geometry, patches and max pooling. Rows are counted through all images. */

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

/* Moves filter row `i` of one row of patches from an image row, or adds it to the image row. */
INLINE void move_patch_row(const int scatters, const Sliding s, Index row, Index i, float *image) {
    const Index run = s.kw * s.c;
    float *patch = s.patches + (row * s.ow * s.kh + i) * run;
    for (Index p = 0; p < s.ow; p++, patch += s.kh * run) {
        Index first = source_column(&s, p, 0);
        if (image && s.dilation_w == 1 && first >= 0 && first + s.kw <= s.w) {
            if (scatters) move_run(1, image + first * s.c, patch, run);
            else move_run(0, patch, image + first * s.c, run);
            continue;
        }
        for (Index j = 0; j < s.kw; j++) {
            Index column = source_column(&s, p, j);
            int inside = image && column >= 0 && column < s.w;
            if (inside && scatters) move_run(1, image + column * s.c, patch + j * s.c, s.c);
            else if (inside) move_run(0, patch + j * s.c, image + column * s.c, s.c);
            else if (!scatters) memset(patch + j * s.c, 0, s.c * sizeof(float));
        }
    }
}

static void gather_patches(const void *job, Share share) {
    const Sliding *s = job;
    Range rows = my_range(share, s->n * s->oh, 1);
    for (Index row = rows.start; row < rows.stop; row++)
        for (Index i = 0; i < s->kh; i++) {
            Index source = source_row(s, row, i);
            move_patch_row(0, *s, row, i, source < 0 ? NULL : s->x + source * s->w * s->c);
        }
}

/* Threads own image rows, so no two add to one cell. */
static void scatter_patches(const void *job, Share share) {
    const Sliding *s = job;
    Index first = larger(0, -s->top), stop = s->n * s->h;
    if (s->n > 1) first = 0;
    else stop = smaller(stop, (s->oh - 1) * s->stride_h - s->top + (s->kh - 1) * s->dilation_h + 1);
    Range rows = my_range(share, larger(0, stop - first), 1);
    for (Index row = first + rows.start; row < first + rows.stop; row++)
        for (Index i = 0; i < s->kh; i++) {
            Index reader = reading_row(s, row, i);
            if (reader >= 0) move_patch_row(1, *s, reader, i, s->x + row * s->w * s->c);
        }
}

/* Lists the input rows' cells that one row of windows reads, and returns how many. */
static Index pool_taps(const Sliding *s, Index row, Tap *taps) {
    Index count = 0;
    for (Index i = 0; i < s->kh; i++) {
        Index source = source_row(s, row, i);
        for (Index j = 0; source >= 0 && j < s->kw; j++)
            taps[count++] = (Tap){s->x + source * s->w * s->c, NULL, source_column(s, 0, j)};
    }
    return count;
}

static void max_pool(const void *job, Share share) {
    const Sliding s = *(const Sliding *)job;
    Tap *taps = share.scratch;
    Range rows = my_range(share, s.n * s.oh, 1);
    for (Index row = rows.start; row < rows.stop; row++) {
        Index count = pool_taps(&s, row, taps);
        for (Index p = 0; p < s.ow; p++) {
            float *y = s.y + (row * s.ow + p) * s.c;
            for (Index c = 0; c < s.c; c++) y[c] = -INFINITY;
            for (Index t = 0; t < count; t++) {
                Index column = p * s.stride_w + taps[t].offset, c = 0;
                if (column < 0 || column >= s.w) continue;
                const float *x = taps[t].row + column * s.c;
                for (; c + LANES <= s.c; c += LANES) {
                    Vector cell = AT(x + c), best = AT(y + c);
                    AT(y + c) = PICK((cell > best) | (cell != cell), cell, best);
                }
                for (; c < s.c; c++) y[c] = x[c] > y[c] || x[c] != x[c] ? x[c] : y[c];
            }
        }
    }
}

/* Windows overlap, so threads own whole images. `sums` holds one window's unclaimed gradient. */
static void max_pool_gradient(const void *job, Share share) {
    const Sliding s = *(const Sliding *)job;
    Tap *taps = share.scratch;
    float *unclaimed = share.sums;
    Range images = my_range(share, s.n, 1);
    for (Index row = images.start * s.oh; row < images.stop * s.oh; row++) {
        const Index image = s.h * s.w * s.c, count = pool_taps(&s, row, taps);
        if (row % s.oh == 0) memset(s.dx + row / s.oh * image, 0, image * sizeof(float));
        for (Index p = 0; p < s.ow; p++) {
            const float *y = s.y + (row * s.ow + p) * s.c;
            move_run(0, unclaimed, s.dy + (row * s.ow + p) * s.c, s.c);
            for (Index t = 0; t < count; t++) {
                Index column = p * s.stride_w + taps[t].offset, c = 0;
                if (column < 0 || column >= s.w) continue;
                const float *x = taps[t].row + column * s.c;
                float *dx = s.dx + (x - s.x);
                for (; c + LANES <= s.c; c += LANES) {
                    Mask wins = AT(x + c) == AT(y + c), rest = (Mask)AT(unclaimed + c);
                    AT(dx + c) += (Vector)(rest & wins);
                    AT(unclaimed + c) = (Vector)(rest & ~wins);
                }
                for (; c < s.c; c++)
                    if (x[c] == y[c]) dx[c] += unclaimed[c], unclaimed[c] = 0;
            }
        }
    }
}
