/* Layer and RMS norm along rows. A negative epsilon leaves only the scale and the offset. */

typedef struct {
    float mean, factor;
} Moments;

INLINE Moments moments_of(const Cells *c, const float *x) {
    if (c->epsilon < 0) return (Moments){0, 1};
    Vector sum = SPLAT(0), squares = SPLAT(0);
    ALONG(i, c->centres ? c->columns : 0) sum += load(x + i, left);
    const float mean = sum_lanes(sum) / c->columns;
    ALONG(i, c->columns) {
        const Vector centred = load(x + i, left) - mean;
        squares += left < LANES ? WHERE(lanes_below(left), centred * centred) : centred * centred;
    }
    return (Moments){mean, 1 / sqrtf(sum_lanes(squares) / c->columns + c->epsilon)};
}

static void normalize(const void *job, Share share) {
    const Cells c = *(const Cells *)job;
    const Range rows = my_range(share, c.rows, 1);
    for (Index first = rows.start * c.columns; first < rows.stop * c.columns; first += c.columns) {
        const Moments m = moments_of(&c, c.x + first);
        ALONG(i, c.columns) {
            Vector y = (load(c.x + first + i, left) - m.mean) * m.factor;
            if (c.scale) y *= load(c.scale + i, left);
            store(c.y + first + i, c.offset ? y + load(c.offset + i, left) : y, left);
        }
    }
}

/* See norms.py for the formula. */
static void normalize_gradient(const void *job, Share share) {
    const Cells c = *(const Cells *)job;
    const Range rows = my_range(share, c.rows, 1);
    float *dscale = share.sums[0], *doffset = share.sums[1];
    for (Index first = rows.start * c.columns; first < rows.stop * c.columns; first += c.columns) {
        const float *x = c.x + first, *dy = c.dy + first;
        const Moments m = moments_of(&c, x);
        Vector sum = SPLAT(0), along = SPLAT(0);
        ALONG(i, c.columns) {
            const Vector n = (load(x + i, left) - m.mean) * m.factor, g = load(dy + i, left);
            if (dscale) store(dscale + i, load(dscale + i, left) + g * n, left);
            if (doffset) store(doffset + i, load(doffset + i, left) + g, left);
            const Vector dn = c.scale ? g * load(c.scale + i, left) : g;
            sum += dn, along += dn * n;
        }
        const float mean = c.centres ? sum_lanes(sum) / c.columns : 0;
        const float radial = c.epsilon < 0 ? 0 : sum_lanes(along) / c.columns;
        ALONG(i, c.dx ? c.columns : 0) {
            const Vector n = (load(x + i, left) - m.mean) * m.factor, g = load(dy + i, left);
            const Vector dn = c.scale ? g * load(c.scale + i, left) : g;
            store(c.dx + first + i, (dn - mean - n * radial) * m.factor, left);
        }
    }
}
