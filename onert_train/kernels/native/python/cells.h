/* The loops that go element by element or row by row. */

/* With the last axis of `x` as columns. `out` is laid out like it. */
static Cells cells_job(Call *call, PyObject *x, PyObject *out, int use) {
    const Array input = borrow(call, x, ANY_RANK, READ);
    const Index columns = input.rank ? input.shape[input.rank - 1] : 1;
    return (Cells){input.size / columns, columns, input.data, borrow_sized(call, out, input.size, use)};
}

static Index size_of(const Cells *c) { return c->rows * c->columns; }

FUNCTION(finish) {
    PyObject *x, *y, *how;
    PARSE("OOO", &x, &y, &how);
    Cells c = cells_job(call, x, y, WRITE);
    c.finish = finish_for(call, how, size_of(&c), c.columns);
    RUN(widest()->finish, c, size_of(&c));
    return done(call);
}

FUNCTION(bias_gradient) {
    PyObject *dy, *dbias;
    PARSE("OO", &dy, &dbias);
    Cells c = cells_job(call, dy, Py_None, OPTIONAL);
    c.dy = c.x;
    RUN(fitting(c.columns)->bias_gradient, c, size_of(&c), .totals = {{borrow_sized(call, dbias, c.columns, WRITE), c.columns}});
    return done(call);
}

/* Joins the axes that all three arrays pass in one stride, and leaves at least two. */
static void join_axes(Pairs *p) {
    Index *const strides[] = {p->a.strides, p->b.strides, p->out.strides}, *shape = p->axes.shape;
    int rank = 0;
    for (int axis = 0; axis < p->axes.rank; axis++) {
        if (shape[axis] == 1) continue;
        int joins = rank > 0;
        for (int i = 0; joins && i < 3; i++) joins = strides[i][rank - 1] == strides[i][axis] * shape[axis];
        rank -= joins;
        shape[rank] = joins ? shape[rank] * shape[axis] : shape[axis];
        for (int i = 0; i < 3; i++) strides[i][rank] = strides[i][axis];
        rank++;
    }
    for (; rank < 2; rank++) {
        shape[1] = rank ? shape[0] : 1, shape[0] = 1;
        for (int i = 0; i < 3; i++) strides[i][1] = rank ? strides[i][0] : 1;
    }
    p->axes.rank = rank;
}

static PyObject *combine(Call *call, Loop *loop, PyObject *a, PyObject *b, PyObject *out) {
    const Array result = borrow(call, out, ANY_RANK, STRIDED | WRITE);
    Pairs p = {outer_axes(call, result, 0)};
    p.a = along(call, borrow(call, a, ANY_RANK, STRIDED), &p.axes, 0);
    p.b = along(call, borrow(call, b, ANY_RANK, STRIDED), &p.axes, 0);
    p.out = along(call, result, &p.axes, 0);
    join_axes(&p);
    RUN(loop, p, result.size);
    return done(call);
}

FUNCTION(copy) {
    PyObject *x, *out;
    PARSE("OO", &x, &out);
    return combine(call, widest()->copy, x, x, out);
}

#define ARITHMETIC(name) \
    FUNCTION(name) { \
        PyObject *a, *b, *out; \
        PARSE("OOO", &a, &b, &out); \
        return combine(call, widest()->name, a, b, out); \
    }
ARITHMETIC(add)
ARITHMETIC(subtract)
ARITHMETIC(multiply)

FUNCTION(add_rows) {
    PyObject *y, *picks, *table;
    PARSE("OOO", &y, &picks, &table);
    const Array rows = borrow(call, y, 2, READ), all = borrow(call, table, 2, WRITE);
    require(call, rows.shape[1] == all.shape[1], "the rows differ in length");
    Lookup l = {rows.shape[0], rows.shape[1], all.shape[0], borrow_sized(call, picks, rows.shape[0], LONGS), all.data, rows.data};
    RUN(widest()->add_rows, l, rows.size, .is_coarse = 1);
    return done(call);
}

static PyObject *activate(Call *call, Loop *loop, PyObject *x, PyObject *dy, PyObject *out, float factor, float cubic) {
    Cells c = cells_job(call, x, out, WRITE);
    c.columns = size_of(&c), c.factor = factor, c.cubic = cubic;
    c.dy = borrow_sized(call, dy, c.columns, OPTIONAL);
    RUN(loop, c, 4.0 * c.columns);
    return done(call);
}

FUNCTION(gelu) {
    PyObject *x, *dy, *out;
    PARSE("OOO", &x, &dy, &out);
    return activate(call, widest()->gelu, x, dy, out, 0, 0);
}

FUNCTION(swish) {
    PyObject *x, *dy, *out;
    float factor, cubic;
    PARSE("OOOff", &x, &dy, &out, &factor, &cubic);
    return activate(call, widest()->swish, x, dy, out, factor, cubic);
}

FUNCTION(softmax) {
    PyObject *x, *y;
    float beta;
    PARSE("OOf", &x, &y, &beta);
    Cells c = cells_job(call, x, y, WRITE);
    c.factor = beta;
    RUN(widest()->softmax, c, 4.0 * size_of(&c));
    return done(call);
}

FUNCTION(softmax_gradient) {
    PyObject *y, *dy, *dx;
    float beta;
    PARSE("OOOf", &y, &dy, &dx, &beta);
    Cells c = cells_job(call, dy, y, READ);
    c.dy = c.x, c.dx = borrow_sized(call, dx, size_of(&c), WRITE), c.factor = beta;
    RUN(widest()->softmax_gradient, c, 2.0 * size_of(&c));
    return done(call);
}

FUNCTION(cross_entropy) {
    PyObject *logits, *labels, *shares, *factors, *gradient, *figures, *ignored;
    PARSE("OOOOOOO", &logits, &labels, &shares, &factors, &gradient, &figures, &ignored);
    const Array z = borrow(call, logits, 3, READ);
    Labelled l = {z.shape[0], z.shape[1], z.shape[2], z.data};
    l.shares = borrow_sized(call, shares, z.size, OPTIONAL);
    l.labels = borrow_sized(call, labels, l.samples * l.positions, l.shares ? LONGS | OPTIONAL : LONGS);
    l.factors = borrow_sized(call, factors, l.samples, READ);
    l.gradient = borrow_sized(call, gradient, z.size, WRITE);
    l.figures = borrow_sized(call, figures, 4 * l.samples, WRITE);
    if (!call->failed && (l.has_ignored = ignored != Py_None)) l.ignored = PyLong_AsLongLong(ignored);
    call->failed |= PyErr_Occurred() != NULL;
    RUN(widest()->cross_entropy, l, 4.0 * z.size);
    return done(call);
}

static void read_norm(Call *call, Cells *c, PyObject *scale, PyObject *epsilon, int centres) {
    c->scale = borrow_sized(call, scale, c->columns, OPTIONAL);
    c->epsilon = epsilon == Py_None || call->failed ? -1 : PyFloat_AsDouble(epsilon);
    c->centres = centres && epsilon != Py_None;
    call->failed |= PyErr_Occurred() != NULL;
}

FUNCTION(normalize) {
    PyObject *x, *scale, *offset, *y, *epsilon;
    int centres;
    PARSE("OOOOOp", &x, &scale, &offset, &y, &epsilon, &centres);
    Cells c = cells_job(call, x, y, WRITE);
    read_norm(call, &c, scale, epsilon, centres);
    c.offset = borrow_sized(call, offset, c.columns, OPTIONAL);
    RUN(widest()->normalize, c, 2.0 * size_of(&c));
    return done(call);
}

FUNCTION(normalize_gradients) {
    PyObject *x, *scale, *dy, *dx, *dscale, *doffset, *epsilon;
    int centres;
    PARSE("OOOOOOOp", &x, &scale, &dy, &dx, &dscale, &doffset, &epsilon, &centres);
    Cells c = cells_job(call, x, dy, READ);
    read_norm(call, &c, scale, epsilon, centres);
    c.dy = c.y, c.dx = borrow_sized(call, dx, size_of(&c), WRITE | OPTIONAL);
    const Total of_scale = {borrow_sized(call, dscale, c.columns, WRITE | OPTIONAL), c.columns};
    const Total of_offset = {borrow_sized(call, doffset, c.columns, WRITE | OPTIONAL), c.columns};
    RUN(widest()->normalize_gradient, c, 3.0 * size_of(&c), .totals = {of_scale, of_offset});
    return done(call);
}

FUNCTION(round_channels) {
    PyObject *x, *y, *step, *least, *most;
    PARSE("OOOOO", &x, &y, &step, &least, &most);
    const Array values = borrow(call, x, 3, READ);
    Rounding r = {values.shape[0], values.shape[1], values.shape[2], values.data};
    r.y = borrow_sized(call, y, values.size, WRITE), r.step = borrow_sized(call, step, r.channels, READ);
    r.least = borrow_sized(call, least, r.channels, READ), r.most = borrow_sized(call, most, r.channels, READ);
    RUN(widest()->round_channels, r, values.size);
    return done(call);
}
