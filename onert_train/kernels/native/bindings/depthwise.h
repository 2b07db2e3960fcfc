/* Python bindings of the kernels that slide a window over each channel separately: depthwise convolution
 * and max pooling. The NumPy functions of the same names document the arguments.
 *
 * `borrow` returns a checked view of a Python array (see arguments.h). A LaunchPlan holds a
 * call's estimated work and its scratch floats per thread, and its reductions: the arrays that
 * all threads add to. */

/* Checks the channels and returns the plan. The scratch holds one Tap per filter position. */
static LaunchPlan per_channel_plan(Call *call, const WindowParams *params) {
    require(call, params->c == params->o, "the arrays differ in their channels");
    const Index taps = params->filter || params->dfilter ? params->kh * params->kw : 0;
    return (LaunchPlan){(double)output_pixels(params) * patch_size(params) / 2,
                        taps * sizeof(Tap) / sizeof(float)};
}

BINDING(depthwise) {
    PyObject *x, *w, *y, *window, *epilogue;
    PARSE_ARGS("OOOOO", &x, &w, &y, &window, &epilogue);
    WindowParams params = parse_forward(call, x, y, window, epilogue);
    params.filter = borrow_sized(call, w, patch_size(&params), READ);
    launch(call, kernels_for_channels(params.c)->depthwise, &params, sizeof params,
           per_channel_plan(call, &params));
    return end_call(call);
}

BINDING(depthwise_gradients) {
    Call call_state;
    Call *call = &call_state;
    const WindowParams params = parse_backward(call, args, 0);
    LaunchPlan plan = per_channel_plan(call, &params);
    plan.work *= 2;
    plan.reductions[0] = (Reduction){params.dfilter, patch_size(&params)};
    plan.reductions[1] = (Reduction){params.dbias, params.c};
    launch(call, kernels_for_channels(params.c)->depthwise_gradients, &params, sizeof params, plan);
    return end_call(call);
}

BINDING(max_pool) {
    PyObject *x, *y, *window;
    PARSE_ARGS("OOO", &x, &y, &window);
    const Array input = borrow(call, x, 4, READ);
    const Array output = borrow(call, y, 4, WRITE);
    WindowParams params = parse_window(call, window, input, output);
    params.x = input.data;
    params.y = output.data;
    launch(call, kernels_for_channels(params.c)->max_pool, &params, sizeof params,
           per_channel_plan(call, &params));
    return end_call(call);
}

BINDING(max_pool_gradient) {
    PyObject *x, *y, *dy, *dx, *window, *epilogue;
    PARSE_ARGS("OOOOOO", &x, &y, &dy, &dx, &window, &epilogue);
    const Array input = borrow(call, x, 4, READ);
    const Array output = borrow(call, y, 4, READ);
    WindowParams params = parse_window(call, window, input, output);
    params.x = input.data;
    params.y = output.data;
    params.dy = borrow_sized(call, dy, output.size, READ);
    params.dx = borrow_sized(call, dx, input.size, WRITE);
    params.epilogue = parse_epilogue(call, epilogue, input.size, params.c);
    require(call,
            !params.epilogue.bias && !params.epilogue.addend &&
                (!params.epilogue.gate || params.epilogue.gate == params.x),
            "a pool's gradient can only be gated, and by its input");
    LaunchPlan plan = per_channel_plan(call, &params);
    plan.one_chunk_per_thread = params.n < 4 * num_threads;
    launch(call, kernels_for_channels(params.c)->max_pool_gradient, &params, sizeof params, plan);
    return end_call(call);
}
