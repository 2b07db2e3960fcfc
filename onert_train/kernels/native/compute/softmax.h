/* Softmax along rows, its gradient, and softmax cross-entropy.
 *
 * A Chunk is one thread's part of a kernel call. A Vector is LANES floats; FOR_EACH_VECTOR
 * declares `remaining`, the floats left in the row. */

/* A row's largest logit, and the sum of exp(logit - largest). */
typedef struct {
    float largest, total;
} SoftmaxStats;

/* Computes `y = softmax(factor * x + mask)` in three passes. `mask` may be NULL; a `mask_step` of 0
 * broadcasts it. */
INLINE SoftmaxStats softmax_row(const float *x, float *y, Index count, float factor, const float *mask,
                                Index mask_step) {
    Vector maxima = SPLAT(-INFINITY);
    Vector sum = SPLAT(0);
    FOR_EACH_VECTOR(i, count) {
        Vector z = factor * load(x + i, remaining);
        if (mask) z += mask_step ? load(mask + i, remaining) : SPLAT(*mask);
        store(y + i, z, remaining);
        maxima = MAX(maxima, remaining < LANES ? SELECT(first_lanes_mask(remaining), z, maxima) : z);
    }
    const float largest = max_lane(maxima);
    FOR_EACH_VECTOR(i, count) {
        const Vector e = exp_nonpositive(load(y + i, remaining) - largest);
        store(y + i, e, remaining);
        sum += remaining < LANES ? KEEP_WHERE(first_lanes_mask(remaining), e) : e;
    }
    const float total = sum_lanes(sum);
    const float inverse = 1 / total;
    FOR_EACH_VECTOR(i, count) store(y + i, load(y + i, remaining) * inverse, remaining);
    return (SoftmaxStats){largest, total};
}

/* Computes `dx = factor * y * (dy - sum(y * dy))`. */
INLINE void softmax_gradient_row(const float *y, const float *dy, float *dx, Index count, float factor) {
    Vector sum = SPLAT(0);
    FOR_EACH_VECTOR(i, count) sum += load(y + i, remaining) * load(dy + i, remaining);
    const float mean = sum_lanes(sum);
    FOR_EACH_VECTOR(i, count) {
        store(dx + i, factor * load(y + i, remaining) * (load(dy + i, remaining) - mean), remaining);
    }
}

/* Kernel: `y = softmax(factor * x)` for each row. */
static void softmax(const void *params, Chunk chunk) {
    const RowParams args = *(const RowParams *)params;
    const Range rows = chunk_range(chunk, args.rows, 1);
    for (Index i = rows.start * args.columns; i < rows.stop * args.columns; i += args.columns) {
        softmax_row(args.x + i, args.y + i, args.columns, args.factor, NULL, 0);
    }
}

/* Kernel: the input gradient of `softmax`, from its output `y`. */
static void softmax_gradient(const void *params, Chunk chunk) {
    const RowParams args = *(const RowParams *)params;
    const Range rows = chunk_range(chunk, args.rows, 1);
    for (Index i = rows.start * args.columns; i < rows.stop * args.columns; i += args.columns) {
        softmax_gradient_row(args.y + i, args.dy + i, args.dx + i, args.columns, args.factor);
    }
}

/* Returns the index of the first maximum. */
INLINE Index argmax(const float *x, Index count) {
    Index best = 0;
    for (Index i = 1; i < count; i++) best = x[i] > x[best] ? i : best;
    return best;
}

/* Returns the loss of the logits `z`, and turns their probabilities in `g` into the gradient. A label
 * out of range gives NaN. One-hot `soft_labels` give the same bits as their `label`. */
INLINE float row_cross_entropy(const float *z, float *g, Index classes, SoftmaxStats stats,
                               const float *soft_labels, Index label, float label_logit) {
    if (!soft_labels) {
        if ((size_t)label >= (size_t)classes) return NAN;
        g[label] -= 1;
        return logf(stats.total) - (label_logit - stats.largest);
    }
    Vector masses = SPLAT(0);
    Vector target_logits = SPLAT(0);
    FOR_EACH_VECTOR(i, classes) {
        masses += load(soft_labels + i, remaining);
        target_logits += load(soft_labels + i, remaining) * (load(z + i, remaining) - stats.largest);
    }
    const float mass = sum_lanes(masses);
    FOR_EACH_VECTOR(i, classes) {
        store(g + i, load(g + i, remaining) * mass - load(soft_labels + i, remaining), remaining);
    }
    return mass * logf(stats.total) - sum_lanes(target_logits);
}

/* Kernel: the loss, accuracy and gradient of each sample; see `cross_entropy` in special.py. */
static void cross_entropy(const void *params, Chunk chunk) {
    const CrossEntropyParams args = *(const CrossEntropyParams *)params;
    const Range samples = chunk_range(chunk, args.samples, 1);
    for (Index sample = samples.start; sample < samples.stop; sample++) {
        const float factor = args.sample_weights[sample] / args.positions;
        double loss = 0;
        double correct = 0;
        double valid = 0;
        for (Index row = sample * args.positions; row < (sample + 1) * args.positions; row++) {
            const float *z = args.logits + row * args.classes;
            const float *soft_labels = args.soft_labels ? args.soft_labels + row * args.classes : NULL;
            const Index label = soft_labels ? argmax(soft_labels, args.classes) : args.labels[row];
            float *g = args.gradient + row * args.classes;
            if (args.has_ignore_index && label == args.ignore_index) {
                zero_floats(g, args.classes);
                continue;
            }
            const float label_logit = (size_t)label < (size_t)args.classes ? z[label] : NAN;
            const SoftmaxStats stats = softmax_row(z, g, args.classes, 1, NULL, 0);
            correct += label_logit == stats.largest && argmax(z, label + 1) == label;
            loss += row_cross_entropy(z, g, args.classes, stats, soft_labels, label, label_logit);
            valid++;
            FOR_EACH_VECTOR(i, args.classes) store(g + i, load(g + i, remaining) * factor, remaining);
        }
        const double sums[] = {loss, valid, correct, valid};
        for (int i = 0; i < 4; i++) args.metrics[4 * sample + i] = sums[i] / args.positions;
    }
}
