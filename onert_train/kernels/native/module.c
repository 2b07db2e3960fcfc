/* The Python functions. Each has the signature of its NumPy twin, by position. */
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "loops.h"
#include "dispatch.h"
#include "arguments.h"

#define FUNCTION(name) static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)
#define PARSE(...) \
    if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL; \
    Call call; \
    call.count = call.failed = 0

static PyObject *product(Call *call, PyObject *left, PyObject *right, PyObject *result,
                         PyObject *bias, Product p) {
    Floats a = borrow(call, left, 2, STRIDED), b = borrow(call, right, 2, STRIDED);
    Floats out = borrow(call, result, 2, STRIDED | WRITE);
    p.m = a.shape[0], p.k = a.shape[1], p.n = b.shape[1];
    require(call, b.shape[0] == p.k && out.shape[0] == p.m && out.shape[1] == p.n,
            "the matrices' shapes do not match");
    require(call, out.strides[1] == 1, "the result's rows must be contiguous");
    p.a = (Matrix){a.data, a.strides[0], a.strides[1]};
    p.b = (Matrix){b.data, b.strides[0], b.strides[1]};
    p.out = out.data, p.out_row = out.strides[0];
    p.finish.bias = borrow_sized(call, bias, p.n, OPTIONAL);
    return run(call, widest()->matmul, &p, (Needs){.work = (double)p.m * p.n * p.k / 16 + b.size});
}

FUNCTION(matmul) {
    PyObject *a, *b, *out, *bias;
    Product p = {0};
    PARSE("OOOOff", &a, &b, &out, &bias, &p.finish.low, &p.finish.high);
    return product(&call, a, b, out, bias, p);
}

FUNCTION(matmul_add) {
    PyObject *a, *b, *out;
    PARSE("OOO", &a, &b, &out);
    Product p = {.accumulate = 1, .finish = {NULL, -INFINITY, INFINITY}};
    return product(&call, a, b, out, Py_None, p);
}

FUNCTION(clamp) {
    PyObject *x, *y;
    Cells c = {0};
    PARSE("OOfff", &x, &y, &c.low, &c.high, &c.step);
    Floats input = borrow(&call, x, ANY_RANK, READ);
    c.x = input.data, c.columns = input.size;
    c.y = borrow_sized(&call, y, input.size, WRITE);
    return run(&call, widest()->clamp, &c, (Needs){.work = input.size});
}

FUNCTION(clamp_gradient) {
    PyObject *dy, *y, *dx, *dbias;
    Cells c = {0};
    PARSE("OOOOff", &dy, &y, &dx, &dbias, &c.low, &c.high);
    Floats gradient = borrow(&call, dy, 2, READ);
    c.dy = gradient.data, c.rows = gradient.shape[0], c.columns = gradient.shape[1];
    c.y = borrow_sized(&call, y, gradient.size, READ);
    c.dx = borrow_sized(&call, dx, gradient.size, WRITE);
    float *total = borrow_sized(&call, dbias, c.columns, WRITE | OPTIONAL);
    return run(&call, fitting(c.columns)->clamp_gradient, &c,
               (Needs){gradient.size, 0, c.columns, total});
}

FUNCTION(bias_gradient) {
    PyObject *dy, *dbias;
    PARSE("OO", &dy, &dbias);
    Floats gradient = borrow(&call, dy, 2, READ);
    Cells c = {gradient.shape[0], gradient.shape[1], .dy = gradient.data};
    float *total = borrow_sized(&call, dbias, c.columns, WRITE);
    return run(&call, fitting(c.columns)->bias_gradient, &c,
               (Needs){gradient.size, 0, c.columns, total});
}

static PyObject *apply_gelu(Call *call, PyObject *x, PyObject *dy, PyObject *out) {
    Floats input = borrow(call, x, ANY_RANK, READ);
    Cells c = {.columns = input.size, .x = input.data};
    c.dy = dy ? borrow_sized(call, dy, input.size, READ) : NULL;
    c.y = borrow_sized(call, out, input.size, WRITE);
    return run(call, widest()->gelu, &c, (Needs){.work = 4.0 * input.size});
}

FUNCTION(gelu) {
    PyObject *x, *y;
    PARSE("OO", &x, &y);
    return apply_gelu(&call, x, NULL, y);
}

FUNCTION(gelu_gradient) {
    PyObject *x, *dy, *dx;
    PARSE("OOO", &x, &dy, &dx);
    return apply_gelu(&call, x, dy, dx);
}

static Needs window_needs(const Sliding *s) {
    return (Needs){(double)s->n * s->oh * s->ow * s->c * s->kh * s->kw / 2, .taps = s->kh * s->kw};
}

FUNCTION(depthwise) {
    PyObject *x, *w, *y, *window, *bias;
    float low, high;
    PARSE("OOOOOff", &x, &w, &y, &window, &bias, &low, &high);
    Floats image = borrow(&call, x, 4, READ), results = borrow(&call, y, 4, WRITE);
    Sliding s = sliding(&call, window, image, results, 4);
    s.x = image.data, s.y = results.data;
    s.filter = borrow_sized(&call, w, s.kh * s.kw * s.c, READ);
    s.finish = (Finish){borrow_sized(&call, bias, s.c, OPTIONAL), low, high};
    return run(&call, fitting(s.c)->depthwise, &s, window_needs(&s));
}

FUNCTION(depthwise_input_gradient) {
    PyObject *dy, *w, *dx, *window;
    PARSE("OOOO", &dy, &w, &dx, &window);
    Floats image = borrow(&call, dx, 4, WRITE), results = borrow(&call, dy, 4, READ);
    Sliding s = sliding(&call, window, image, results, 4);
    s.dx = image.data, s.dy = results.data;
    s.filter = borrow_sized(&call, w, s.kh * s.kw * s.c, READ);
    return run(&call, fitting(s.c)->depthwise_input_gradient, &s, window_needs(&s));
}

FUNCTION(depthwise_weight_gradient) {
    PyObject *x, *dy, *dw, *window;
    PARSE("OOOO", &x, &dy, &dw, &window);
    Floats image = borrow(&call, x, 4, READ), results = borrow(&call, dy, 4, READ);
    Sliding s = sliding(&call, window, image, results, 4);
    s.x = image.data, s.dy = results.data;
    Needs needs = window_needs(&s);
    needs.sum_count = s.kh * s.kw * s.c;
    needs.total = borrow_sized(&call, dw, needs.sum_count, WRITE);
    return run(&call, fitting(s.c)->depthwise_weight_gradient, &s, needs);
}

static PyObject *move_patches(Call *call, Loop *loop, Floats image, Floats patches,
                              PyObject *window) {
    Sliding s = sliding(call, window, image, patches, 6);
    require(call, patches.shape[3] == s.kh && patches.shape[4] == s.kw,
            "the patches do not have the window's size");
    s.x = image.data, s.patches = patches.data;
    return run(call, loop, &s, (Needs){.work = patches.size});
}

FUNCTION(gather_patches) {
    PyObject *x, *patches, *window;
    PARSE("OOO", &x, &patches, &window);
    Floats image = borrow(&call, x, 4, READ), cells = borrow(&call, patches, 6, WRITE);
    return move_patches(&call, widest()->gather_patches, image, cells, window);
}

FUNCTION(scatter_patches) {
    PyObject *patches, *x, *window;
    PARSE("OOO", &patches, &x, &window);
    Floats image = borrow(&call, x, 4, WRITE), cells = borrow(&call, patches, 6, READ);
    return move_patches(&call, widest()->scatter_patches, image, cells, window);
}

FUNCTION(max_pool) {
    PyObject *x, *y, *window;
    PARSE("OOO", &x, &y, &window);
    Floats image = borrow(&call, x, 4, READ), results = borrow(&call, y, 4, WRITE);
    Sliding s = sliding(&call, window, image, results, 4);
    s.x = image.data, s.y = results.data;
    return run(&call, fitting(s.c)->max_pool, &s, window_needs(&s));
}

FUNCTION(max_pool_gradient) {
    PyObject *x, *y, *dy, *dx, *window;
    PARSE("OOOOO", &x, &y, &dy, &dx, &window);
    Floats image = borrow(&call, x, 4, READ), results = borrow(&call, y, 4, READ);
    Sliding s = sliding(&call, window, image, results, 4);
    s.x = image.data, s.y = results.data;
    s.dy = borrow_sized(&call, dy, results.size, READ);
    s.dx = borrow_sized(&call, dx, image.size, WRITE);
    Needs needs = window_needs(&s);
    needs.sum_count = s.c;
    return run(&call, fitting(s.c)->max_pool_gradient, &s, needs);
}

static void borrow_update(Call *call, Update *u, PyObject *w, PyObject *g, PyObject *scale) {
    Floats weights = borrow(call, w, 1, WRITE);
    u->w = weights.data, u->count = weights.size;
    u->g = borrow_sized(call, g, u->count, WRITE);
    u->scale = borrow_sized(call, scale, u->count, OPTIONAL);
}

FUNCTION(drain) {
    PyObject *total, *part;
    Update u = {0};
    PARSE("OO", &total, &part);
    borrow_update(&call, &u, total, part, Py_None);
    return run(&call, widest()->drain, &u, (Needs){.work = u.count});
}

FUNCTION(sgd) {
    PyObject *w, *g, *velocity, *scale;
    Update u = {0};
    PARSE("OOOOdddd", &w, &g, &velocity, &scale, &u.rate, &u.gain, &u.keep, &u.beta1);
    borrow_update(&call, &u, w, g, scale);
    u.m = borrow_sized(&call, velocity, u.count, WRITE | OPTIONAL);
    return run(&call, widest()->sgd, &u, (Needs){.work = u.count});
}

FUNCTION(adam) {
    PyObject *w, *g, *m, *v, *scale;
    Update u = {0};
    PARSE("OOOOOdddddd", &w, &g, &m, &v, &scale, &u.rate, &u.gain, &u.keep, &u.beta1, &u.beta2,
          &u.epsilon);
    borrow_update(&call, &u, w, g, scale);
    u.m = borrow_sized(&call, m, u.count, WRITE);
    u.v = borrow_sized(&call, v, u.count, WRITE);
    return run(&call, widest()->adam, &u, (Needs){.work = 2.0 * u.count});
}

FUNCTION(set_team) {
    int threads;
    PARSE("i", &threads);
    require(&call, threads > 0, "a team has at least one thread");
    if (call.failed) return NULL;
    team_size = threads;
    Py_RETURN_NONE;
}

/* instruction_sets(preferred=0): their names, the best first. Tests prefer each in turn. */
FUNCTION(instruction_sets) {
    int choice = 0;
    PARSE("|i", &choice);
    require(&call, choice >= 0 && choice < usable_count, "no such instruction set");
    if (call.failed) return NULL;
    preferred = choice;
    PyObject *names = PyList_New(usable_count);
    for (int i = 0; names && i < usable_count; i++)
        PyList_SetItem(names, i, PyUnicode_FromString(usable[i]->name));
    return names;
}

#define ENTRY(name) {#name, name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    ENTRY(matmul), ENTRY(matmul_add), ENTRY(clamp), ENTRY(clamp_gradient), ENTRY(bias_gradient),
    ENTRY(depthwise), ENTRY(depthwise_input_gradient), ENTRY(depthwise_weight_gradient),
    ENTRY(gather_patches), ENTRY(scatter_patches), ENTRY(max_pool), ENTRY(max_pool_gradient),
    ENTRY(gelu), ENTRY(gelu_gradient), ENTRY(drain), ENTRY(sgd), ENTRY(adam), ENTRY(set_team),
    ENTRY(instruction_sets), {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", .m_size = -1,
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    if (!usable_count) find_instruction_sets(), prepare_teams();
    return PyModule_Create(&definition);
}
