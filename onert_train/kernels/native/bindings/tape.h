/* Record and replay of kernel calls, in the manner of a CUDA graph. `bind` checks the arguments of
 * several calls once, and returns a function that runs them all in order without the GIL. */

/* One recorded call. It owns a copy of the parameter struct. */
typedef struct {
    Kernel *kernel;
    void *params;
    LaunchPlan plan;
} TapeEntry;

typedef struct {
    TapeEntry *entries;
    Index count;
    PyObject *calls; /* keeps the arrays alive */
} Tape;

static _Thread_local Tape *recording; /* while set, calls are appended here instead of run */

/* Records a call. Returns 0 if memory ran out. */
static int append_to_tape(Tape *tape, Kernel *kernel, const void *params, size_t bytes, LaunchPlan plan) {
    if (!(tape->count & (tape->count - 1))) { /* the capacity doubles at each power of two */
        TapeEntry *entries = realloc(tape->entries, 2 * max_index(1, tape->count) * sizeof(TapeEntry));
        if (!entries) return 0;
        tape->entries = entries;
    }
    void *copy = malloc(bytes);
    if (copy) {
        tape->entries[tape->count++] = (TapeEntry){kernel, memcpy(copy, params, bytes), plan};
    }
    return copy != NULL;
}

/* The destructor of the capsule that holds a tape. */
static void free_tape(PyObject *capsule) {
    Tape *tape = PyCapsule_GetPointer(capsule, NULL);
    while (tape->count) free(tape->entries[--tape->count].params);
    Py_XDECREF(tape->calls);
    free(tape->entries);
    free(tape);
}

/* Runs the recorded calls. */
static PyObject *replay_tape(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    const Tape *tape = PyCapsule_GetPointer(capsule, NULL);
    int succeeded = 1;
    Py_BEGIN_ALLOW_THREADS
    for (Index i = 0; i < tape->count && succeeded; i++) {
        succeeded = run_kernel(tape->entries[i].kernel, tape->entries[i].params, &tape->entries[i].plan);
    }
    Py_END_ALLOW_THREADS
    if (!succeeded) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* Implements `Backend.bind(calls)`. Each call is a `functools.partial` of one kernel, and so holds its
 * arrays. */
static PyObject *record_tape(PyObject *Py_UNUSED(module), PyObject *calls) {
    static PyMethodDef method = {"play", replay_tape, METH_NOARGS, NULL};
    Tape *tape = calloc(1, sizeof *tape);
    PyObject *capsule = tape ? PyCapsule_New(tape, NULL, free_tape) : PyErr_NoMemory();
    if (!capsule) {
        free(tape);
        return NULL;
    }
    int failed = !(tape->calls = PySequence_Tuple(calls));
    recording = tape;
    for (Index i = 0; !failed && i < PyTuple_Size(tape->calls); i++) {
        PyObject *result = PyObject_CallNoArgs(PyTuple_GetItem(tape->calls, i));
        failed = !result;
        Py_XDECREF(result);
    }
    recording = NULL;
    PyObject *function = failed ? NULL : PyCFunction_New(&method, capsule);
    Py_DECREF(capsule);
    return function;
}
