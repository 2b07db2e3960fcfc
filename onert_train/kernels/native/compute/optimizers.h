/* Optimizer updates, gradient accumulation and the gradient norm, on flat arrays; see optimizers.py. The
 * compiler vectorizes the scalar loops.
 *
 * A Chunk is one thread's part of a kernel call, and its `sums` are its own accumulators, which
 * are added up afterwards. A Vector is LANES floats; FOR_EACH_VECTOR declares `remaining`, the
 * floats left in the row. */

/* Returns the first run of active weights in `rest`, or an empty range. */
static Range next_active_run(const OptimizerParams *args, Range rest) {
    if (!args->active || length(rest) <= 0) return rest;
    const uint8_t *end = args->active + ceil_div(rest.stop, WEIGHTS_PER_FLAG);
    const uint8_t *start = args->active + rest.start / WEIGHTS_PER_FLAG;
    if (!(start = memchr(start, 1, end - start))) return (Range){0};
    const uint8_t *stop = memchr(start, 0, end - start);
    return (Range){(start - args->active) * WEIGHTS_PER_FLAG,
                   stop ? (stop - args->active) * WEIGHTS_PER_FLAG : rest.stop};
}

#define FOR_EACH_ACTIVE_RUN(run, args, whole) \
    for (Range run = next_active_run(args, whole); length(run) > 0; \
         run = next_active_run(args, (Range){run.stop, (whole).stop}))

/* Loops over the chunk's active weights. */
#define FOR_EACH_WEIGHT(i, args, chunk) \
    const Range range = chunk_range(chunk, (args).count, WEIGHTS_PER_FLAG); \
    FOR_EACH_ACTIVE_RUN(run, &(args), range) INDEPENDENT for (Index i = run.start; i < run.stop; i++)

/* Kernel: adds `g` to `w`, and zeroes `g`. */
static void accumulate_and_clear(const void *params, Chunk chunk) {
    const OptimizerParams args = *(const OptimizerParams *)params;
    FOR_EACH_WEIGHT(i, args, chunk) {
        args.w[i] += args.g[i];
        args.g[i] = 0;
    }
}

/* Kernel: adds the sum of the squared gradients to sums[0]. The blocks are fixed, so that skipping
 * inactive weights changes no bit of the sum. */
static void sum_squares(const void *params, Chunk chunk) {
    const OptimizerParams *args = params;
    const Range range = chunk_range(chunk, args->count, WEIGHTS_PER_FLAG);
    double total = 0;
    FOR_EACH_BLOCK(block, range, 64 * WEIGHTS_PER_FLAG) {
        Vector sums[4] = {{0}};
        FOR_EACH_ACTIVE_RUN(run, args, block) {
            Index i = run.start;
            for (; i + 4 * LANES <= run.stop; i += 4 * LANES) {
                UNROLL for (int v = 0; v < 4; v++) {
                    sums[v] += VECTOR_AT(args->g + i + v * LANES) * VECTOR_AT(args->g + i + v * LANES);
                }
            }
            FOR_EACH_VECTOR(j, run.stop - i) {
                sums[0] += load(args->g + i + j, remaining) * load(args->g + i + j, remaining);
            }
        }
        total += sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
    }
    *chunk.sums[0] += total;
}

/* Returns 0 for tiny values. The moments of a dead unit decay into denormals, which many processors
 * handle very slowly. */
INLINE float flush_denormal(float x) { return __builtin_fabsf(x) < 1e-36f ? 0 : x; }

/* Kernel: one SGD step, with momentum `beta1` if `m` is set. It zeroes the gradient. */
static void sgd(const void *params, Chunk chunk) {
    const OptimizerParams args = *(const OptimizerParams *)params;
    const float learning_rate = args.learning_rate * args.grad_scale;
    const float decay_factor = args.decay_factor;
    const float momentum = args.beta1;
    FOR_EACH_WEIGHT(i, args, chunk) {
        float step = learning_rate * args.g[i];
        if (args.m) args.m[i] = step = flush_denormal(step + momentum * args.m[i]);
        args.w[i] = decay_factor * args.w[i] - (args.step_scale ? args.step_scale[i] * step : step);
        args.g[i] = 0;
    }
}

/* Kernel: one Adam step; the learning rate includes the bias correction. It zeroes the gradient. */
static void adam(const void *params, Chunk chunk) {
    const OptimizerParams args = *(const OptimizerParams *)params;
    const float learning_rate = args.learning_rate;
    const float grad_scale = args.grad_scale;
    const float decay_factor = args.decay_factor;
    const float epsilon = args.epsilon;
    const float one_minus_beta1 = 1 - args.beta1;
    const float one_minus_beta2 = 1 - args.beta2;
    FOR_EACH_WEIGHT(i, args, chunk) {
        float g = grad_scale * args.g[i];
        float m = flush_denormal(args.m[i] + one_minus_beta1 * (g - args.m[i]));
        float v = flush_denormal(args.v[i] + one_minus_beta2 * (g * g - args.v[i]));
        float step = learning_rate * (m / (__builtin_sqrtf(v) + epsilon));
        args.w[i] = decay_factor * args.w[i] - (args.step_scale ? args.step_scale[i] * step : step);
        args.m[i] = m;
        args.v[i] = v;
        args.g[i] = 0;
    }
}
