/* Python bindings of the kernels over all weights: optimizer steps, gradient accumulation and the
 * gradient norm. optimizers.py documents the arguments.
 *
 * `borrow` returns a checked view of a Python array, and LAUNCH's third argument estimates the
 * work in elements (see arguments.h). `active` has one flag per WEIGHTS_PER_FLAG weights; the
 * kernels skip those with a 0. */

/* Fills in the gradient, its length and its active flags. */
static void borrow_gradient(Call *call, OptimizerParams *params, PyObject *g, PyObject *active) {
    const Array gradient = borrow(call, g, 1, WRITE);
    params->g = gradient.data;
    params->count = gradient.size;
    params->active =
        borrow_sized(call, active, ceil_div(params->count, WEIGHTS_PER_FLAG), AS_UINT8 | OPTIONAL);
}

BINDING(accumulate_and_clear) {
    PyObject *total, *partial, *active;
    OptimizerParams params = {0};
    PARSE_ARGS("OOO", &total, &partial, &active);
    borrow_gradient(call, &params, partial, active);
    params.w = borrow_sized(call, total, params.count, WRITE);
    LAUNCH(best_kernels()->accumulate_and_clear, params, params.count);
    return end_call(call);
}

BINDING(sum_squares) {
    PyObject *g, *active, *total;
    OptimizerParams params = {0};
    PARSE_ARGS("OOO", &g, &active, &total);
    borrow_gradient(call, &params, g, active);
    LAUNCH(best_kernels()->sum_squares, params, params.count,
           .reductions = {{borrow_sized(call, total, 1, WRITE), 1}});
    return end_call(call);
}

BINDING(sgd) {
    PyObject *w, *g, *velocity, *step_scale, *active;
    OptimizerParams params = {0};
    PARSE_ARGS("OOOOOdddd", &w, &g, &velocity, &step_scale, &active, &params.learning_rate,
               &params.grad_scale, &params.decay_factor, &params.beta1);
    borrow_gradient(call, &params, g, active);
    params.w = borrow_sized(call, w, params.count, WRITE);
    params.step_scale = borrow_sized(call, step_scale, params.count, OPTIONAL);
    params.m = borrow_sized(call, velocity, params.count, WRITE | OPTIONAL);
    LAUNCH(best_kernels()->sgd, params, params.count);
    return end_call(call);
}

BINDING(adam) {
    PyObject *w, *g, *m, *v, *step_scale, *active;
    OptimizerParams params = {0};
    PARSE_ARGS("OOOOOOdddddd", &w, &g, &m, &v, &step_scale, &active, &params.learning_rate,
               &params.grad_scale, &params.decay_factor, &params.beta1, &params.beta2, &params.epsilon);
    borrow_gradient(call, &params, g, active);
    params.w = borrow_sized(call, w, params.count, WRITE);
    params.step_scale = borrow_sized(call, step_scale, params.count, OPTIONAL);
    params.m = borrow_sized(call, m, params.count, WRITE);
    params.v = borrow_sized(call, v, params.count, WRITE);
    LAUNCH(best_kernels()->adam, params, 2.0 * params.count);
    return end_call(call);
}
