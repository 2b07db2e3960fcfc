/* Matrix products, dense convolutions and attention. */

/* Cutting a product finer than by threads pays only where the pieces stay large. */
static Needs product_needs(double count, double m, double n, double k) {
    const int is_coarse = count == 1 && fmax(m / 512, n / 192) < 4 * team_size;
    return (Needs){count * (m * n * k / 16 + n * k + m * n), PRODUCT_SCRATCH, is_coarse};
}

FUNCTION(matmul) {
    PyObject *left, *right, *result, *finish;
    PARSE("OOOO", &left, &right, &result, &finish);
    const Array a = borrow(call, left, ANY_RANK, STRIDED), b = borrow(call, right, ANY_RANK, STRIDED);
    const Array out = borrow(call, result, ANY_RANK, WRITE);
    Products p = {outer_axes(call, out, 2)};
    p.m = out.shape[p.batch.rank], p.n = out.shape[p.batch.rank + 1], p.k = b.shape[p.batch.rank];
    p.a = matrices(call, a, &p.batch, p.m, p.k, READ), p.b = matrices(call, b, &p.batch, p.k, p.n, READ);
    p.out = matrices(call, out, &p.batch, p.m, p.n, WRITE);
    p.finish = finish_for(call, finish, out.size, p.n);
    start(call, widest()->matmul, &p, sizeof p, product_needs(p.batch.count, p.m, p.n, p.k));
    return done(call);
}

FUNCTION(multiply_packed) {
    PyObject *x, *codes, *scales, *y, *finish;
    int bits, transposes;
    PARSE("O(OOi)OpO", &x, &codes, &scales, &bits, &y, &transposes, &finish);
    const Array left = borrow(call, x, 2, READ), bytes = borrow(call, codes, 2, BYTES), steps = borrow(call, scales, 2, READ);
    require(call, bits == 4 || bits == 8, "codes have 4 or 8 bits");
    if (call->failed) return done(call);
    const Index rows = bytes.shape[0], columns = bytes.shape[1] * 8 / bits, n = transposes ? rows : columns;
    require(call, steps.shape[0] == rows && columns % (32 * steps.shape[1]) == 0, "the scales do not fit the codes");
    require(call, left.shape[1] == (transposes ? columns : rows), "the matrices' shapes do not match");
    Packed p = {rows, columns, columns / steps.shape[1], bytes.data, steps.data, bits, transposes, left.shape[0], left.data};
    p.y = borrow_sized(call, y, p.m * n, WRITE), p.finish = finish_for(call, finish, p.m * n, n);
    RUN(widest()->multiply_packed, p, (p.m / 32.0 + 0.25) * rows * columns, PACKED_SCRATCH, .is_coarse = 1);
    return done(call);
}

static Index patch_size(const Sliding *s) { return s->kh * s->kw * s->c; }
static Index pixels(const Sliding *s) { return s->n * s->oh * s->ow; }

static Sliding forward_job(Call *call, PyObject *x, PyObject *y, PyObject *window, PyObject *finish) {
    const Array image = borrow(call, x, 4, READ), results = borrow(call, y, 4, WRITE);
    Sliding s = sliding(call, window, image, results);
    s.x = image.data, s.y = results.data, s.finish = finish_for(call, finish, results.size, s.o);
    require(call, (double)s.kh * s.kw * larger(s.c, s.o) <= INT32_MAX, "the filters are too large");
    return s;
}

/* The arguments that the gradients of all convolutions take. What is None is not needed. */
static Sliding backward_job(Call *call, PyObject *args, int is_dense) {
    PyObject *x, *w, *dy, *dx, *dw, *dbias, *window, *finish;
    call->count = 0;
    call->failed = !PyArg_ParseTuple(args, "OOOOOOOO", &x, &w, &dy, &dx, &dw, &dbias, &window, &finish);
    if (call->failed) return (Sliding){0};
    const Array gradient = borrow(call, dx, 4, WRITE | OPTIONAL), results = borrow(call, dy, 4, READ);
    const Array image = gradient.data ? gradient : borrow(call, x, 4, READ);
    Sliding s = sliding(call, window, image, results);
    require(call, (double)s.kh * s.kw * larger(s.c, s.o) <= INT32_MAX, "the filters are too large");
    const Index weights = patch_size(&s) * (is_dense ? s.o : 1);
    s.dx = gradient.data, s.dy = results.data;
    s.dfilter = borrow_sized(call, dw, weights, WRITE | OPTIONAL);
    s.dbias = borrow_sized(call, dbias, s.o, WRITE | OPTIONAL);
    s.x = borrow_sized(call, x, image.size, s.dfilter ? READ : OPTIONAL);
    s.filter = borrow_sized(call, w, weights, s.dx ? READ : OPTIONAL);
    s.finish = finish_for(call, finish, image.size, s.c);
    return s;
}

static float *borrow_panels(Call *call, PyObject *panels, Index depth, Index filters, int use) {
    return borrow_sized(call, panels, depth * (filters + WIDEST_PANEL), use);
}

FUNCTION(pack_filters) {
    PyObject *w, *panels;
    PARSE("OO", &w, &panels);
    const Array filters = borrow(call, w, 2, READ);
    Sliding s = {.o = filters.shape[0], .kh = 1, .kw = 1, .c = filters.shape[1], .filter = filters.data};
    s.panels = borrow_panels(call, panels, s.c, s.o, WRITE);
    RUN(widest()->pack_filters, s, filters.size);
    return done(call);
}

FUNCTION(convolve) {
    PyObject *x, *w, *y, *window, *finish, *panels;
    PARSE("OOOOOO", &x, &w, &y, &window, &finish, &panels);
    Sliding s = forward_job(call, x, y, window, finish);
    s.filter = borrow_sized(call, w, s.o * patch_size(&s), READ);
    s.panels = borrow_panels(call, panels, patch_size(&s), s.o, OPTIONAL);
    Needs needs = product_needs(1, pixels(&s), s.o, patch_size(&s));
    needs.is_coarse &= !s.panels || pixels(&s) < 16 * s.o;
    start(call, widest()->convolve, &s, sizeof s, needs);
    return done(call);
}

FUNCTION(convolve_codes) {
    PyObject *x, *w, *scales, *y, *window, *finish, *panels;
    float step;
    PARSE("OfOOOOOO", &x, &step, &w, &scales, &y, &window, &finish, &panels);
    Sliding s = forward_job(call, x, y, window, finish);
    const Index pairs = divide_up(patch_size(&s), 2);
    s.scales = borrow_sized(call, scales, s.o, READ), s.step = step;
    s.panels = borrow_panels(call, panels, pairs, s.o, READ);
    start(call, widest()->convolve, &s, sizeof s, product_needs(1, pixels(&s), s.o, pairs));
    return done(call);
}

FUNCTION(convolve_gradients) {
    Call own_call, *call = &own_call;
    Sliding s = backward_job(call, args, 1);
    const Index patch = patch_size(&s), weights = s.o * patch;
    const int is_pointwise = s.kh * s.kw * s.stride_h * s.stride_w == 1 && !s.top && !s.left && s.h == s.oh && s.w == s.ow;
    const int by_rows = s.dfilter && weights <= B_BLOCK / 2 && larger(patch, s.o) <= 768 && pixels(&s) >= 384;
    if (by_rows) {
        Sliding rows = s;
        if (is_pointwise) s.dx = NULL;
        else rows.dx = NULL;
        RUN(widest()->convolve_gradients_by_rows, rows, pixels(&s) * (weights / 8.0 + patch + s.o),
            PRODUCT_SCRATCH + s.o * (s.c + WIDEST_PANEL), .totals = {{s.dfilter, weights}, {s.dbias, s.o}});
        s.dfilter = s.dbias = NULL;
    }
    Needs needs = product_needs(1, pixels(&s), s.o, patch);
    needs.work *= !!s.dx + !!s.dfilter, needs.is_coarse = 1;
    if (s.dx || s.dfilter || s.dbias) start(call, widest()->convolve_gradients, &s, sizeof s, needs);
    return done(call);
}

static Needs winograd_needs(Call *call, const Sliding *s) {
    require(call, s->kh == 3 && s->kw == 3 && s->stride_h * s->stride_w * s->dilation_h * s->dilation_w == 1,
            "the window must be 3x3, without stride or dilation");
    require(call, (double)s->n * (s->h + s->oh) * (s->w + s->ow) <= UINT32_MAX, "there are too many tiles");
    return (Needs){(double)pixels(s) * s->c * s->o / 4, winograd_scratch(larger(s->c, s->o)), .is_coarse = 1};
}

FUNCTION(winograd) {
    PyObject *x, *w, *y, *window, *finish;
    PARSE("OOOOO", &x, &w, &y, &window, &finish);
    Sliding s = forward_job(call, x, y, window, finish);
    s.filter = borrow_sized(call, w, s.o * patch_size(&s), READ);
    start(call, widest()->winograd, &s, sizeof s, winograd_needs(call, &s));
    return done(call);
}

FUNCTION(winograd_gradients) {
    Call own_call, *call = &own_call;
    Sliding s = backward_job(call, args, 1);
    Needs needs = winograd_needs(call, &s), by_tiles = needs;
    by_tiles.totals[0] = (Total){s.dfilter, s.o * patch_size(&s)}, by_tiles.totals[1] = (Total){s.dbias, s.o};
    /* Sharing the tiles costs a copy of the sums for each thread; sharing the channels, a transform. */
    if (s.dfilter && pixels(&s) / 16 >= 4 * larger(s.c, s.o) && by_tiles.totals[0].count <= KEPT_FILTERS / 4) {
        by_tiles.is_coarse = pixels(&s) / 16 < 16 * larger(s.c, s.o);
        start(call, widest()->winograd_weight_gradient_by_tiles, &s, sizeof s, by_tiles);
        s.dfilter = s.dbias = NULL;
    }
    if (s.dx || s.dfilter || s.dbias) start(call, widest()->winograd_gradients, &s, sizeof s, needs);
    return done(call);
}

static Attention attention_job(Call *call, PyObject *q, PyObject *k, PyObject *v, PyObject *mask,
                               PyObject *y, int use, float factor) {
    const Array keys = borrow(call, k, ANY_RANK, STRIDED), results = borrow(call, y, ANY_RANK, STRIDED | use);
    const Array offsets = borrow(call, mask, ANY_RANK, STRIDED | OPTIONAL);
    Attention a = {outer_axes(call, results, 2), .factor = factor};
    const int last = a.heads.rank + 1;
    a.queries = results.shape[last - 1], a.width = results.shape[last];
    a.keys = keys.shape[last - 1], a.depth = keys.shape[last];
    a.q = matrices(call, borrow(call, q, ANY_RANK, STRIDED), &a.heads, a.queries, a.depth, READ);
    a.k = matrices(call, keys, &a.heads, a.keys, a.depth, READ);
    a.v = matrices(call, borrow(call, v, ANY_RANK, STRIDED), &a.heads, a.keys, a.width, READ);
    a.y = matrices(call, results, &a.heads, a.queries, a.width, use);
    a.mask = along(call, offsets, &a.heads, 2);
    require(call, (!a.mask.row || offsets.shape[last - 1] == a.queries) &&
                      (!a.mask.column || (a.mask.column == 1 && offsets.shape[last] == a.keys)),
            "the mask does not fit the scores");
    return a;
}

static double attention_work(const Attention *a) {
    return (double)a->heads.count * a->queries * a->keys * (2 + (a->depth + a->width) / 16);
}

FUNCTION(attend) {
    PyObject *q, *k, *v, *mask, *y;
    float factor;
    PARSE("OOOOOf", &q, &k, &v, &mask, &y, &factor);
    const Attention a = attention_job(call, q, k, v, mask, y, WRITE, factor);
    RUN(widest()->attend, a, attention_work(&a), attention_scratch(&a));
    return done(call);
}

FUNCTION(attend_gradients) {
    PyObject *q, *k, *v, *mask, *dy, *dq, *dk, *dv;
    float factor;
    PARSE("OOOOOOOOf", &q, &k, &v, &mask, &dy, &dq, &dk, &dv, &factor);
    Attention a = attention_job(call, q, k, v, mask, dy, READ, factor);
    const int use = STRIDED | WRITE | OPTIONAL;
    a.dq = matrices(call, borrow(call, dq, ANY_RANK, use), &a.heads, a.queries, a.depth, use);
    a.dk = matrices(call, borrow(call, dk, ANY_RANK, use), &a.heads, a.keys, a.depth, use);
    a.dv = matrices(call, borrow(call, dv, ANY_RANK, use), &a.heads, a.keys, a.width, use);
    RUN(widest()->attend_gradients, a, 2 * attention_work(&a), attention_scratch(&a));
    return done(call);
}
