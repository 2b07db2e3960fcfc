/* The Python module. Each loop has the signature of its NumPy twin, by position. */
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "jobs.h"
#include "python/dispatch.h"
#include "python/tape.h"
#include "python/arguments.h"
#include "python/products.h"
#include "python/windows.h"
#include "python/cells.h"
#include "python/updates.h"

static void resize_team(int threads) {
    Team *team = own_pointer();
    if (team && team_size + borrowed > threads) announce(team, 0, threads);
    team_size = threads, borrowed = 0;
}

FUNCTION(set_team) {
    int threads;
    PARSE("i", &threads);
    require(call, threads > 0, "a team has at least one thread");
    if (!call->failed) resize_team(smaller(threads, MOST_MEMBERS));
    return done(call);
}

FUNCTION(lend_team) {
    spare_threads += team_size + borrowed;
    resize_team(1);
    Py_RETURN_NONE;
}

FUNCTION(end_loans) {
    spare_threads = 0;
    Py_RETURN_NONE;
}

FUNCTION(free_scratch) {
    Team *team = own_pointer();
    if (team) free_memory(team);
    Py_RETURN_NONE;
}

FUNCTION(has_integer_tile) { return PyBool_FromLong(widest()->has_integer_tile); }

/* instruction_sets(preferred=0): their names, the best first. Tests prefer each in turn. */
FUNCTION(instruction_sets) {
    int choice = 0;
    PARSE("|i", &choice);
    require(call, choice >= 0 && choice < usable_count, "no such instruction set");
    if (call->failed) return NULL;
    preferred = choice;
    PyObject *names = PyList_New(usable_count);
    for (int i = 0; names && i < usable_count; i++)
        PyList_SetItem(names, i, PyUnicode_FromString(usable[i]->name));
    return names;
}

#define ENTRY(name) {#name, name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    ENTRY(matmul), ENTRY(multiply_packed),
    ENTRY(pack_filters), ENTRY(convolve), ENTRY(convolve_codes), ENTRY(convolve_gradients),
    ENTRY(winograd), ENTRY(winograd_gradients), ENTRY(attend), ENTRY(attend_gradients),
    ENTRY(depthwise), ENTRY(depthwise_gradients), ENTRY(max_pool), ENTRY(max_pool_gradient),
    ENTRY(finish), ENTRY(bias_gradient), ENTRY(copy), ENTRY(add), ENTRY(subtract), ENTRY(multiply),
    ENTRY(add_rows), ENTRY(gelu), ENTRY(swish), ENTRY(softmax), ENTRY(softmax_gradient),
    ENTRY(cross_entropy), ENTRY(normalize), ENTRY(normalize_gradients), ENTRY(round_channels),
    ENTRY(drain), ENTRY(sum_squares), ENTRY(sgd), ENTRY(adam),
    ENTRY(set_team), ENTRY(lend_team), ENTRY(end_loans), ENTRY(free_scratch),
    ENTRY(has_integer_tile), ENTRY(instruction_sets), {"bind", record, METH_O, NULL}, {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    if (!usable_count) find_instruction_sets(), prepare_threads(help, close_team, forget_teams);
    return PyModule_Create(&definition);
}
