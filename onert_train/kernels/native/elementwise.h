/* Activations, bias gradients and optimizer updates. The compiler vectorises the plain loops. */

static void clamp(const void *job, Share share) {
    const Cells c = *(const Cells *)job;
    const float inverse = c.step ? 1 / c.step : 0;
    Range range = my_range(share, c.columns, 16);
    if (c.step)
        for (Index i = range.start; i < range.stop; i++)
            c.y[i] = clamp_one(__builtin_rintf(c.x[i] * inverse) * c.step, c.low, c.high);
    else
        for (Index i = range.start; i < range.stop; i++) c.y[i] = clamp_one(c.x[i], c.low, c.high);
}

/* Taking several rows at once saves loads and stores of the column sums. */
INLINE void sum_rows(const int masks, const int rows, const Cells c, Index row, float *sums) {
    Index column = 0;
    for (; column + LANES <= c.columns; column += LANES) {
        Vector sum = SPLAT(0);
        UNROLL for (int r = 0; r < rows; r++) {
            Index i = (row + r) * c.columns + column;
            Vector g = AT(c.dy + i);
            if (masks) AT(c.dx + i) = g = (Vector)((Mask)g & (AT(c.y + i) > c.low) & (AT(c.y + i) < c.high));
            sum += g;
        }
        AT(sums + column) += sum;
    }
    for (; column < c.columns; column++)
        for (int r = 0; r < rows; r++) {
            Index i = (row + r) * c.columns + column;
            if (masks) c.dx[i] = c.y[i] > c.low && c.y[i] < c.high ? c.dy[i] : 0;
            sums[column] += masks ? c.dx[i] : c.dy[i];
        }
}

INLINE void sum_columns(const int masks, const Cells c, Share share) {
    Range rows = my_range(share, c.rows, 1);
    Index row = rows.start;
    for (; row + 2 <= rows.stop; row += 2) sum_rows(masks, 2, c, row, share.sums);
    if (row < rows.stop) sum_rows(masks, 1, c, row, share.sums);
}

static void clamp_gradient(const void *job, Share share) {
    sum_columns(1, *(const Cells *)job, share);
}

static void bias_gradient(const void *job, Share share) {
    sum_columns(0, *(const Cells *)job, share);
}

/* exp(x) for x <= 0, which libm's would keep from vectorising: 2^n times a Taylor polynomial. */
INLINE float decay(float x) {
    x = x < -87 ? -87 : x;
    const float shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f; /* rounds */
    const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    union { float value; uint32_t bits; } power = {shifted};
    power.bits = (power.bits + 127) << 23;
    float sum = 1;
    UNROLL for (int k = 7; k > 0; k--) sum = 1 + sum * (r * (1.f / k));
    return sum * power.value;
}

INLINE float normal_density(float x) { return 0.39894228f * decay(-0.5f * x * x); }

INLINE float normal_cdf(float x) {
    const float t = 1 / (1 + 0.2316419f * __builtin_fabsf(x));
    const float series = 0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    return 0.5f + __builtin_copysignf(0.5f - normal_density(x) * t * series, x);
}

/* With `dy`, the gradient. */
static void gelu(const void *job, Share share) {
    const Cells c = *(const Cells *)job;
    Range range = my_range(share, c.columns, 16);
    if (c.dy)
        INDEPENDENT for (Index i = range.start; i < range.stop; i++)
            c.y[i] = c.dy[i] * (normal_cdf(c.x[i]) + c.x[i] * normal_density(c.x[i]));
    else
        INDEPENDENT for (Index i = range.start; i < range.stop; i++) c.y[i] = c.x[i] * normal_cdf(c.x[i]);
}

static void drain(const void *job, Share share) {
    const Update u = *(const Update *)job;
    Range range = my_range(share, u.count, 16);
    for (Index i = range.start; i < range.stop; i++) u.w[i] += u.g[i], u.g[i] = 0;
}

/* The moments of a dead unit decay into denormals, which many processors handle very slowly. */
INLINE float flushed(float x) { return __builtin_fabsf(x) < 1e-36f ? 0 : x; }

static void sgd(const void *job, Share share) {
    const Update u = *(const Update *)job;
    const float rate = u.rate * u.gain, keep = u.keep, momentum = u.beta1;
    Range range = my_range(share, u.count, 16);
    for (Index i = range.start; i < range.stop; i++) {
        float step = rate * u.g[i];
        if (u.m) u.m[i] = step = flushed(step + momentum * u.m[i]);
        u.w[i] = keep * u.w[i] - (u.scale ? u.scale[i] * step : step);
        u.g[i] = 0;
    }
}

static void adam(const void *job, Share share) {
    const Update u = *(const Update *)job;
    const float rate = u.rate, gain = u.gain, keep = u.keep, epsilon = u.epsilon;
    const float pull1 = 1 - u.beta1, pull2 = 1 - u.beta2;
    Range range = my_range(share, u.count, 16);
    INDEPENDENT for (Index i = range.start; i < range.stop; i++) {
        float g = gain * u.g[i];
        float m = flushed(u.m[i] + pull1 * (g - u.m[i]));
        float v = flushed(u.v[i] + pull2 * (g * g - u.v[i]));
        float step = rate * (m / (__builtin_sqrtf(v) + epsilon));
        u.w[i] = keep * u.w[i] - (u.scale ? u.scale[i] * step : step);
        u.m[i] = m, u.v[i] = v, u.g[i] = 0;
    }
}
