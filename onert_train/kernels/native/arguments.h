/* Borrows arrays from Python and checks them. After the first failure every step does nothing and
 * returns a harmless value, so a function reads straight through and `run` reports the error. */
enum { READ = 0, WRITE = 1, OPTIONAL = 2, STRIDED = 4, ANY_RANK = -1 };

typedef struct {
    Py_buffer held[6];
    int count, failed;
} Call;

typedef struct {
    float *data;
    Index size, shape[6], strides[2];
} Floats;

static void require(Call *call, int holds, const char *message) {
    if (holds || call->failed) return;
    PyErr_SetString(PyExc_ValueError, message);
    call->failed = 1;
}

static Floats borrow(Call *call, PyObject *object, int rank, int use) {
    Floats array = {0};
    if (call->failed || (object == Py_None && use & OPTIONAL)) return array;
    Py_buffer *view = &call->held[call->count];
    int flags = PyBUF_FORMAT | (use & STRIDED ? PyBUF_STRIDES : PyBUF_C_CONTIGUOUS);
    call->failed = PyObject_GetBuffer(object, view, flags | (use & WRITE ? PyBUF_WRITABLE : 0)) < 0;
    if (call->failed) return array;
    call->count++;
    const char *format = view->format + (view->format[0] == '<' && PY_LITTLE_ENDIAN);
    require(call, !strcmp(format, "f") && (uintptr_t)view->buf % 4 == 0,
            "expected an aligned float32 array");
    require(call, rank == ANY_RANK || view->ndim == rank, "an array has the wrong rank");
    require(call, view->len > 0, "an array is empty");
    if (call->failed) return array;
    array.data = view->buf;
    array.size = view->len / 4;
    for (int axis = 0; axis < rank; axis++) array.shape[axis] = view->shape[axis];
    for (int axis = 0; use & STRIDED && axis < rank; axis++) {
        require(call, view->strides[axis] % 4 == 0, "expected an aligned float32 array");
        array.strides[axis] = view->shape[axis] == 1 ? 1 : view->strides[axis] / 4;
    }
    return array;
}

/* A contiguous array of any shape with `size` elements. */
static float *borrow_sized(Call *call, PyObject *object, Index size, int use) {
    Floats array = borrow(call, object, ANY_RANK, use);
    require(call, !array.data || array.size == size, "the arrays' sizes do not match");
    return array.data;
}

/* The geometry of windows from `image` (N, H, W, C) to `results` (N, OH, OW, ..., C). */
static Sliding sliding(Call *call, PyObject *window, Floats image, Floats results, int rank) {
    int v[8] = {0};
    require(call, PyTuple_Check(window), "the window must be a tuple");
    if (!call->failed)
        call->failed = !PyArg_ParseTuple(window, "iiiiiiii", v, v + 1, v + 2, v + 3, v + 4, v + 5,
                                         v + 6, v + 7);
    for (int i = 0; i < 6; i++) require(call, v[i] > 0, "a window's sizes must be positive");
    require(call, (int64_t)v[0] * v[1] <= INT32_MAX, "the window is too large");
    require(call, image.shape[0] == results.shape[0] && image.shape[3] == results.shape[rank - 1],
            "the arrays differ in images or channels");
    if (call->failed) return (Sliding){0};
    return (Sliding){image.shape[0], image.shape[1], image.shape[2], image.shape[3],
                     results.shape[1], results.shape[2], v[0], v[1], v[2], v[3], v[4], v[5], v[6],
                     v[7], .finish = {NULL, -INFINITY, INFINITY}};
}

static PyObject *run(Call *call, Loop *loop, const void *job, Needs needs) {
    if (!call->failed) {
        int done;
        Py_BEGIN_ALLOW_THREADS
        done = spread(loop, job, needs);
        Py_END_ALLOW_THREADS
        if (!done) call->failed = 1, PyErr_NoMemory();
    }
    while (call->count) PyBuffer_Release(&call->held[--call->count]);
    if (call->failed) return NULL;
    Py_RETURN_NONE;
}
