/* Dense convolution and its gradients as implicit GEMM: the im2col matrix is fetched a block at a time.
 * Filters are (o, kh, kw, c), and a "tap" is one of the kh x kw filter positions.
 *
 * A Chunk is one thread's part of a kernel call. Panels are a product's right operand, copied
 * into strips of a few columns for the microkernel. The epilogue adds a bias and a residual, rounds
 * to the output's quantization step if it has one, and applies a clamp such as ReLU or its
 * gradient. */

INLINE Index patch_size(const WindowParams *conv) { return conv->kh * conv->kw * conv->c; }
INLINE Index output_pixels(const WindowParams *conv) { return conv->n * conv->oh * conv->ow; }

/* Returns the length of a packed filter, in floats or in pairs of int16. */
INLINE Index gemm_depth(const WindowParams *conv) {
    return conv->scales ? ceil_div(patch_size(conv), 2) : patch_size(conv);
}

/* Returns the filters as the right operand of the forward product, one per column. */
INLINE Operand filter_operand(const WindowParams *conv) {
    return (Operand){{conv->filter, 1, gemm_depth(conv)}};
}

/* Kernel: packs the filters into panels, so that several calls of `convolve` can reuse them. */
static void pack_filters(const void *params, Chunk chunk) {
    const WindowParams *conv = params;
    const Operand filters = filter_operand(conv);
    const Index width = panel_width(conv->o);
    const Index depth = gemm_depth(conv);
    const Range range = chunk_range(chunk, conv->o, width);
    if (length(range)) {
        pack_panels(&filters, (Range){0, depth}, range, width, conv->panels + range.start * depth);
    }
}

/* Kernel: `y = epilogue(im2col(x) @ filters.T)`. */
static void convolve(const void *params, Chunk chunk) {
    const WindowParams *conv = params;
    const Gemm gemm = {
        .m = output_pixels(conv),
        .n = conv->o,
        .k = gemm_depth(conv),
        .a = im2col_operand(conv),
        .b = filter_operand(conv),
        .target = {conv->y, .row_stride = conv->o, .epilogue = conv->epilogue},
        .packed = conv->panels,
        .scales = conv->scales,
        .step = conv->step,
        .features = patch_size(conv),
        .is_mixed = conv->is_mixed,
    };
    run_gemm(&gemm, chunk);
}

/* One phase of a strided convolution along one axis: the input pixels whose index has one remainder
 * modulo the stride. They are all read through the same taps, so their gradient is a stride-1
 * convolution of `dy` with those taps in reverse order. */
typedef struct {
    Index pixels, taps, last_tap, tap_step, dilation, padding;
} Phase;

/* Returns the phase with remainder `phase`, for an axis of `size` input pixels and `taps` filter
 * positions. */
static Phase make_phase(Index phase, Index size, Index taps, Index stride, Index dilation, Index padding) {
    Phase result = {ceil_div(size - phase, stride), .tap_step = 1, .dilation = 1};
    for (Index tap = taps - 1; tap >= 0; tap--) {
        const Index shifted = phase + padding - tap * dilation;
        if (shifted % stride) continue;
        if (result.taps == 0) {
            result.last_tap = tap;
            result.padding = -shifted / stride;
        }
        if (result.taps++ == 1) {
            result.tap_step = result.last_tap - tap;
            result.dilation = shifted / stride + result.padding;
        }
    }
    return result;
}

/* The part of the filter that one pair of phases uses. */
typedef struct {
    const WindowParams *conv;
    Phase vertical, horizontal;
} PhaseFilter;

/* Writes a block of the matrix that has one row per (tap of the phase, output channel) and one column
 * per input channel. */
static void fetch_phase_filter(const Operand *operand, Range rows, Range columns, float *dst,
                               Index dst_stride) {
    const PhaseFilter *phases = operand->source;
    const WindowParams *conv = phases->conv;
    for (Index row = rows.start, count; row < rows.stop; row += count) {
        const Index tap = row / conv->o;
        const Index o = row % conv->o;
        const Index i =
            phases->vertical.last_tap - tap / phases->horizontal.taps * phases->vertical.tap_step;
        const Index j =
            phases->horizontal.last_tap - tap % phases->horizontal.taps * phases->horizontal.tap_step;
        const Matrix filters = {conv->filter + (i * conv->kw + j) * conv->c, patch_size(conv), 1};
        count = min_index(conv->o - o, rows.stop - row);
        copy_matrix(submatrix(filters, o, columns.start), count, length(columns),
                    dst + (row - rows.start) * dst_stride, dst_stride);
    }
}

/* Returns the product `dx = dy @ filters` of a 1x1 convolution. */
INLINE Gemm pointwise_input_gradient(const WindowParams *conv) {
    return (Gemm){
        .m = output_pixels(conv),
        .n = conv->c,
        .k = conv->o,
        .a = {{conv->dy, conv->o, 1}},
        .b = {{conv->filter, conv->c, 1}},
        .target = {conv->dx, .row_stride = conv->c, .epilogue = conv->epilogue},
        .is_mixed = conv->is_mixed,
    };
}

/* Computes `dx` with one product per phase, which avoids both a scatter (col2im) and multiplications by
 * zero. */
static void input_gradient(const WindowParams *conv, Chunk chunk) {
    Gemm gemm = pointwise_input_gradient(conv);
    if (!im2col_operand(conv).fetch) return run_gemm(&gemm, chunk);
    for (Index y = 0; y < min_index(conv->stride_h, conv->h); y++) {
        for (Index x = 0; x < min_index(conv->stride_w, conv->w); x++) {
            const Phase vertical =
                make_phase(y, conv->h, conv->kh, conv->stride_h, conv->dilation_h, conv->pad_top);
            const Phase horizontal =
                make_phase(x, conv->w, conv->kw, conv->stride_w, conv->dilation_w, conv->pad_left);
            const PhaseFilter phase_filter = {conv, vertical, horizontal};
            const WindowParams backward = {
                .n = conv->n,
                .h = conv->oh,
                .w = conv->ow,
                .c = conv->o,
                .oh = vertical.pixels,
                .ow = horizontal.pixels,
                .o = conv->c,
                .kh = max_index(1, vertical.taps),
                .kw = max_index(1, horizontal.taps),
                .stride_h = 1,
                .stride_w = 1,
                .dilation_h = vertical.dilation,
                .dilation_w = horizontal.dilation,
                .pad_top = vertical.padding,
                .pad_left = horizontal.padding,
                .x = conv->dy,
            };
            gemm.m = output_pixels(&backward);
            gemm.k = vertical.taps * horizontal.taps * conv->o;
            gemm.a = im2col_operand(&backward);
            gemm.b = (Operand){.fetch = fetch_phase_filter, &phase_filter};
            gemm.target.offset = (y * conv->w + x) * conv->c;
            gemm.target.row_stride = conv->stride_w * conv->c;
            if (conv->stride_h * conv->stride_w > 1) {
                gemm.grid = (OutputGrid){horizontal.pixels, vertical.pixels,
                                         conv->stride_h * conv->w * conv->c, conv->h * conv->w * conv->c};
            }
            run_gemm(&gemm, chunk);
        }
    }
}

/* Returns the product `total += dy.T @ im2col(x)`. */
INLINE Gemm weight_gradient_gemm(const WindowParams *conv, float *total) {
    Gemm gemm = {
        .m = conv->o,
        .n = patch_size(conv),
        .k = output_pixels(conv),
        .a = {{conv->dy, 1, conv->o}},
        .b = im2col_operand(conv),
        .target = {total, .row_stride = patch_size(conv), .epilogue = NO_EPILOGUE},
        .is_mixed = conv->is_mixed,
    };
    gemm.target.epilogue.addend = total;
    return gemm;
}

/* Adds the chunk's channels to `dbias`, if it is wanted. */
INLINE void add_bias_gradient(const WindowParams *conv, Chunk chunk) {
    if (conv->dbias) {
        add_column_sums(conv->dbias, conv->dy, conv->o, (Range){0, output_pixels(conv)},
                        chunk_range(chunk, conv->o, CACHE_LINE));
    }
}

/* Divides the threads between two computations, and returns the chunk's part of the first (`half` 0) or
 * the second (1). With two threads each gets one computation, and repeats none of the other's packing. */
INLINE Chunk chunk_of_half(int half, int has_both, Chunk chunk) {
    if (!has_both) return chunk;
    chunk.start = min_index(TOTAL_WORK, max_index(0, 2 * chunk.start - half * TOTAL_WORK));
    chunk.stop = min_index(TOTAL_WORK, max_index(0, 2 * chunk.stop - half * TOTAL_WORK));
    return chunk;
}

/* Kernel: whichever of `dbias`, `dfilter` and `dx` are wanted. */
static void convolve_gradients(const void *params, Chunk chunk) {
    const WindowParams *conv = params;
    const Gemm gemm = weight_gradient_gemm(conv, conv->dfilter);
    const Chunk weight_chunk = chunk_of_half(0, conv->dx && conv->dfilter, chunk);
    const Chunk input_chunk = chunk_of_half(1, conv->dx && conv->dfilter, chunk);
    add_bias_gradient(conv, weight_chunk);
    if (conv->dfilter && weight_chunk.start < weight_chunk.stop) run_gemm(&gemm, weight_chunk);
    if (conv->dx && input_chunk.start < input_chunk.stop) input_gradient(conv, input_chunk);
}

/* Kernel: gradients for small filters on large images, which are bound by memory bandwidth. Each block
 * of pixels is used for all it can give while it is in cache: `dbias`, `dfilter` and, if `dx` is set
 * (pointwise convolutions only), `dx`. */
static void convolve_gradients_by_rows(const void *params, Chunk chunk) {
    const WindowParams *conv = params;
    const Range range = chunk_range(chunk, output_pixels(conv), 2 * MR);
    const Range outputs = {0, conv->o};
    const Range inputs = {0, conv->c};
    const Range patch = {0, patch_size(conv)};
    const Gemm dw = weight_gradient_gemm(conv, chunk.sums[0]);
    const Gemm dx = pointwise_input_gradient(conv);
    float *buffer = take_scratch(&chunk, 2 * A_BLOCK);
    float *panels = take_scratch(&chunk, B_BLOCK);
    float filter_steps[MAX_BY_ROWS_SIDE], patch_steps[MAX_BY_ROWS_SIDE];
    Panels filters = {0};
    if (conv->dx) {
        filters = pack_panels(&dx.b, outputs, inputs, panel_width(conv->c), chunk.scratch);
        if (uses_mixed_precision(&dx) && conv->o <= MAX_DEPTH) {
            filters = round_panels(filters, chunk.scratch, filter_steps);
        }
    }
    const Index width = panel_width(patch.stop);
    const Index max_rows = B_BLOCK / 2 / round_up(patch.stop, width);
    FOR_EACH_BLOCK(rows, range,
                    even_block_size(length(range), min_index(max_rows, 96), max_rows < MR ? 1 : MR)) {
        Gemm block = dw;
        block.k = rows.stop;
        Panels patches = pack_panels(&dw.b, rows, patch, width, panels);
        if (uses_mixed_precision(&dw)) patches = round_panels(patches, panels, patch_steps);
        multiply_block(&block, outputs, rows, patch, patches, buffer);
        if (chunk.sums[1]) add_column_sums(chunk.sums[1], conv->dy, conv->o, rows, outputs);
        if (conv->dx) multiply_block(&dx, rows, outputs, inputs, filters, buffer);
    }
}
