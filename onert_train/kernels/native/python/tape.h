/* Loops with their arguments checked, ready to run one after the other without the interpreter. */

typedef struct {
    Loop *loop;
    void *job;
    Needs needs;
} Task;

typedef struct {
    Task *tasks;
    Index count;
    PyObject *calls; /* keeps the arrays alive */
} Tape;

static _Thread_local Tape *recording; /* where loops go instead of running */

static int append(Tape *tape, Loop *loop, const void *job, size_t bytes, Needs needs) {
    if (!(tape->count & (tape->count - 1))) { /* doubles at each power of two */
        Task *tasks = realloc(tape->tasks, 2 * larger(1, tape->count) * sizeof(Task));
        if (!tasks) return 0;
        tape->tasks = tasks;
    }
    void *copy = malloc(bytes);
    if (copy) tape->tasks[tape->count++] = (Task){loop, memcpy(copy, job, bytes), needs};
    return copy != NULL;
}

static void free_tape(PyObject *capsule) {
    Tape *tape = PyCapsule_GetPointer(capsule, NULL);
    while (tape->count) free(tape->tasks[--tape->count].job);
    Py_XDECREF(tape->calls);
    free(tape->tasks), free(tape);
}

static PyObject *play(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    const Tape *tape = PyCapsule_GetPointer(capsule, NULL);
    int has_memory = 1;
    Py_BEGIN_ALLOW_THREADS
    for (Index i = 0; i < tape->count && has_memory; i++)
        has_memory = spread(tape->tasks[i].loop, tape->tasks[i].job, &tape->tasks[i].needs);
    Py_END_ALLOW_THREADS
    if (!has_memory) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* bind(calls): a function that does what they would. Each is a `partial` of one loop, and so holds
 * its arrays. */
static PyObject *record(PyObject *Py_UNUSED(module), PyObject *calls) {
    static PyMethodDef method = {"play", play, METH_NOARGS, NULL};
    Tape *tape = calloc(1, sizeof *tape);
    PyObject *capsule = tape ? PyCapsule_New(tape, NULL, free_tape) : PyErr_NoMemory();
    if (!capsule) return free(tape), NULL;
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
