/* Smooth activations and their gradients. special.py has the formulas.
 *
 * A Chunk is one thread's part of a kernel call. A Vector is LANES floats; FOR_EACH_VECTOR
 * declares `remaining`, the floats left in the row. */

/* Returns exp(x) for x <= 0, as 2^n times a Taylor polynomial of the remainder r = x - n ln 2. The
 * result is 0 for x < -87, and NaN stays NaN. */
INLINE Vector exp_nonpositive(Vector x) {
    const Vector shifted = x * 1.44269504f + 0x1.8p23f;
    const Vector n = shifted - 0x1.8p23f; /* round(x / ln 2) */
    const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vector sum = SPLAT(1.f / 5040);
    /* Horner's rule, from 1/7! down to 1/0!. */
    UNROLL for (int k = 7, factorial = 720; k > 0; factorial /= k > 1 ? k - 1 : 1, k--) {
        sum = sum * r + 1.f / factorial;
    }
    return KEEP_WHERE(~(x < -87), sum * (Vector)(((UintVector)shifted + 127) << 23));
}

/* Returns `magnitude`, negated where `x` is negative. */
INLINE Vector flip_sign_by(Vector magnitude, Vector x) {
    return (Vector)((IntVector)magnitude ^ ((IntVector)x & INT32_MIN));
}

/* Kernel: `y = x * cdf(x)` for the standard normal distribution (Abramowitz and Stegun, formula
 * 26.2.17). If `dy` is set, `y` gets the input gradient instead. */
static void gelu(const void *params, Chunk chunk) {
    const RowParams args = *(const RowParams *)params;
    const Range range = chunk_range(chunk, args.columns, CACHE_LINE);
    FOR_EACH_VECTOR(i, length(range)) {
        const Vector x = load(args.x + range.start + i, remaining);
        const Vector t = 1 / (1 + 0.2316419f * ABS(x));
        const Vector density = 0.39894228f * exp_nonpositive(-0.5f * x * x);
        const Vector series =
            0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
        const Vector cdf = 0.5f + flip_sign_by(0.5f - density * t * series, x);
        store(args.y + range.start + i,
              args.dy ? load(args.dy + range.start + i, remaining) * (cdf + x * density) : x * cdf,
              remaining);
    }
}

/* Kernel: `y = x * sigmoid(factor * x + cubic * x^3)`. If `dy` is set, `y` gets the input gradient
 * instead. */
static void swish(const void *params, Chunk chunk) {
    const RowParams args = *(const RowParams *)params;
    const Range range = chunk_range(chunk, args.columns, CACHE_LINE);
    FOR_EACH_VECTOR(i, length(range)) {
        const Vector x = load(args.x + range.start + i, remaining);
        const Vector u = x * (args.factor + args.cubic * x * x);
        const Vector e = exp_nonpositive(-ABS(u));
        const Vector sigmoid_high = 1 / (1 + e);
        const Vector sigmoid_low = e * sigmoid_high;
        const Vector gate = SELECT(u < 0, sigmoid_low, sigmoid_high);
        const Vector slope = gate + x * sigmoid_high * sigmoid_low * (args.factor + 3 * args.cubic * x * x);
        store(args.y + range.start + i,
              args.dy ? load(args.dy + range.start + i, remaining) * slope : x * gate, remaining);
    }
}
