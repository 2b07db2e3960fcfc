/* Borrows arrays from Python through the buffer protocol, validates them, and launches kernels.
 *
 * Errors are sticky: after the first failure every helper does nothing and returns a harmless value. So
 * a binding reads straight through without checks, and `end_call` reports the error. */

/* Flags for the `usage` of an array. OPTIONAL allows None, and STRIDED a non-contiguous array. */
enum { READ = 0, WRITE = 1, OPTIONAL = 2, STRIDED = 4, ANY_RANK = -1 };
enum { AS_UINT8 = 8, AS_INT64 = 16 }; /* element types other than float32 */

/* The state of one call from Python: the buffers to release, and whether it has failed. */
typedef struct {
    Py_buffer buffers[12];
    int count, failed;
} Call;

/* A borrowed array, with strides in elements. `data` is NULL for None. */
typedef struct {
    void *data;
    int rank;
    Index size, shape[MAX_AXES + 2], strides[MAX_AXES + 2]; /* an axis of length 1 has the stride 0 */
} Array;

/* Declares a function of the Python module. */
#define BINDING(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)

/* Parses the positional arguments as PyArg_ParseTuple does, and declares `call`. */
#define PARSE_ARGS(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL; \
    Call call_state, *call = &call_state; \
    call->count = call->failed = 0

/* Fails the call with a ValueError unless `condition` holds. */
static void require(Call *call, int condition, const char *message) {
    if (condition || call->failed) return;
    PyErr_SetString(PyExc_ValueError, message);
    call->failed = 1;
}

/* Returns a view of `object`, after checking its type, alignment and rank. The view is valid until
 * `end_call`. */
static Array borrow(Call *call, PyObject *object, int rank, int usage) {
    Array array = {0};
    if (call->failed || (object == Py_None && usage & OPTIONAL)) return array;
    Py_buffer *view = &call->buffers[call->count];
    int flags = PyBUF_FORMAT | (usage & STRIDED ? PyBUF_STRIDES : PyBUF_C_CONTIGUOUS);
    call->failed = PyObject_GetBuffer(object, view, flags | (usage & WRITE ? PyBUF_WRITABLE : 0)) < 0;
    if (call->failed) return array;
    call->count++;
    const char *format = view->format + (view->format[0] == '<' && PY_LITTLE_ENDIAN);
    const char *letters = "f";
    Index bytes = 4;
    if (usage & AS_UINT8) {
        letters = "B";
        bytes = 1;
    } else if (usage & AS_INT64) {
        letters = "lq";
        bytes = 8;
    }
    require(call, format[0] && !format[1] && strchr(letters, format[0]) && view->itemsize == bytes,
            "an array has the wrong type");
    require(call, (uintptr_t)view->buf % bytes == 0, "an array is not aligned");
    require(call, rank == ANY_RANK ? view->ndim <= MAX_AXES + 2 : view->ndim == rank,
            "an array has the wrong rank");
    require(call, view->len > 0, "an array is empty");
    for (int axis = 0; !call->failed && axis < view->ndim; axis++) {
        array.shape[axis] = view->shape[axis];
        array.strides[axis] = view->shape[axis] == 1 ? 0 : view->strides[axis] / bytes;
        require(call, view->shape[axis] == 1 || view->strides[axis] % bytes == 0,
                "an array is not aligned");
    }
    if (call->failed) return (Array){0};
    array.data = view->buf;
    array.rank = view->ndim;
    array.size = view->len / bytes;
    return array;
}

/* Returns the data of a contiguous array of any shape, which must have `size` elements. */
static void *borrow_sized(Call *call, PyObject *object, Index size, int usage) {
    Array array = borrow(call, object, ANY_RANK, usage);
    require(call, !array.data || array.size == size, "the arrays' sizes do not match");
    return array.data;
}

/* Returns all but the last `inner` axes of an array. */
static Axes outer_axes(Call *call, Array array, int inner) {
    Axes axes = {array.rank - inner, 1};
    require(call, axes.rank >= 0 && axes.rank <= MAX_AXES, "an array has the wrong rank");
    if (call->failed) return (Axes){0};
    for (int axis = 0; axis < axes.rank; axis++) {
        axes.shape[axis] = array.shape[axis];
        axes.count *= array.shape[axis];
    }
    return axes;
}

/* Returns the strides with which an array broadcasts to `axes`. It has `inner` (0 or 2) more axes after
 * those. */
static Strided broadcast_to(Call *call, Array array, const Axes *axes, int inner) {
    Strided strided = {array.data};
    require(call, !array.data || array.rank == axes->rank + inner, "an array has the wrong rank");
    for (int axis = 0; !call->failed && array.data && axis < axes->rank; axis++) {
        require(call, array.shape[axis] == 1 || array.shape[axis] == axes->shape[axis],
                "the shapes do not broadcast");
        strided.strides[axis] = array.strides[axis];
    }
    if (inner && !call->failed) {
        strided.row_stride = array.strides[axes->rank];
        strided.column_stride = array.strides[axes->rank + 1];
    }
    return strided;
}

/* Returns an array as a batch of matrices of exactly `rows` x `columns`. An array that is written may
 * not broadcast. */
static Strided as_matrices(Call *call, Array array, const Axes *axes, Index rows, Index columns,
                           int usage) {
    Strided strided = broadcast_to(call, array, axes, 2);
    if (call->failed || !array.data) return strided;
    require(call,
            array.shape[axes->rank] == rows && array.shape[axes->rank + 1] == columns &&
                (!(usage & WRITE) || array.size == axes->count * rows * columns),
            "the matrices' shapes do not match");
    if (rows == 1) strided.row_stride = 1;
    if (columns == 1) strided.column_stride = 1;
    return strided;
}

/* Reads the operations that follow a kernel's sums (bias, addend, rounding and clamp) from an Epilogue of
 * kernels/epilogue.py. The output is contiguous, with `size` elements and `channels` in its last axis. */
static Epilogue parse_epilogue(Call *call, PyObject *object, Index size, Index channels) {
    Epilogue epilogue = NO_EPILOGUE;
    PyObject *bias, *addend, *gate;
    require(call, PyTuple_Check(object), "the epilogue must be a tuple");
    if (!call->failed) {
        call->failed = !PyArg_ParseTuple(object, "OOOfff", &bias, &addend, &gate, &epilogue.low,
                                         &epilogue.high, &epilogue.step);
    }
    if (call->failed) return epilogue;
    epilogue.bias = borrow_sized(call, bias, channels, OPTIONAL);
    epilogue.addend = borrow_sized(call, addend, size, OPTIONAL);
    epilogue.gate = borrow_sized(call, gate, size, OPTIONAL);
    return epilogue;
}

/* Converts a Python Window to the geometry from `input` (N, H, W, C) to `output` (N, OH, OW, O). The
 * first six of its fields are sizes, strides and dilations, and the last two the padding. */
static WindowParams parse_window(Call *call, PyObject *window, Array input, Array output) {
    int fields[8] = {0};
    require(call, PyTuple_Check(window), "the window must be a tuple");
    if (!call->failed) {
        call->failed = !PyArg_ParseTuple(window, "iiiiiiii", fields, fields + 1, fields + 2, fields + 3,
                                         fields + 4, fields + 5, fields + 6, fields + 7);
    }
    for (int i = 0; i < 6; i++) {
        require(call, fields[i] > 0, "a window's sizes must be positive");
    }
    require(call, (double)fields[0] * fields[1] <= INT32_MAX, "the window is too large");
    require(call, input.shape[0] == output.shape[0], "the arrays differ in their number of images");
    if (call->failed) return (WindowParams){0};
    return (WindowParams){
        .n = input.shape[0],
        .h = input.shape[1],
        .w = input.shape[2],
        .c = input.shape[3],
        .oh = output.shape[1],
        .ow = output.shape[2],
        .o = output.shape[3],
        .kh = fields[0],
        .kw = fields[1],
        .stride_h = fields[2],
        .stride_w = fields[3],
        .dilation_h = fields[4],
        .dilation_w = fields[5],
        .pad_top = fields[6],
        .pad_left = fields[7],
        .epilogue = NO_EPILOGUE,
    };
}

/* Runs a kernel without the GIL, or records it for replay (see tape.h). `bytes` is the size of
 * `params`. */
static void launch(Call *call, Kernel *kernel, const void *params, size_t bytes, LaunchPlan plan) {
    if (call->failed) return;
    int succeeded;
    if (recording) {
        succeeded = append_to_tape(recording, kernel, params, bytes, plan);
    } else {
        Py_BEGIN_ALLOW_THREADS
        succeeded = run_kernel(kernel, params, &plan);
        Py_END_ALLOW_THREADS
    }
    if (!succeeded) {
        call->failed = 1;
        PyErr_NoMemory();
    }
}

/* Launches a kernel. The arguments after `params` initialize its LaunchPlan (runtime/dispatch.h):
 * first roughly the elements that it touches, then its scratch floats per thread. */
#define LAUNCH(kernel, params, ...) \
    launch(call, kernel, &(params), sizeof(params), (LaunchPlan){__VA_ARGS__})

/* Releases the borrowed arrays, and returns None, or NULL if the call failed. */
static PyObject *end_call(Call *call) {
    while (call->count) PyBuffer_Release(&call->buffers[--call->count]);
    if (call->failed) return NULL;
    Py_RETURN_NONE;
}
