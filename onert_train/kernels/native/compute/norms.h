/* Layer normalization and RMS normalization along rows; norms.py has the formulas. A negative epsilon
 * turns the normalization off, which leaves only the scale and the offset.
 *
 * A Chunk is one thread's part of a kernel call, and its `sums` are its own accumulators, which
 * are added up afterwards. A Vector is LANES floats; FOR_EACH_VECTOR declares `remaining`, the
 * floats left in the row. */

typedef struct {
    float mean, inverse_std;
} Moments;

/* Returns a row's mean (0 for RMS norm) and 1 / sqrt(variance + epsilon). */
INLINE Moments row_moments(const RowParams *args, const float *x) {
    if (args->epsilon < 0) return (Moments){0, 1};
    Vector sum = SPLAT(0);
    Vector squares = SPLAT(0);
    if (args->subtract_mean) {
        FOR_EACH_VECTOR(i, args->columns) sum += load(x + i, remaining);
    }
    const float mean = sum_lanes(sum) / args->columns;
    FOR_EACH_VECTOR(i, args->columns) {
        const Vector centered = load(x + i, remaining) - mean;
        squares += remaining < LANES ? KEEP_WHERE(first_lanes_mask(remaining), centered * centered)
                                     : centered * centered;
    }
    return (Moments){mean, 1 / sqrtf(sum_lanes(squares) / args->columns + args->epsilon)};
}

/* Kernel: `y = scale * normalized(x) + offset`. */
static void normalize(const void *params, Chunk chunk) {
    const RowParams args = *(const RowParams *)params;
    const Range rows = chunk_range(chunk, args.rows, 1);
    for (Index first = rows.start * args.columns; first < rows.stop * args.columns; first += args.columns) {
        const Moments moments = row_moments(&args, args.x + first);
        FOR_EACH_VECTOR(i, args.columns) {
            Vector y = (load(args.x + first + i, remaining) - moments.mean) * moments.inverse_std;
            if (args.scale) y *= load(args.scale + i, remaining);
            store(args.y + first + i, args.offset ? y + load(args.offset + i, remaining) : y, remaining);
        }
    }
}

/* Kernel: writes `dx`, and adds to the gradients of the scale (sums[0]) and the offset (sums[1]). Each
 * is optional. */
static void normalize_gradient(const void *params, Chunk chunk) {
    const RowParams args = *(const RowParams *)params;
    const Range rows = chunk_range(chunk, args.rows, 1);
    float *dscale = chunk.sums[0];
    float *doffset = chunk.sums[1];
    for (Index first = rows.start * args.columns; first < rows.stop * args.columns; first += args.columns) {
        const float *x = args.x + first;
        const float *dy = args.dy + first;
        const Moments moments = row_moments(&args, x);
        Vector sum = SPLAT(0);
        Vector projection = SPLAT(0);
        FOR_EACH_VECTOR(i, args.columns) {
            const Vector normalized = (load(x + i, remaining) - moments.mean) * moments.inverse_std;
            const Vector g = load(dy + i, remaining);
            if (dscale) store(dscale + i, load(dscale + i, remaining) + g * normalized, remaining);
            if (doffset) store(doffset + i, load(doffset + i, remaining) + g, remaining);
            const Vector dn = args.scale ? g * load(args.scale + i, remaining) : g;
            sum += dn;
            projection += dn * normalized;
        }
        const float mean = args.subtract_mean ? sum_lanes(sum) / args.columns : 0;
        const float mean_projection = args.epsilon < 0 ? 0 : sum_lanes(projection) / args.columns;
        if (!args.dx) continue;
        FOR_EACH_VECTOR(i, args.columns) {
            const Vector normalized = (load(x + i, remaining) - moments.mean) * moments.inverse_std;
            const Vector g = load(dy + i, remaining);
            const Vector dn = args.scale ? g * load(args.scale + i, remaining) : g;
            store(args.dx + first + i, (dn - mean - normalized * mean_projection) * moments.inverse_std,
                  remaining);
        }
    }
}
