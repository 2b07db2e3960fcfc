/* Softmax along rows, and its cross-entropy. */

typedef struct {
    float largest, total;
} Normaliser;

/* `y = softmax(factor * x + mask)`. The mask may be NULL, and its cells lie `mask_step` apart. */
INLINE Normaliser softmax_row(const float *x, float *y, Index count, float factor, const float *mask, Index mask_step) {
    Vector most = SPLAT(-INFINITY), sum = SPLAT(0);
    ALONG(i, count) {
        Vector z = factor * load(x + i, left);
        if (mask) z += mask_step ? load(mask + i, left) : SPLAT(*mask);
        store(y + i, z, left);
        most = MAX(most, left < LANES ? PICK(lanes_below(left), z, most) : z);
    }
    const float largest = max_lane(most);
    ALONG(i, count) {
        const Vector e = decay(load(y + i, left) - largest);
        store(y + i, e, left);
        sum += left < LANES ? WHERE(lanes_below(left), e) : e;
    }
    const float total = sum_lanes(sum), inverse = 1 / total;
    ALONG(i, count) store(y + i, load(y + i, left) * inverse, left);
    return (Normaliser){largest, total};
}

INLINE void softmax_gradient_row(const float *y, const float *dy, float *dx, Index count, float factor) {
    Vector sum = SPLAT(0);
    ALONG(i, count) sum += load(y + i, left) * load(dy + i, left);
    const float mean = sum_lanes(sum);
    ALONG(i, count) store(dx + i, factor * load(y + i, left) * (load(dy + i, left) - mean), left);
}

static void softmax(const void *job, Share share) {
    const Cells c = *(const Cells *)job;
    const Range rows = my_range(share, c.rows, 1);
    for (Index i = rows.start * c.columns; i < rows.stop * c.columns; i += c.columns)
        softmax_row(c.x + i, c.y + i, c.columns, c.factor, NULL, 0);
}

static void softmax_gradient(const void *job, Share share) {
    const Cells c = *(const Cells *)job;
    const Range rows = my_range(share, c.rows, 1);
    for (Index i = rows.start * c.columns; i < rows.stop * c.columns; i += c.columns)
        softmax_gradient_row(c.y + i, c.dy + i, c.dx + i, c.columns, c.factor);
}

/* The first of equal ones. */
INLINE Index largest_at(const float *x, Index count) {
    Index best = 0;
    for (Index i = 1; i < count; i++) best = x[i] > x[best] ? i : best;
    return best;
}

/* Turns the probabilities in `g` into the gradient, and returns the loss. A label that is no class
 * gives NaN. One-hot rows give the same bits as their labels. */
INLINE float entropy_of(const float *z, float *g, Index classes, Normaliser n, const float *row, Index label, float chosen) {
    if (!row) {
        if ((size_t)label >= (size_t)classes) return NAN;
        g[label] -= 1;
        return logf(n.total) - (chosen - n.largest);
    }
    Vector masses = SPLAT(0), rights = SPLAT(0);
    ALONG(i, classes) masses += load(row + i, left), rights += load(row + i, left) * (load(z + i, left) - n.largest);
    const float mass = sum_lanes(masses);
    ALONG(i, classes) store(g + i, load(g + i, left) * mass - load(row + i, left), left);
    return mass * logf(n.total) - sum_lanes(rights);
}

static void cross_entropy(const void *job, Share share) {
    const Labelled l = *(const Labelled *)job;
    const Range samples = my_range(share, l.samples, 1);
    for (Index s = samples.start; s < samples.stop; s++) {
        const float factor = l.factors[s] / l.positions;
        double loss = 0, right = 0, counted = 0;
        for (Index row = s * l.positions; row < (s + 1) * l.positions; row++) {
            const float *z = l.logits + row * l.classes, *shares = l.shares ? l.shares + row * l.classes : NULL;
            const Index label = shares ? largest_at(shares, l.classes) : l.labels[row];
            float *g = l.gradient + row * l.classes;
            if (l.has_ignored && label == l.ignored) {
                clear_run(g, l.classes);
                continue;
            }
            const float chosen = (size_t)label < (size_t)l.classes ? z[label] : NAN;
            const Normaliser n = softmax_row(z, g, l.classes, 1, NULL, 0);
            right += chosen == n.largest && largest_at(z, label + 1) == label;
            loss += entropy_of(z, g, l.classes, n, shares, label, chosen), counted++;
            ALONG(i, l.classes) store(g + i, load(g + i, left) * factor, left);
        }
        const double sums[] = {loss, counted, right, counted};
        for (int i = 0; i < 4; i++) l.figures[4 * s + i] = sums[i] / l.positions;
    }
}
