/* Depthwise convolution and pooling. */

static Needs window_needs(Call *call, const Sliding *s) {
    require(call, s->c == s->o, "the arrays differ in their channels");
    const Index taps = s->filter || s->dfilter ? s->kh * s->kw : 0;
    return (Needs){(double)pixels(s) * patch_size(s) / 2, taps * sizeof(Tap) / sizeof(float)};
}

FUNCTION(depthwise) {
    PyObject *x, *w, *y, *window, *finish;
    PARSE("OOOOO", &x, &w, &y, &window, &finish);
    Sliding s = forward_job(call, x, y, window, finish);
    s.filter = borrow_sized(call, w, patch_size(&s), READ);
    start(call, fitting(s.c)->depthwise, &s, sizeof s, window_needs(call, &s));
    return done(call);
}

FUNCTION(depthwise_gradients) {
    Call own_call, *call = &own_call;
    const Sliding s = backward_job(call, args, 0);
    Needs needs = window_needs(call, &s);
    needs.work *= 2, needs.totals[0] = (Total){s.dfilter, patch_size(&s)}, needs.totals[1] = (Total){s.dbias, s.c};
    start(call, fitting(s.c)->depthwise_gradients, &s, sizeof s, needs);
    return done(call);
}

FUNCTION(max_pool) {
    PyObject *x, *y, *window;
    PARSE("OOO", &x, &y, &window);
    const Array image = borrow(call, x, 4, READ), results = borrow(call, y, 4, WRITE);
    Sliding s = sliding(call, window, image, results);
    s.x = image.data, s.y = results.data;
    start(call, fitting(s.c)->max_pool, &s, sizeof s, window_needs(call, &s));
    return done(call);
}

FUNCTION(max_pool_gradient) {
    PyObject *x, *y, *dy, *dx, *window, *finish;
    PARSE("OOOOOO", &x, &y, &dy, &dx, &window, &finish);
    const Array image = borrow(call, x, 4, READ), results = borrow(call, y, 4, READ);
    Sliding s = sliding(call, window, image, results);
    s.x = image.data, s.y = results.data;
    s.dy = borrow_sized(call, dy, results.size, READ), s.dx = borrow_sized(call, dx, image.size, WRITE);
    s.finish = finish_for(call, finish, image.size, s.c);
    require(call, !s.finish.bias && !s.finish.addend && (!s.finish.gate || s.finish.gate == s.x),
            "a pool's gradient can only be gated, and by its input");
    Needs needs = window_needs(call, &s);
    needs.is_coarse = s.n < 4 * team_size;
    start(call, fitting(s.c)->max_pool_gradient, &s, sizeof s, needs);
    return done(call);
}
