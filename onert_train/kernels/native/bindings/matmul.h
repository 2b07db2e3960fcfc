/* Python bindings of the kernels that are built on GEMM: matrix products, dense convolutions and
 * attention. The NumPy function that `Backend` has under the same name documents each binding's
 * arguments.
 *
 * `borrow` returns a checked view of a Python array of the given rank, and `borrow_sized` the
 * data of one with the given number of elements. LAUNCH(kernel, params, work, scratch) runs a
 * kernel on threads; `work`, roughly the elements touched, decides on how many. `end_call`
 * reports any error. All are in arguments.h. A chunk is a part of a call's work, for one thread.
 * The epilogue adds a bias and a residual, rounds to the output's quantization step if it has one,
 * and applies a clamp such as ReLU or its gradient. The size thresholds affect only the speed. */

/* Returns the plan for `count` products (m, k) @ (k, n). A thread normally gets 4 chunks. For a
 * single product it gets one, unless each of the 4 would still have 512 rows or 192 columns. */
static LaunchPlan gemm_plan(double count, double m, double n, double k) {
    const int one_chunk_per_thread = count == 1 && fmax(m / 512, n / 192) < 4 * num_threads;
    return (LaunchPlan){count * (m * n * k / 16 + n * k + m * n), GEMM_SCRATCH, one_chunk_per_thread};
}

/* Defines the bindings `name` and `name_mixed` from the function `run_name`. */
#define BINDINGS_FOR_BOTH_PRECISIONS(name) \
    BINDING(name) { return run_##name(args, 0); } \
    BINDING(name##_mixed) { return run_##name(args, 1); }

static PyObject *run_matmul(PyObject *args, int is_mixed) {
    PyObject *left, *right, *result, *epilogue;
    PARSE_ARGS("OOOO", &left, &right, &result, &epilogue);
    const Array a = borrow(call, left, ANY_RANK, STRIDED);
    const Array b = borrow(call, right, ANY_RANK, STRIDED);
    const Array out = borrow(call, result, ANY_RANK, WRITE);
    MatmulParams params = {outer_axes(call, out, 2), .is_mixed = is_mixed};
    params.m = out.shape[params.batch.rank];
    params.n = out.shape[params.batch.rank + 1];
    params.k = b.shape[params.batch.rank];
    params.a = as_matrices(call, a, &params.batch, params.m, params.k, READ);
    params.b = as_matrices(call, b, &params.batch, params.k, params.n, READ);
    params.out = as_matrices(call, out, &params.batch, params.m, params.n, WRITE);
    params.epilogue = parse_epilogue(call, epilogue, out.size, params.n);
    launch(call, best_kernels()->matmul, &params, sizeof params,
           gemm_plan(params.batch.count, params.m, params.n, params.k));
    return end_call(call);
}

BINDINGS_FOR_BOTH_PRECISIONS(matmul)

BINDING(quantized_matmul) {
    PyObject *x, *weights, *scales, *y, *epilogue;
    int bits, transpose;
    PARSE_ARGS("O(OOi)OpO", &x, &weights, &scales, &bits, &y, &transpose, &epilogue);
    const Array input = borrow(call, x, 2, READ);
    const Array bytes = borrow(call, weights, 2, AS_UINT8);
    const Array scale_array = borrow(call, scales, 2, READ);
    require(call, bits == 4 || bits == 8, "quantized weights must have 4 or 8 bits");
    if (call->failed) return end_call(call);
    const Index rows = bytes.shape[0];
    const Index columns = bytes.shape[1] * 8 / bits;
    const Index n = transpose ? rows : columns;
    require(call, scale_array.shape[0] == rows && columns % (32 * scale_array.shape[1]) == 0,
            "the scales do not fit the quantized weights");
    require(call, input.shape[1] == (transpose ? columns : rows), "the matrices' shapes do not match");
    QuantizedMatmulParams params = {
        .rows = rows,
        .columns = columns,
        .block_size = columns / scale_array.shape[1],
        .weights = bytes.data,
        .scales = scale_array.data,
        .bits = bits,
        .transpose = transpose,
        .m = input.shape[0],
        .x = input.data,
    };
    params.y = borrow_sized(call, y, params.m * n, WRITE);
    params.epilogue = parse_epilogue(call, epilogue, params.m * n, n);
    LAUNCH(best_kernels()->quantized_matmul, params, (params.m / 32.0 + 0.25) * rows * columns,
           QUANTIZED_SCRATCH, .one_chunk_per_thread = 1);
    return end_call(call);
}

static Index patch_size(const WindowParams *conv) { return conv->kh * conv->kw * conv->c; }
static Index output_pixels(const WindowParams *conv) { return conv->n * conv->oh * conv->ow; }

/* Returns the parameters that the forward passes of all convolutions share. */
static WindowParams parse_forward(Call *call, PyObject *x, PyObject *y, PyObject *window,
                                  PyObject *epilogue) {
    const Array input = borrow(call, x, 4, READ);
    const Array output = borrow(call, y, 4, WRITE);
    WindowParams conv = parse_window(call, window, input, output);
    conv.x = input.data;
    conv.y = output.data;
    conv.epilogue = parse_epilogue(call, epilogue, output.size, conv.o);
    require(call, (double)conv.kh * conv.kw * max_index(conv.c, conv.o) <= INT32_MAX,
            "the filters are too large");
    return conv;
}

/* Parses the arguments of a convolution's gradients, and initializes `call`. A gradient that is None is
 * not computed. `is_dense` is 0 for depthwise filters. */
static WindowParams parse_backward(Call *call, PyObject *args, int is_dense) {
    PyObject *x, *w, *dy, *dx, *dw, *dbias, *window, *epilogue;
    call->count = 0;
    call->failed = !PyArg_ParseTuple(args, "OOOOOOOO", &x, &w, &dy, &dx, &dw, &dbias, &window, &epilogue);
    if (call->failed) return (WindowParams){0};
    const Array gradient = borrow(call, dx, 4, WRITE | OPTIONAL);
    const Array output = borrow(call, dy, 4, READ);
    const Array input = gradient.data ? gradient : borrow(call, x, 4, READ);
    WindowParams conv = parse_window(call, window, input, output);
    require(call, (double)conv.kh * conv.kw * max_index(conv.c, conv.o) <= INT32_MAX,
            "the filters are too large");
    const Index weights = patch_size(&conv) * (is_dense ? conv.o : 1);
    conv.dx = gradient.data;
    conv.dy = output.data;
    conv.dfilter = borrow_sized(call, dw, weights, WRITE | OPTIONAL);
    conv.dbias = borrow_sized(call, dbias, conv.o, WRITE | OPTIONAL);
    conv.x = borrow_sized(call, x, input.size, conv.dfilter ? READ : OPTIONAL);
    conv.filter = borrow_sized(call, w, weights, conv.dx ? READ : OPTIONAL);
    conv.epilogue = parse_epilogue(call, epilogue, input.size, conv.c);
    return conv;
}

/* Returns the data of an array of panels: the filters, copied into strips of a few filters each in
 * the order in which GEMM reads them. `depth` is the length of one filter, in 32-bit elements. The
 * size leaves room to pad the last strip, and must match `panel_elements` in convolution.py. */
static float *borrow_panels(Call *call, PyObject *panels, Index depth, Index filters, int usage) {
    return borrow_sized(call, panels, depth * (filters + MAX_PANEL_WIDTH), usage);
}

BINDING(pack_filters) {
    PyObject *w, *panels;
    PARSE_ARGS("OO", &w, &panels);
    const Array filters = borrow(call, w, 2, READ);
    WindowParams conv = {
        .o = filters.shape[0], .kh = 1, .kw = 1, .c = filters.shape[1], .filter = filters.data};
    conv.panels = borrow_panels(call, panels, conv.c, conv.o, WRITE);
    LAUNCH(best_kernels()->pack_filters, conv, filters.size);
    return end_call(call);
}

static PyObject *run_convolve(PyObject *args, int is_mixed) {
    PyObject *x, *w, *y, *window, *epilogue, *panels;
    PARSE_ARGS("OOOOOO", &x, &w, &y, &window, &epilogue, &panels);
    WindowParams conv = parse_forward(call, x, y, window, epilogue);
    conv.filter = borrow_sized(call, w, conv.o * patch_size(&conv), READ);
    conv.panels = borrow_panels(call, panels, patch_size(&conv), conv.o, OPTIONAL);
    conv.is_mixed = is_mixed;
    LaunchPlan plan = gemm_plan(1, output_pixels(&conv), conv.o, patch_size(&conv));
    /* Without `panels`, every further chunk may pack the filters again. With them, allow more
     * chunks if there are at least 16 output pixels per filter. */
    plan.one_chunk_per_thread &= !conv.panels || output_pixels(&conv) < 16 * conv.o;
    launch(call, best_kernels()->convolve, &conv, sizeof conv, plan);
    return end_call(call);
}

BINDINGS_FOR_BOTH_PRECISIONS(convolve)

/* Convolves in integers. `x` holds whole multiples of `step`, its quantization step. `panels` holds
 * the filters as int16, two in each 32-bit element, so one filter is `pairs` elements long.
 * `scales` turns each filter's integer sum into a float. Only the NumPy version reads `w`. */
BINDING(convolve_quantized) {
    PyObject *x, *w, *scales, *y, *window, *epilogue, *panels;
    float step;
    PARSE_ARGS("OfOOOOOO", &x, &step, &w, &scales, &y, &window, &epilogue, &panels);
    WindowParams conv = parse_forward(call, x, y, window, epilogue);
    const Index pairs = ceil_div(patch_size(&conv), 2);
    conv.scales = borrow_sized(call, scales, conv.o, READ);
    conv.step = step;
    conv.panels = borrow_panels(call, panels, pairs, conv.o, READ);
    launch(call, best_kernels()->convolve, &conv, sizeof conv,
           gemm_plan(1, output_pixels(&conv), conv.o, pairs));
    return end_call(call);
}

/* For small filters on large images, the kernel that goes by rows computes `dfilter`, `dbias` and,
 * for a 1x1 convolution, `dx`. The general kernel computes the gradients that remain. */
static PyObject *run_convolve_gradients(PyObject *args, int is_mixed) {
    Call call_state;
    Call *call = &call_state;
    WindowParams conv = parse_backward(call, args, 1);
    conv.is_mixed = is_mixed;
    const Index patch = patch_size(&conv);
    const Index weights = conv.o * patch;
    const int is_pointwise = conv.kh * conv.kw * conv.stride_h * conv.stride_w == 1 && !conv.pad_top &&
                             !conv.pad_left && conv.h == conv.oh && conv.w == conv.ow;
    /* Small: all filters fit in half a packed block. Large: at least 384 output pixels in the batch. */
    const int by_rows = conv.dfilter && weights <= B_BLOCK / 2 &&
                        max_index(patch, conv.o) <= MAX_BY_ROWS_SIDE && output_pixels(&conv) >= 384;
    if (by_rows) {
        WindowParams row_params = conv;
        if (is_pointwise) {
            conv.dx = NULL;
        } else {
            row_params.dx = NULL;
        }
        LAUNCH(best_kernels()->convolve_gradients_by_rows, row_params,
               output_pixels(&conv) * (weights / 8.0 + patch + conv.o),
               GEMM_SCRATCH + conv.o * (conv.c + MAX_PANEL_WIDTH),
               .reductions = {{conv.dfilter, weights}, {conv.dbias, conv.o}});
        conv.dfilter = conv.dbias = NULL;
    }
    LaunchPlan plan = gemm_plan(1, output_pixels(&conv), conv.o, patch);
    const int num_products = (conv.dx != NULL) + (conv.dfilter != NULL);
    plan.work *= num_products;
    plan.one_chunk_per_thread = 1;
    if (conv.dx || conv.dfilter || conv.dbias) {
        launch(call, best_kernels()->convolve_gradients, &conv, sizeof conv, plan);
    }
    return end_call(call);
}

BINDINGS_FOR_BOTH_PRECISIONS(convolve_gradients)

/* Checks that the Winograd kernels support the convolution, and returns their plan. */
static LaunchPlan winograd_plan(Call *call, const WindowParams *conv) {
    require(call,
            conv->kh == 3 && conv->kw == 3 &&
                conv->stride_h * conv->stride_w * conv->dilation_h * conv->dilation_w == 1,
            "the window must be 3x3, without stride or dilation");
    require(call, (double)conv->n * (conv->h + conv->oh) * (conv->w + conv->ow) <= UINT32_MAX,
            "there are too many tiles");
    return (LaunchPlan){(double)output_pixels(conv) * conv->c * conv->o / 4,
                        winograd_scratch_size(max_index(conv->c, conv->o)), .one_chunk_per_thread = 1};
}

BINDING(winograd) {
    PyObject *x, *w, *y, *window, *epilogue;
    PARSE_ARGS("OOOOO", &x, &w, &y, &window, &epilogue);
    WindowParams conv = parse_forward(call, x, y, window, epilogue);
    conv.filter = borrow_sized(call, w, conv.o * patch_size(&conv), READ);
    launch(call, best_kernels()->winograd, &conv, sizeof conv, winograd_plan(call, &conv));
    return end_call(call);
}

BINDING(winograd_gradients) {
    Call call_state;
    Call *call = &call_state;
    WindowParams conv = parse_backward(call, args, 1);
    LaunchPlan plan = winograd_plan(call, &conv);
    LaunchPlan by_tiles = plan;
    by_tiles.reductions[0] = (Reduction){conv.dfilter, conv.o * patch_size(&conv)};
    by_tiles.reductions[1] = (Reduction){conv.dbias, conv.o};
    /* Threads can split `dfilter` by tiles (16 output pixels each) or by input channels. By tiles,
     * each chunk needs its own copy of `dfilter` and `dbias` to add to. By channels, each repeats
     * the Winograd transform of `dy`. So split by tiles if `dfilter` is small and there are at
     * least 4 tiles per channel. From 16 tiles per channel, a thread may get several chunks. */
    if (conv.dfilter && output_pixels(&conv) / 16 >= 4 * max_index(conv.c, conv.o) &&
        by_tiles.reductions[0].count <= MAX_CACHED_FILTERS / 4) {
        by_tiles.one_chunk_per_thread = output_pixels(&conv) / 16 < 16 * max_index(conv.c, conv.o);
        launch(call, best_kernels()->winograd_weight_gradient_by_tiles, &conv, sizeof conv, by_tiles);
        conv.dfilter = conv.dbias = NULL;
    }
    if (conv.dx || conv.dfilter || conv.dbias) {
        launch(call, best_kernels()->winograd_gradients, &conv, sizeof conv, plan);
    }
    return end_call(call);
}

/* Returns the parameters that both attention kernels share. `y` is the output or its gradient, as
 * `usage` says. */
static AttentionParams parse_attention(Call *call, PyObject *q, PyObject *k, PyObject *v, PyObject *mask,
                                       PyObject *y, int usage, float scale) {
    const Array keys = borrow(call, k, ANY_RANK, STRIDED);
    const Array output = borrow(call, y, ANY_RANK, STRIDED | usage);
    const Array mask_array = borrow(call, mask, ANY_RANK, STRIDED | OPTIONAL);
    AttentionParams attn = {outer_axes(call, output, 2), .scale = scale};
    const int last = attn.heads.rank + 1;
    attn.queries = output.shape[last - 1];
    attn.value_dim = output.shape[last];
    attn.keys = keys.shape[last - 1];
    attn.key_dim = keys.shape[last];
    attn.q = as_matrices(call, borrow(call, q, ANY_RANK, STRIDED), &attn.heads, attn.queries, attn.key_dim,
                         READ);
    attn.k = as_matrices(call, keys, &attn.heads, attn.keys, attn.key_dim, READ);
    attn.v =
        as_matrices(call, borrow(call, v, ANY_RANK, STRIDED), &attn.heads, attn.keys, attn.value_dim, READ);
    attn.y = as_matrices(call, output, &attn.heads, attn.queries, attn.value_dim, usage);
    attn.mask = broadcast_to(call, mask_array, &attn.heads, 2);
    require(call,
            (!attn.mask.row_stride || mask_array.shape[last - 1] == attn.queries) &&
                (!attn.mask.column_stride ||
                 (attn.mask.column_stride == 1 && mask_array.shape[last] == attn.keys)),
            "the mask does not fit the scores");
    return attn;
}

/* Returns the LaunchPlan's estimate of the work of the forward pass. */
static double attention_work(const AttentionParams *attn) {
    return (double)attn->heads.count * attn->queries * attn->keys *
           (2 + (attn->key_dim + attn->value_dim) / 16);
}

BINDING(attend) {
    PyObject *q, *k, *v, *mask, *y;
    float scale;
    PARSE_ARGS("OOOOOf", &q, &k, &v, &mask, &y, &scale);
    const AttentionParams attn = parse_attention(call, q, k, v, mask, y, WRITE, scale);
    LAUNCH(best_kernels()->attend, attn, attention_work(&attn), attention_scratch_size(&attn));
    return end_call(call);
}

BINDING(attend_gradients) {
    PyObject *q, *k, *v, *mask, *dy, *dq, *dk, *dv;
    float scale;
    PARSE_ARGS("OOOOOOOOf", &q, &k, &v, &mask, &dy, &dq, &dk, &dv, &scale);
    AttentionParams attn = parse_attention(call, q, k, v, mask, dy, READ, scale);
    const int usage = STRIDED | WRITE | OPTIONAL;
    attn.dq = as_matrices(call, borrow(call, dq, ANY_RANK, usage), &attn.heads, attn.queries, attn.key_dim,
                          usage);
    attn.dk =
        as_matrices(call, borrow(call, dk, ANY_RANK, usage), &attn.heads, attn.keys, attn.key_dim, usage);
    attn.dv =
        as_matrices(call, borrow(call, dv, ANY_RANK, usage), &attn.heads, attn.keys, attn.value_dim, usage);
    LAUNCH(best_kernels()->attend_gradients, attn, 2 * attention_work(&attn),
           attention_scratch_size(&attn));
    return end_call(call);
}
