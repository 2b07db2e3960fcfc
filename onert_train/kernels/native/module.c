/* The extension module `onert_train.kernels._native`. It exports every public method of `Backend`
 * (backend.py) under the same name, with the same arguments, by position only. params.h explains how the
 * C code is laid out. */

#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "params.h"
#include "runtime/dispatch.h"
#include "bindings/tape.h"
#include "bindings/arguments.h"
#include "bindings/matmul.h"
#include "bindings/depthwise.h"
#include "bindings/elementwise.h"
#include "bindings/optimizers.h"

/* Sets the calling thread's number of threads, drops those that it borrowed, and sends surplus workers
 * to sleep. */
static void resize_pool(int threads) {
    ThreadPool *pool = get_thread_pointer();
    if (pool && num_threads + borrowed_threads > threads) publish_batch(pool, 0, threads);
    num_threads = threads;
    borrowed_threads = 0;
}

BINDING(set_num_threads) {
    int threads;
    PARSE_ARGS("i", &threads);
    require(call, threads > 0, "the number of threads must be at least 1");
    if (!call->failed) resize_pool(min_index(threads, MAX_THREADS));
    return end_call(call);
}

BINDING(lend_threads) {
    spare_threads += num_threads + borrowed_threads;
    resize_pool(1);
    Py_RETURN_NONE;
}

BINDING(reclaim_threads) {
    spare_threads = 0;
    Py_RETURN_NONE;
}

BINDING(free_scratch) {
    ThreadPool *pool = get_thread_pointer();
    if (pool) free_buffers(pool);
    Py_RETURN_NONE;
}

BINDING(has_integer_microkernel) { return PyBool_FromLong(best_kernels()->has_integer_microkernel); }

/* instruction_sets(preferred=0) returns the names of the supported sets, the best first, and switches to
 * the one at index `preferred`. Tests use that to run each in turn. */
BINDING(instruction_sets) {
    int choice = 0;
    PARSE_ARGS("|i", &choice);
    require(call, choice >= 0 && choice < num_supported, "no such instruction set");
    if (call->failed) return NULL;
    preferred = choice;
    PyObject *names = PyList_New(num_supported);
    for (int i = 0; names && i < num_supported; i++) {
        PyList_SetItem(names, i, PyUnicode_FromString(supported[i]->name));
    }
    return names;
}

#define ENTRY(name) {#name, name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    ENTRY(matmul),
    ENTRY(quantized_matmul),
    ENTRY(pack_filters),
    ENTRY(convolve),
    ENTRY(convolve_quantized),
    ENTRY(convolve_gradients),
    ENTRY(matmul_mixed),
    ENTRY(convolve_mixed),
    ENTRY(convolve_gradients_mixed),
    ENTRY(winograd),
    ENTRY(winograd_gradients),
    ENTRY(attend),
    ENTRY(attend_gradients),
    ENTRY(depthwise),
    ENTRY(depthwise_gradients),
    ENTRY(max_pool),
    ENTRY(max_pool_gradient),
    ENTRY(apply_epilogue),
    ENTRY(bias_gradient),
    ENTRY(copy),
    ENTRY(add),
    ENTRY(subtract),
    ENTRY(multiply),
    ENTRY(scatter_add_rows),
    ENTRY(gelu),
    ENTRY(swish),
    ENTRY(softmax),
    ENTRY(softmax_gradient),
    ENTRY(cross_entropy),
    ENTRY(normalize),
    ENTRY(normalize_gradients),
    ENTRY(augment_image),
    ENTRY(fake_quantize),
    ENTRY(accumulate_and_clear),
    ENTRY(sum_squares),
    ENTRY(sgd),
    ENTRY(adam),
    ENTRY(set_num_threads),
    ENTRY(lend_threads),
    ENTRY(reclaim_threads),
    ENTRY(free_scratch),
    ENTRY(has_integer_microkernel),
    ENTRY(instruction_sets),
    {"bind", record_tape, METH_O, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    if (!num_supported) {
        find_instruction_sets();
        init_threading(worker_main, close_pool, reset_after_fork);
    }
    return PyModule_Create(&definition);
}
