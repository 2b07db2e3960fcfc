/* softmax(factor * q @ k.T + mask) @ v, for QUERIES queries at a time. Their weights live in the
 * scratch, and the gradient computes them again, so memory grows with the keys alone. */

INLINE Panels take_packed(Share *share, Matrix m, Index rows, Index columns) {
    return pack_matrix(m, rows, columns, take(share, rows * round_up(columns, PANEL)));
}

/* The products write whole vectors, which is faster than a ragged last tile. */
INLINE Panels widened(Panels p) { return p.columns = round_up(p.columns, LANES), p; }

APART void copy_out(const float *from, Index from_row, Index rows, Index columns, Matrix to) {
    for (Index r = 0; r < rows; r++) {
        const float *row = from + r * from_row;
        combine_run(COPY, row, 1, row, 1, (float *)to.data + r * to.row, to.column, columns);
    }
}

/* The keys from there on are hidden from all these queries, as under a causal mask. */
APART Index visible_keys(const Attention *a, Index head, Range queries) {
    if (!a->mask.data || !a->mask.column) return a->keys;
    const Matrix mask = matrix_at(&a->heads, &a->mask, head);
    Index most = 1;
    for (Index r = queries.stop - 1; r >= queries.start; r--) {
        const float *cells = from(mask, r, 0).data;
        int is_seen = 0;
        for (Index key = most; key < a->keys; key++) is_seen |= cells[key] != -INFINITY;
        if (is_seen) for (most = a->keys; cells[most - 1] == -INFINITY;) most--;
    }
    return most;
}

INLINE Panels first_rows(Panels p, Index count) { return p.below += p.depth - count, p.depth = count, p; }
INLINE Panels first_columns(Panels p, Index count) { return p.columns = smaller(p.columns, round_up(count, p.width)), p; }

APART void weigh_keys(const Attention *a, Index head, Range queries, Panels keys, Index seen, float *weights, Index row) {
    const Matrix q = from(matrix_at(&a->heads, &a->q, head), queries.start, 0);
    const Matrix mask = a->mask.data ? matrix_at(&a->heads, &a->mask, head) : (Matrix){0};
    multiply_nearby(length(queries), q, widened(first_columns(keys, seen)), weights, row, 0);
    for (Index r = queries.start; r < queries.stop; r++, weights += row)
        softmax_row(weights, weights, seen, a->factor, mask.data ? from(mask, r, 0).data : NULL, mask.column);
}

#define OF_HEAD(array) matrix_at(&a->heads, &a->array, head)

static void attend(const void *job, Share share) {
    const Attention *a = job;
    const Index row = round_up(a->keys, LINE) | LINE, width = round_up(a->width, LANES);
    const Range mine = my_range(share, a->heads.count * a->queries, 1);
    float *weights = take(&share, QUERIES * row), *y = take(&share, QUERIES * width);
    for (Index head = mine.start / a->queries; head * a->queries < mine.stop; head++) {
        Share room = share;
        const Panels keys = take_packed(&room, transposed(OF_HEAD(k)), a->depth, a->keys);
        const Panels values = take_packed(&room, OF_HEAD(v), a->keys, a->width);
        const Range own = {larger(0, mine.start - head * a->queries), smaller(a->queries, mine.stop - head * a->queries)};
        IN_PIECES(queries, own, QUERIES) {
            const Index seen = visible_keys(a, head, queries);
            weigh_keys(a, head, queries, keys, seen, weights, row);
            multiply_nearby(length(queries), (Matrix){weights, row, 1}, widened(first_rows(values, seen)), y, width, 0);
            copy_out(y, width, length(queries), a->width, from(OF_HEAD(y), queries.start, 0));
        }
    }
}

/* Here `y` holds the results' gradient. All queries add to a key's, so a part owns whole heads. */
static void attend_gradients(const void *job, Share share) {
    const Attention *a = job;
    const Index row = round_up(a->keys, LINE) | LINE;
    const Index depth = round_up(a->depth, LANES), width = round_up(a->width, LANES);
    const Range heads = my_range(share, a->heads.count, 1), all = {0, a->queries};
    float *weights = take(&share, QUERIES * row), *dscores = take(&share, QUERIES * row);
    float *dq = take(&share, QUERIES * depth), *dk = take(&share, a->keys * depth), *dv = take(&share, a->keys * width);
    for (Index head = heads.start; head < heads.stop; head++) {
        Share room = share;
        const Panels keys_across = take_packed(&room, transposed(OF_HEAD(k)), a->depth, a->keys);
        const Panels values_across = take_packed(&room, transposed(OF_HEAD(v)), a->width, a->keys);
        const Panels keys = take_packed(&room, OF_HEAD(k), a->keys, a->depth);
        IN_PIECES(queries, all, QUERIES) {
            const Index count = length(queries), seen = visible_keys(a, head, queries);
            if (!queries.start) clear_run(dk + seen * depth, (a->keys - seen) * depth), clear_run(dv + seen * width, (a->keys - seen) * width);
            const Matrix q = from(OF_HEAD(q), queries.start, 0), dy = from(OF_HEAD(y), queries.start, 0);
            weigh_keys(a, head, queries, keys_across, seen, weights, row);
            multiply_nearby(count, dy, widened(first_columns(values_across, seen)), dscores, row, 0);
            for (Index i = 0; i < count * row; i += row)
                softmax_gradient_row(weights + i, dscores + i, dscores + i, seen, a->factor);
            if (a->dq.data) {
                multiply_nearby(count, (Matrix){dscores, row, 1}, widened(first_rows(keys, seen)), dq, depth, 0);
                copy_out(dq, depth, count, a->depth, from(OF_HEAD(dq), queries.start, 0));
            }
            if (a->dk.data)
                multiply_nearby(seen, (Matrix){dscores, 1, row}, widened(pack_matrix(q, count, a->depth, room.scratch)),
                                dk, depth, queries.start > 0);
            if (a->dv.data)
                multiply_nearby(seen, (Matrix){weights, 1, row}, widened(pack_matrix(dy, count, a->width, room.scratch)),
                                dv, width, queries.start > 0);
        }
        if (a->dk.data) copy_out(dk, depth, a->keys, a->depth, OF_HEAD(dk));
        if (a->dv.data) copy_out(dv, width, a->keys, a->width, OF_HEAD(dv));
    }
}
