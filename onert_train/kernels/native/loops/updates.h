/* Optimizer updates, and what precedes them. The compiler vectorises the plain loops. */

/* The first run of marked weights in `rest`, or an empty one. */
static Range marked_run(const Update *u, Range rest) {
    if (!u->marks || length(rest) <= 0) return rest;
    const uint8_t *end = u->marks + divide_up(rest.stop, MARKED), *start = u->marks + rest.start / MARKED;
    if (!(start = memchr(start, 1, end - start))) return (Range){0};
    const uint8_t *stop = memchr(start, 0, end - start);
    return (Range){(start - u->marks) * MARKED, stop ? (stop - u->marks) * MARKED : rest.stop};
}

#define EACH_RUN(run, u, whole) \
    for (Range run = marked_run(u, whole); length(run) > 0; run = marked_run(u, (Range){run.stop, (whole).stop}))

#define EACH_WEIGHT(i, u, share) \
    const Range mine = my_range(share, (u).count, MARKED); \
    EACH_RUN(run, &(u), mine) INDEPENDENT for (Index i = run.start; i < run.stop; i++)

static void drain(const void *job, Share share) {
    const Update u = *(const Update *)job;
    EACH_WEIGHT(i, u, share) u.w[i] += u.g[i], u.g[i] = 0;
}

/* The pieces are fixed, so that the marks change no bit of the sum. */
static void sum_squares(const void *job, Share share) {
    const Update *u = job;
    const Range mine = my_range(share, u->count, MARKED);
    double total = 0;
    IN_PIECES(some, mine, 64 * MARKED) {
        Vector sums[4] = {{0}};
        EACH_RUN(run, u, some) {
            Index i = run.start;
            for (; i + 4 * LANES <= run.stop; i += 4 * LANES)
                UNROLL for (int v = 0; v < 4; v++) sums[v] += AT(u->g + i + v * LANES) * AT(u->g + i + v * LANES);
            ALONG(j, run.stop - i) sums[0] += load(u->g + i + j, left) * load(u->g + i + j, left);
        }
        total += sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
    }
    *share.sums[0] += total;
}

/* The moments of a dead unit decay into denormals, which many processors handle very slowly. */
INLINE float flushed(float x) { return __builtin_fabsf(x) < 1e-36f ? 0 : x; }

static void sgd(const void *job, Share share) {
    const Update u = *(const Update *)job;
    const float rate = u.rate * u.gain, keep = u.keep, momentum = u.beta1;
    EACH_WEIGHT(i, u, share) {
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
    EACH_WEIGHT(i, u, share) {
        float g = gain * u.g[i];
        float m = flushed(u.m[i] + pull1 * (g - u.m[i]));
        float v = flushed(u.v[i] + pull2 * (g * g - u.v[i]));
        float step = rate * (m / (__builtin_sqrtf(v) + epsilon));
        u.w[i] = keep * u.w[i] - (u.scale ? u.scale[i] * step : step);
        u.m[i] = m, u.v[i] = v, u.g[i] = 0;
    }
}
