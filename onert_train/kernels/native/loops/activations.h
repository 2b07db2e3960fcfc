/* Smooth activations. With `dy`, each loop gives the gradient. */

/* exp(x) for x <= 0, as 2^n times a Taylor polynomial. Below e^-87 it is 0, and NaN stays NaN. */
INLINE Vector decay(Vector x) {
    const Vector shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f; /* rounds */
    const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vector sum = SPLAT(1.f / 5040);
    UNROLL for (int k = 7, factorial = 720; k > 0; factorial /= k > 1 ? k - 1 : 1, k--) sum = sum * r + 1.f / factorial;
    return WHERE(~(x < -87), sum * (Vector)(((Bits)shifted + 127) << 23));
}

INLINE Vector with_sign(Vector magnitude, Vector x) { return (Vector)((Integers)magnitude ^ ((Integers)x & INT32_MIN)); }

static void gelu(const void *job, Share share) {
    const Cells c = *(const Cells *)job;
    const Range mine = my_range(share, c.columns, LINE);
    ALONG(i, length(mine)) {
        const Vector x = load(c.x + mine.start + i, left), t = 1 / (1 + 0.2316419f * ABS(x));
        const Vector density = 0.39894228f * decay(-0.5f * x * x);
        const Vector series = 0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
        const Vector cdf = 0.5f + with_sign(0.5f - density * t * series, x);
        store(c.y + mine.start + i, c.dy ? load(c.dy + mine.start + i, left) * (cdf + x * density) : x * cdf, left);
    }
}

static void swish(const void *job, Share share) {
    const Cells c = *(const Cells *)job;
    const Range mine = my_range(share, c.columns, LINE);
    ALONG(i, length(mine)) {
        const Vector x = load(c.x + mine.start + i, left), u = x * (c.factor + c.cubic * x * x);
        const Vector e = decay(-ABS(u)), upper = 1 / (1 + e), lower = e * upper, gate = PICK(u < 0, lower, upper);
        const Vector slope = gate + x * upper * lower * (c.factor + 3 * c.cubic * x * x);
        store(c.y + mine.start + i, c.dy ? load(c.dy + mine.start + i, left) * slope : x * gate, left);
    }
}
