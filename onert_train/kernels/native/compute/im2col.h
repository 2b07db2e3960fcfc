/* Sliding-window geometry, and im2col: the matrix with one row per output pixel that holds the pixel's
 * input patch. It is produced a block at a time and never exists whole.
 *
 * Row indices run through the batch: row `r` of image `n` is `n * height + r`. */

/* Returns the input row that filter row `i` reads for an output row, or -1 for padding. */
INLINE Index input_row_for(const WindowParams *conv, Index output_row, Index i) {
    const Index image = fast_div(output_row, conv->oh);
    const Index row =
        (output_row - image * conv->oh) * conv->stride_h - conv->pad_top + i * conv->dilation_h;
    return row < 0 || row >= conv->h ? -1 : image * conv->h + row;
}

/* Returns the output row that reads an input row through filter row `i`, or -1 if there is none. */
INLINE Index output_row_for(const WindowParams *conv, Index input_row, Index i) {
    const Index image = fast_div(input_row, conv->h);
    const Index shifted = input_row - image * conv->h + conv->pad_top - i * conv->dilation_h;
    const Index row = shifted < 0 ? conv->oh : fast_div(shifted, conv->stride_h);
    return row >= conv->oh || row * conv->stride_h != shifted ? -1 : image * conv->oh + row;
}

/* Returns the input column that filter column `j` reads for an output column. It may lie in the padding. */
INLINE Index input_column_for(const WindowParams *conv, Index output_column, Index j) {
    return output_column * conv->stride_w - conv->pad_left + j * conv->dilation_w;
}

/* Returns the output columns for which filter column `j` lies inside the image. */
INLINE Range unpadded_columns(const WindowParams *conv, Index j) {
    Index offset = input_column_for(conv, 0, j);
    return (Range){ceil_div(max_index(0, -offset), conv->stride_w),
                   min_index(conv->ow, ceil_div(max_index(0, conv->w - offset), conv->stride_w))};
}

/* Copies `count` floats for each of `windows` windows that lie `step` apart on an image row, starting at
 * `line[first]`. Elements outside the row are zero padding, and so is everything if `line` is NULL. */
INLINE void copy_window_runs(float *dst, Index dst_stride, const float *line, Index line_size, Index first,
                             Index step, Index windows, Index count) {
    for (; windows > 0; windows--, dst += dst_stride, first += step) {
        for (; line && first >= 0 && first + count <= line_size; dst += dst_stride, first += step) {
            copy_floats(dst, line + first, count);
            if (!--windows) return;
        }
        const Range inside = {max_index(0, -first), min_index(count, line_size - first)};
        zero_floats(dst, count);
        if (line && length(inside) > 0) {
            copy_floats(dst + inside.start, line + first + inside.start, length(inside));
        }
    }
}

/* Calls `copy_window_runs`. The branches look redundant, but each inlines a copy that is specialized for
 * a common length and tests nothing per run. */
NOINLINE void copy_windows(float *dst, Index dst_stride, const float *line, Index line_size, Index first,
                           Index step, Index windows, Index count) {
    if (count < LANES) {
        copy_window_runs(dst, dst_stride, line, line_size, first, step, windows, count);
    } else if (count == NR) {
        copy_window_runs(dst, dst_stride, line, line_size, first, step, windows, NR);
    } else if (count <= 2 * LANES) {
        copy_window_runs(dst, dst_stride, line, line_size, first, step, windows, count);
    } else {
        copy_window_runs(dst, dst_stride, line, line_size, first, step, windows, count);
    }
}

/* Writes a block of the im2col matrix. A "run" is the contiguous part of a patch: a whole filter row, or
 * one pixel if there is dilation. */
static void fetch_patches(const Operand *operand, Range rows, Range columns, float *dst, Index dst_stride) {
    const WindowParams *conv = operand->source;
    const Index taps = conv->dilation_w == 1 ? conv->kw : 1;
    const Index runs_per_row = conv->dilation_w == 1 ? 1 : conv->kw;
    const Index run_size = taps * conv->c;
    const Index line_size = conv->w * conv->c;
    const Index step = conv->stride_w * conv->c;
    const Index first_line = fast_div(rows.start, conv->ow);
    const Index first_image = fast_div(first_line, conv->oh);
    const Index first_run = fast_div(columns.start, run_size);
    Index i = fast_div(first_run, runs_per_row);
    Index j = first_run - i * runs_per_row;
    Index offset_in_run = columns.start - first_run * run_size;
    for (Index column = columns.start, count; column < columns.stop; column += count, offset_in_run = 0) {
        count = min_index(run_size - offset_in_run, columns.stop - column);
        float *out = dst + column - columns.start;
        Index image = first_image;
        Index y = first_line - first_image * conv->oh;
        Index x = rows.start - first_line * conv->ow;
        for (Index remaining = length(rows), windows; remaining > 0;
             remaining -= windows, out += windows * dst_stride, x = 0) {
            const Index input_row = y * conv->stride_h - conv->pad_top + i * conv->dilation_h;
            const float *line = input_row < 0 || input_row >= conv->h
                                    ? NULL
                                    : conv->x + (image * conv->h + input_row) * line_size;
            windows = min_index(remaining, conv->ow - x);
            copy_windows(out, dst_stride, line, line_size,
                         input_column_for(conv, x, j) * conv->c + offset_in_run, step, windows, count);
            if (++y == conv->oh) {
                y = 0;
                image++;
            }
        }
        if (++j == runs_per_row) {
            j = 0;
            i++;
        }
    }
}

/* Returns the im2col matrix as a GEMM operand. For a pointwise convolution it is the input itself. */
INLINE Operand im2col_operand(const WindowParams *conv) {
    const int is_pointwise = conv->kh * conv->kw * conv->stride_h * conv->stride_w == 1 && !conv->pad_top &&
                             !conv->pad_left && conv->h == conv->oh && conv->w == conv->ow;
    return is_pointwise ? (Operand){{conv->x, conv->c, 1}} : (Operand){.fetch = fetch_patches, conv};
}
