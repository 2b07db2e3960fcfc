/* Python bindings of the kernels that work element by element or row by row. The NumPy functions of the
 * same names document the arguments.
 *
 * `borrow` returns a checked view of a Python array of the given rank, and `borrow_sized` the
 * data of one with the given number of elements. LAUNCH(kernel, params, work) runs a kernel on
 * threads; `work`, roughly the elements touched, decides on how many. `end_call` reports any
 * error. All are in arguments.h. A factor in `work`, such as 4.0, is an element's rough cost. */

/* Views `x` as a matrix with its last axis as columns. `out` must have the same size, and becomes the
 * field `y`. */
static RowParams parse_rows(Call *call, PyObject *x, PyObject *out, int usage) {
    const Array input = borrow(call, x, ANY_RANK, READ);
    const Index columns = input.rank ? input.shape[input.rank - 1] : 1;
    return (RowParams){input.size / columns, columns, input.data,
                       borrow_sized(call, out, input.size, usage)};
}

static Index element_count(const RowParams *params) { return params->rows * params->columns; }

/* `y = clip(round(x + bias + addend))`, where each part is optional. With a gate, the clip is
 * replaced by its gradient. */
BINDING(apply_epilogue) {
    PyObject *x, *y, *epilogue;
    PARSE_ARGS("OOO", &x, &y, &epilogue);
    RowParams params = parse_rows(call, x, y, WRITE);
    params.epilogue = parse_epilogue(call, epilogue, element_count(&params), params.columns);
    LAUNCH(best_kernels()->apply_epilogue, params, element_count(&params));
    return end_call(call);
}

/* Adds the column sums of `dy` to `dbias`. A reduction is an array that all threads add to. */
BINDING(bias_gradient) {
    PyObject *dy, *dbias;
    PARSE_ARGS("OO", &dy, &dbias);
    RowParams params = parse_rows(call, dy, Py_None, OPTIONAL);
    params.dy = params.x;
    LAUNCH(kernels_for_channels(params.columns)->bias_gradient, params, element_count(&params),
           .reductions = {{borrow_sized(call, dbias, params.columns, WRITE), params.columns}});
    return end_call(call);
}

/* Merges neighbouring axes that all three arrays cross with one stride, so that inner loops are long. It
 * leaves at least two axes. */
static void coalesce_axes(BinaryParams *params) {
    Index *const strides[] = {params->a.strides, params->b.strides, params->out.strides};
    Index *shape = params->axes.shape;
    int rank = 0;
    for (int axis = 0; axis < params->axes.rank; axis++) {
        if (shape[axis] == 1) continue;
        int can_merge = rank > 0;
        for (int i = 0; can_merge && i < 3; i++) {
            can_merge = strides[i][rank - 1] == strides[i][axis] * shape[axis];
        }
        if (can_merge) rank--;
        shape[rank] = can_merge ? shape[rank] * shape[axis] : shape[axis];
        for (int i = 0; i < 3; i++) strides[i][rank] = strides[i][axis];
        rank++;
    }
    for (; rank < 2; rank++) {
        shape[1] = rank ? shape[0] : 1;
        shape[0] = 1;
        for (int i = 0; i < 3; i++) strides[i][1] = rank ? strides[i][0] : 1;
    }
    params->axes.rank = rank;
}

/* Launches an element-wise kernel, with `a` and `b` broadcast to `out`. */
static PyObject *launch_binary_op(Call *call, Kernel *kernel, PyObject *a, PyObject *b, PyObject *out) {
    const Array result = borrow(call, out, ANY_RANK, STRIDED | WRITE);
    BinaryParams params = {outer_axes(call, result, 0)}; /* all of the result's axes */
    params.a = broadcast_to(call, borrow(call, a, ANY_RANK, STRIDED), &params.axes, 0);
    params.b = broadcast_to(call, borrow(call, b, ANY_RANK, STRIDED), &params.axes, 0);
    params.out = broadcast_to(call, result, &params.axes, 0);
    coalesce_axes(&params);
    LAUNCH(kernel, params, result.size);
    return end_call(call);
}

BINDING(copy) {
    PyObject *x, *out;
    PARSE_ARGS("OO", &x, &out);
    return launch_binary_op(call, best_kernels()->copy, x, x, out);
}

#define BINARY_BINDING(name) \
    BINDING(name) { \
        PyObject *a, *b, *out; \
        PARSE_ARGS("OOO", &a, &b, &out); \
        return launch_binary_op(call, best_kernels()->name, a, b, out); \
    }
BINARY_BINDING(add)
BINARY_BINDING(subtract)
BINARY_BINDING(multiply)

BINDING(scatter_add_rows) {
    PyObject *y, *indices, *table;
    PARSE_ARGS("OOO", &y, &indices, &table);
    const Array rows = borrow(call, y, 2, READ);
    const Array table_array = borrow(call, table, 2, WRITE);
    require(call, rows.shape[1] == table_array.shape[1], "the rows differ in length");
    ScatterParams params = {
        .rows = rows.shape[0],
        .columns = rows.shape[1],
        .table_rows = table_array.shape[0],
        .indices = borrow_sized(call, indices, rows.shape[0], AS_INT64),
        .table = table_array.data,
        .y = rows.data,
    };
    LAUNCH(best_kernels()->scatter_add_rows, params, rows.size, .one_chunk_per_thread = 1);
    return end_call(call);
}

/* Launches an activation on `x` as one long row. If `dy` is not None, `out` gets the gradient. */
static PyObject *launch_activation(Call *call, Kernel *kernel, PyObject *x, PyObject *dy, PyObject *out,
                                   float factor, float cubic) {
    RowParams params = parse_rows(call, x, out, WRITE);
    params.columns = element_count(&params);
    params.factor = factor;
    params.cubic = cubic;
    params.dy = borrow_sized(call, dy, params.columns, OPTIONAL);
    LAUNCH(kernel, params, 4.0 * params.columns);
    return end_call(call);
}

BINDING(gelu) {
    PyObject *x, *dy, *out;
    PARSE_ARGS("OOO", &x, &dy, &out);
    return launch_activation(call, best_kernels()->gelu, x, dy, out, 0, 0);
}

/* `x * sigmoid(factor * x + cubic * x^3)`: SiLU, or with `cubic` the tanh form of GELU. */
BINDING(swish) {
    PyObject *x, *dy, *out;
    float factor, cubic;
    PARSE_ARGS("OOOff", &x, &dy, &out, &factor, &cubic);
    return launch_activation(call, best_kernels()->swish, x, dy, out, factor, cubic);
}

BINDING(softmax) {
    PyObject *x, *y;
    float beta;
    PARSE_ARGS("OOf", &x, &y, &beta);
    RowParams params = parse_rows(call, x, y, WRITE);
    params.factor = beta;
    LAUNCH(best_kernels()->softmax, params, 4.0 * element_count(&params));
    return end_call(call);
}

BINDING(softmax_gradient) {
    PyObject *y, *dy, *dx;
    float beta;
    PARSE_ARGS("OOOf", &y, &dy, &dx, &beta);
    RowParams params = parse_rows(call, dy, y, READ);
    params.dy = params.x;
    params.dx = borrow_sized(call, dx, element_count(&params), WRITE);
    params.factor = beta;
    LAUNCH(best_kernels()->softmax_gradient, params, 2.0 * element_count(&params));
    return end_call(call);
}

BINDING(cross_entropy) {
    PyObject *logits, *labels, *soft_labels, *sample_weights, *gradient, *metrics, *ignore_index;
    PARSE_ARGS("OOOOOOO", &logits, &labels, &soft_labels, &sample_weights, &gradient, &metrics,
               &ignore_index);
    const Array z = borrow(call, logits, 3, READ);
    CrossEntropyParams params = {z.shape[0], z.shape[1], z.shape[2], z.data};
    params.soft_labels = borrow_sized(call, soft_labels, z.size, OPTIONAL);
    params.labels = borrow_sized(call, labels, params.samples * params.positions,
                                 params.soft_labels ? AS_INT64 | OPTIONAL : AS_INT64);
    params.sample_weights = borrow_sized(call, sample_weights, params.samples, READ);
    params.gradient = borrow_sized(call, gradient, z.size, WRITE);
    /* Per sample, the means over positions of (loss, valid, correct, valid): a numerator and a
     * denominator for the loss and for the accuracy. */
    params.metrics = borrow_sized(call, metrics, 4 * params.samples, WRITE);
    params.has_ignore_index = ignore_index != Py_None;
    if (!call->failed && params.has_ignore_index) {
        params.ignore_index = PyLong_AsLongLong(ignore_index);
    }
    call->failed |= PyErr_Occurred() != NULL;
    LAUNCH(best_kernels()->cross_entropy, params, 4.0 * z.size);
    return end_call(call);
}

/* Fills in the arguments that both normalization kernels share. An epsilon of None becomes -1. */
static void parse_norm(Call *call, RowParams *params, PyObject *scale, PyObject *epsilon,
                       int subtract_mean) {
    params->scale = borrow_sized(call, scale, params->columns, OPTIONAL);
    params->epsilon = epsilon == Py_None || call->failed ? -1 : PyFloat_AsDouble(epsilon);
    params->subtract_mean = subtract_mean && epsilon != Py_None;
    call->failed |= PyErr_Occurred() != NULL;
}

BINDING(normalize) {
    PyObject *x, *scale, *offset, *y, *epsilon;
    int subtract_mean;
    PARSE_ARGS("OOOOOp", &x, &scale, &offset, &y, &epsilon, &subtract_mean);
    RowParams params = parse_rows(call, x, y, WRITE);
    parse_norm(call, &params, scale, epsilon, subtract_mean);
    params.offset = borrow_sized(call, offset, params.columns, OPTIONAL);
    LAUNCH(best_kernels()->normalize, params, 2.0 * element_count(&params));
    return end_call(call);
}

BINDING(normalize_gradients) {
    PyObject *x, *scale, *dy, *dx, *dscale, *doffset, *epsilon;
    int subtract_mean;
    PARSE_ARGS("OOOOOOOp", &x, &scale, &dy, &dx, &dscale, &doffset, &epsilon, &subtract_mean);
    RowParams params = parse_rows(call, x, dy, READ);
    parse_norm(call, &params, scale, epsilon, subtract_mean);
    params.dy = params.y;
    params.dx = borrow_sized(call, dx, element_count(&params), WRITE | OPTIONAL);
    const Reduction scale_gradient = {borrow_sized(call, dscale, params.columns, WRITE | OPTIONAL),
                                      params.columns};
    const Reduction offset_gradient = {borrow_sized(call, doffset, params.columns, WRITE | OPTIONAL),
                                       params.columns};
    LAUNCH(best_kernels()->normalize_gradient, params, 3.0 * element_count(&params),
           .reductions = {scale_gradient, offset_gradient});
    return end_call(call);
}

BINDING(fake_quantize) {
    PyObject *x, *y, *step, *qmin, *qmax;
    PARSE_ARGS("OOOOO", &x, &y, &step, &qmin, &qmax);
    const Array values = borrow(call, x, 3, READ);
    FakeQuantParams params = {values.shape[0], values.shape[1], values.shape[2], values.data};
    params.y = borrow_sized(call, y, values.size, WRITE);
    params.step = borrow_sized(call, step, params.channels, READ);
    params.qmin = borrow_sized(call, qmin, params.channels, READ);
    params.qmax = borrow_sized(call, qmax, params.channels, READ);
    LAUNCH(best_kernels()->fake_quantize, params, values.size);
    return end_call(call);
}

BINDING(augment_image) {
    PyObject *image, *colour, *out;
    AugmentParams params;
    PARSE_ARGS("O(dddd)OfO", &image, &params.top, &params.left, &params.bottom, &params.right, &colour,
               &params.fill, &out);
    const Array input = borrow(call, image, 3, AS_UINT8);
    const Array output = borrow(call, out, 3, WRITE);
    params.height = input.shape[0];
    params.width = input.shape[1];
    params.channels = input.shape[2];
    params.out_height = output.shape[0];
    params.out_width = output.shape[1];
    require(call, params.channels <= 4 && params.channels == output.shape[2], "the channels do not match");
    require(call, max_index(params.height, params.width) <= INT32_MAX, "the image is too large");
    params.image = input.data;
    params.out = output.data;
    params.colour = borrow_sized(call, colour, (params.channels + 1) * params.channels, READ);
    /* The scratch holds an input row, an output row, and three numbers for each output column. */
    LAUNCH(best_kernels()->augment_image, params, output.size, 4 * params.width + 7 * params.out_width + 64);
    return end_call(call);
}
