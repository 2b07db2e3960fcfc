/* Borrows arrays from Python and checks them. After the first failure every step does nothing and
 * returns a harmless value, so a function reads straight through and `done` reports the error. */
enum { READ = 0, WRITE = 1, OPTIONAL = 2, STRIDED = 4, ANY_RANK = -1 };
enum { BYTES = 8, LONGS = 16 }; /* instead of float32 */

typedef struct {
    Py_buffer held[12];
    int count, failed;
} Call;

typedef struct {
    void *data;
    int rank;
    Index size, shape[MOST_AXES + 2], strides[MOST_AXES + 2]; /* an axis of length 1 has the stride 0 */
} Array;

#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)
#define PARSE(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL; \
    Call own_call, *call = &own_call; \
    call->count = call->failed = 0

static void require(Call *call, int holds, const char *message) {
    if (holds || call->failed) return;
    PyErr_SetString(PyExc_ValueError, message);
    call->failed = 1;
}

static Array borrow(Call *call, PyObject *object, int rank, int use) {
    Array array = {0};
    if (call->failed || (object == Py_None && use & OPTIONAL)) return array;
    Py_buffer *view = &call->held[call->count];
    int flags = PyBUF_FORMAT | (use & STRIDED ? PyBUF_STRIDES : PyBUF_C_CONTIGUOUS);
    call->failed = PyObject_GetBuffer(object, view, flags | (use & WRITE ? PyBUF_WRITABLE : 0)) < 0;
    if (call->failed) return array;
    call->count++;
    const char *format = view->format + (view->format[0] == '<' && PY_LITTLE_ENDIAN);
    const char *letters = use & BYTES ? "B" : use & LONGS ? "lq" : "f";
    const Index bytes = use & BYTES ? 1 : use & LONGS ? 8 : 4;
    require(call, format[0] && !format[1] && strchr(letters, format[0]) && view->itemsize == bytes,
            "an array has the wrong type");
    require(call, (uintptr_t)view->buf % bytes == 0, "an array is not aligned");
    require(call, rank == ANY_RANK ? view->ndim <= MOST_AXES + 2 : view->ndim == rank, "an array has the wrong rank");
    require(call, view->len > 0, "an array is empty");
    for (int axis = 0; !call->failed && axis < view->ndim; axis++) {
        array.shape[axis] = view->shape[axis];
        array.strides[axis] = view->shape[axis] == 1 ? 0 : view->strides[axis] / bytes;
        require(call, view->shape[axis] == 1 || view->strides[axis] % bytes == 0, "an array is not aligned");
    }
    if (call->failed) return (Array){0};
    array.data = view->buf, array.rank = view->ndim, array.size = view->len / bytes;
    return array;
}

/* A contiguous array of any shape with `size` elements. */
static void *borrow_sized(Call *call, PyObject *object, Index size, int use) {
    Array array = borrow(call, object, ANY_RANK, use);
    require(call, !array.data || array.size == size, "the arrays' sizes do not match");
    return array.data;
}

/* All but the last `inner` axes. */
static Axes outer_axes(Call *call, Array array, int inner) {
    Axes axes = {array.rank - inner, 1};
    require(call, axes.rank >= 0 && axes.rank <= MOST_AXES, "an array has the wrong rank");
    if (call->failed) return (Axes){0};
    for (int axis = 0; axis < axes.rank; axis++) axes.count *= axes.shape[axis] = array.shape[axis];
    return axes;
}

/* An array that broadcasts along `axes`, with `inner` axes behind them. */
static Strided along(Call *call, Array array, const Axes *axes, int inner) {
    Strided strided = {array.data};
    require(call, !array.data || array.rank == axes->rank + inner, "an array has the wrong rank");
    for (int axis = 0; !call->failed && array.data && axis < axes->rank; axis++) {
        require(call, array.shape[axis] == 1 || array.shape[axis] == axes->shape[axis], "the shapes do not broadcast");
        strided.strides[axis] = array.strides[axis];
    }
    if (inner && !call->failed) strided.row = array.strides[axes->rank], strided.column = array.strides[axes->rank + 1];
    return strided;
}

/* Matrices of exactly that shape. One that is written does not broadcast. */
static Strided matrices(Call *call, Array array, const Axes *axes, Index rows, Index columns, int use) {
    Strided strided = along(call, array, axes, 2);
    if (call->failed || !array.data) return strided;
    require(call, array.shape[axes->rank] == rows && array.shape[axes->rank + 1] == columns &&
                      (!(use & WRITE) || array.size == axes->count * rows * columns),
            "the matrices' shapes do not match");
    if (rows == 1) strided.row = 1;
    if (columns == 1) strided.column = 1;
    return strided;
}

/* For contiguous results. */
static Finish finish_for(Call *call, PyObject *object, Index size, Index channels) {
    Finish f = PLAIN;
    PyObject *bias, *addend, *gate;
    require(call, PyTuple_Check(object), "the finish must be a tuple");
    if (!call->failed) call->failed = !PyArg_ParseTuple(object, "OOOfff", &bias, &addend, &gate, &f.low, &f.high, &f.step);
    if (call->failed) return f;
    f.bias = borrow_sized(call, bias, channels, OPTIONAL);
    f.addend = borrow_sized(call, addend, size, OPTIONAL);
    f.gate = borrow_sized(call, gate, size, OPTIONAL);
    return f;
}

/* The geometry of windows from `image` (N, H, W, C) to `results` (N, OH, OW, O). */
static Sliding sliding(Call *call, PyObject *window, Array image, Array results) {
    int v[8] = {0};
    require(call, PyTuple_Check(window), "the window must be a tuple");
    if (!call->failed)
        call->failed = !PyArg_ParseTuple(window, "iiiiiiii", v, v + 1, v + 2, v + 3, v + 4, v + 5, v + 6, v + 7);
    for (int i = 0; i < 6; i++) require(call, v[i] > 0, "a window's sizes must be positive");
    require(call, (double)v[0] * v[1] <= INT32_MAX, "the window is too large");
    require(call, image.shape[0] == results.shape[0], "the arrays differ in their number of images");
    if (call->failed) return (Sliding){0};
    return (Sliding){image.shape[0], image.shape[1], image.shape[2], image.shape[3], results.shape[1],
                     results.shape[2], results.shape[3], v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7],
                     .finish = PLAIN};
}

static void start(Call *call, Loop *loop, const void *job, size_t bytes, Needs needs) {
    if (call->failed) return;
    int has_memory;
    if (recording) has_memory = append(recording, loop, job, bytes, needs);
    else {
        Py_BEGIN_ALLOW_THREADS
        has_memory = spread(loop, job, &needs);
        Py_END_ALLOW_THREADS
    }
    if (!has_memory) call->failed = 1, PyErr_NoMemory();
}

#define RUN(loop, job, ...) start(call, loop, &(job), sizeof(job), (Needs){__VA_ARGS__})

static PyObject *done(Call *call) {
    while (call->count) PyBuffer_Release(&call->held[--call->count]);
    if (call->failed) return NULL;
    Py_RETURN_NONE;
}
