/* The loops over all weights. */

static void borrow_update(Call *call, Update *u, PyObject *g, PyObject *marks) {
    const Array gradient = borrow(call, g, 1, WRITE);
    u->g = gradient.data, u->count = gradient.size;
    u->marks = borrow_sized(call, marks, divide_up(u->count, MARKED), BYTES | OPTIONAL);
}

FUNCTION(drain) {
    PyObject *total, *part, *marks;
    Update u = {0};
    PARSE("OOO", &total, &part, &marks);
    borrow_update(call, &u, part, marks);
    u.w = borrow_sized(call, total, u.count, WRITE);
    RUN(widest()->drain, u, u.count);
    return done(call);
}

FUNCTION(sum_squares) {
    PyObject *g, *marks, *total;
    Update u = {0};
    PARSE("OOO", &g, &marks, &total);
    borrow_update(call, &u, g, marks);
    RUN(widest()->sum_squares, u, u.count, .totals = {{borrow_sized(call, total, 1, WRITE), 1}});
    return done(call);
}

FUNCTION(sgd) {
    PyObject *w, *g, *velocity, *scale, *marks;
    Update u = {0};
    PARSE("OOOOOdddd", &w, &g, &velocity, &scale, &marks, &u.rate, &u.gain, &u.keep, &u.beta1);
    borrow_update(call, &u, g, marks);
    u.w = borrow_sized(call, w, u.count, WRITE), u.scale = borrow_sized(call, scale, u.count, OPTIONAL);
    u.m = borrow_sized(call, velocity, u.count, WRITE | OPTIONAL);
    RUN(widest()->sgd, u, u.count);
    return done(call);
}

FUNCTION(adam) {
    PyObject *w, *g, *m, *v, *scale, *marks;
    Update u = {0};
    PARSE("OOOOOOdddddd", &w, &g, &m, &v, &scale, &marks, &u.rate, &u.gain, &u.keep, &u.beta1, &u.beta2, &u.epsilon);
    borrow_update(call, &u, g, marks);
    u.w = borrow_sized(call, w, u.count, WRITE), u.scale = borrow_sized(call, scale, u.count, OPTIONAL);
    u.m = borrow_sized(call, m, u.count, WRITE), u.v = borrow_sized(call, v, u.count, WRITE);
    RUN(widest()->adam, u, 2.0 * u.count);
    return done(call);
}
