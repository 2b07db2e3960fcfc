/* Fused scaled dot-product attention, `softmax(scale * q @ k.T + mask) @ v`, and its gradients.
 *
 * Queries go in blocks of QUERY_BLOCK. A block's attention weights live only in the scratch, and the
 * backward pass recomputes them, so memory is linear in the sequence length. Each block sees all its
 * keys at once, so the softmax is the ordinary one, not an online softmax.
 *
 * A Chunk is one thread's part of a kernel call. Panels are a product's right operand, copied
 * into strips of a few columns for the microkernel. */

/* Packs a matrix into panels that are allocated from the scratch. */
INLINE Panels pack_in_scratch(Chunk *chunk, Matrix m, Index rows, Index columns) {
    return pack_matrix(m, rows, columns, take_scratch(chunk, rows * round_up(columns, NR)));
}

/* Rounds the panels' columns up to whole vectors, which is faster than a partial last tile. */
INLINE Panels pad_to_vectors(Panels panels) {
    panels.columns = round_up(panels.columns, LANES);
    return panels;
}

/* Copies a matrix from the scratch to a destination with any strides. */
NOINLINE void copy_out(const float *src, Index src_stride, Index rows, Index columns, Matrix dst) {
    for (Index r = 0; r < rows; r++) {
        const float *row = src + r * src_stride;
        binary_op_row(COPY, row, 1, row, 1, (float *)dst.data + r * dst.row_stride, dst.column_stride,
                      columns);
    }
}

/* Returns how many leading keys these queries need. All later keys are masked with -inf, as under a
 * causal mask, and are skipped. */
NOINLINE Index visible_keys(const AttentionParams *attn, Index head, Range queries) {
    if (!attn->mask.data || !attn->mask.column_stride) return attn->keys;
    const Matrix mask = matrix_at(&attn->heads, &attn->mask, head);
    Index count = 1;
    for (Index r = queries.stop - 1; r >= queries.start; r--) {
        const float *mask_row = submatrix(mask, r, 0).data;
        int sees_more = 0;
        for (Index key = count; key < attn->keys; key++) sees_more |= mask_row[key] != -INFINITY;
        if (sees_more) {
            for (count = attn->keys; mask_row[count - 1] == -INFINITY;) count--;
        }
    }
    return count;
}

/* Restricts the panels to their first `count` rows. */
INLINE Panels first_rows(Panels panels, Index count) {
    panels.rows_after += panels.depth - count;
    panels.depth = count;
    return panels;
}

/* Restricts the panels to those that hold the first `count` columns. */
INLINE Panels first_columns(Panels panels, Index count) {
    panels.columns = min_index(panels.columns, round_up(count, panels.width));
    return panels;
}

/* Computes the attention weights of a block of queries over the first `visible` keys. */
NOINLINE void attention_weights(const AttentionParams *attn, Index head, Range queries, Panels keys,
                                Index visible, float *weights, Index row_stride) {
    const Matrix q = submatrix(matrix_at(&attn->heads, &attn->q, head), queries.start, 0);
    const Matrix mask = attn->mask.data ? matrix_at(&attn->heads, &attn->mask, head) : (Matrix){0};
    multiply_in_scratch(length(queries), q, pad_to_vectors(first_columns(keys, visible)), weights,
                        row_stride, 0);
    for (Index r = queries.start; r < queries.stop; r++, weights += row_stride) {
        softmax_row(weights, weights, visible, attn->scale, mask.data ? submatrix(mask, r, 0).data : NULL,
                    mask.column_stride);
    }
}

#define HEAD_MATRIX(array) matrix_at(&attn->heads, &attn->array, head)

/* Kernel: the forward pass. Threads split the queries of all heads. */
static void attend(const void *params, Chunk chunk) {
    const AttentionParams *attn = params;
    /* An odd number of cache lines, so that the rows do not evict each other. */
    const Index row_stride = round_up(attn->keys, CACHE_LINE) | CACHE_LINE;
    const Index width = round_up(attn->value_dim, LANES);
    const Range range = chunk_range(chunk, attn->heads.count * attn->queries, 1);
    float *weights = take_scratch(&chunk, QUERY_BLOCK * row_stride);
    float *y = take_scratch(&chunk, QUERY_BLOCK * width);
    for (Index head = range.start / attn->queries; head * attn->queries < range.stop; head++) {
        Chunk head_scratch = chunk;
        const Panels keys =
            pack_in_scratch(&head_scratch, transposed(HEAD_MATRIX(k)), attn->key_dim, attn->keys);
        const Panels values = pack_in_scratch(&head_scratch, HEAD_MATRIX(v), attn->keys, attn->value_dim);
        const Range head_queries = {max_index(0, range.start - head * attn->queries),
                                    min_index(attn->queries, range.stop - head * attn->queries)};
        FOR_EACH_BLOCK(queries, head_queries, QUERY_BLOCK) {
            const Index visible = visible_keys(attn, head, queries);
            attention_weights(attn, head, queries, keys, visible, weights, row_stride);
            multiply_in_scratch(length(queries), (Matrix){weights, row_stride, 1},
                                pad_to_vectors(first_rows(values, visible)), y, width, 0);
            copy_out(y, width, length(queries), attn->value_dim,
                     submatrix(HEAD_MATRIX(y), queries.start, 0));
        }
    }
}

/* Kernel: whichever of `dq`, `dk` and `dv` are wanted; the field `y` holds the output gradient. All
 * queries add to a key's gradient, so threads split whole heads. */
static void attend_gradients(const void *params, Chunk chunk) {
    const AttentionParams *attn = params;
    const Index row_stride = round_up(attn->keys, CACHE_LINE) | CACHE_LINE;
    const Index depth = round_up(attn->key_dim, LANES);
    const Index width = round_up(attn->value_dim, LANES);
    const Range heads = chunk_range(chunk, attn->heads.count, 1);
    const Range all_queries = {0, attn->queries};
    float *weights = take_scratch(&chunk, QUERY_BLOCK * row_stride);
    float *dscores = take_scratch(&chunk, QUERY_BLOCK * row_stride);
    float *dq = take_scratch(&chunk, QUERY_BLOCK * depth);
    float *dk = take_scratch(&chunk, attn->keys * depth);
    float *dv = take_scratch(&chunk, attn->keys * width);
    for (Index head = heads.start; head < heads.stop; head++) {
        Chunk head_scratch = chunk;
        const Panels keys_transposed =
            pack_in_scratch(&head_scratch, transposed(HEAD_MATRIX(k)), attn->key_dim, attn->keys);
        const Panels values_transposed =
            pack_in_scratch(&head_scratch, transposed(HEAD_MATRIX(v)), attn->value_dim, attn->keys);
        const Panels keys = pack_in_scratch(&head_scratch, HEAD_MATRIX(k), attn->keys, attn->key_dim);
        FOR_EACH_BLOCK(queries, all_queries, QUERY_BLOCK) {
            const Index count = length(queries);
            const Index visible = visible_keys(attn, head, queries);
            if (!queries.start) {
                zero_floats(dk + visible * depth, (attn->keys - visible) * depth);
                zero_floats(dv + visible * width, (attn->keys - visible) * width);
            }
            const Matrix q = submatrix(HEAD_MATRIX(q), queries.start, 0);
            const Matrix dy = submatrix(HEAD_MATRIX(y), queries.start, 0);
            attention_weights(attn, head, queries, keys_transposed, visible, weights, row_stride);
            multiply_in_scratch(count, dy, pad_to_vectors(first_columns(values_transposed, visible)),
                                dscores, row_stride, 0);
            for (Index i = 0; i < count * row_stride; i += row_stride) {
                softmax_gradient_row(weights + i, dscores + i, dscores + i, visible, attn->scale);
            }
            if (attn->dq.data) {
                multiply_in_scratch(count, (Matrix){dscores, row_stride, 1},
                                    pad_to_vectors(first_rows(keys, visible)), dq, depth, 0);
                copy_out(dq, depth, count, attn->key_dim, submatrix(HEAD_MATRIX(dq), queries.start, 0));
            }
            if (attn->dk.data) {
                multiply_in_scratch(
                    visible, (Matrix){dscores, 1, row_stride},
                    pad_to_vectors(pack_matrix(q, count, attn->key_dim, head_scratch.scratch)), dk, depth,
                    queries.start > 0);
            }
            if (attn->dv.data) {
                multiply_in_scratch(
                    visible, (Matrix){weights, 1, row_stride},
                    pad_to_vectors(pack_matrix(dy, count, attn->value_dim, head_scratch.scratch)), dv,
                    width, queries.start > 0);
            }
        }
        if (attn->dk.data) copy_out(dk, depth, attn->keys, attn->key_dim, HEAD_MATRIX(dk));
        if (attn->dv.data) copy_out(dv, width, attn->keys, attn->value_dim, HEAD_MATRIX(dv));
    }
}
