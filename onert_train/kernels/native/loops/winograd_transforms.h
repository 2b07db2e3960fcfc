/* Winograd's F(4x4, 3x3): 36 products give a tile of 16 results, which would take 144.
 *
 * Along each axis, filter and image are read as polynomials at 0, +-P, +-Q and infinity. These
 * points lose less to rounding than the usual 1 and 2, and are exact in binary. */
#define P 0.625f
#define Q 1.5f
#define AT_P (1 / (2 * P * P * (P * P - Q * Q)))
#define AT_Q (1 / (2 * Q * Q * (Q * Q - P * P)))
#define AT_0 (1 / (P * P * Q * Q))

/* Each takes a line of values that lie `i` apart to one whose values lie `o` apart. */
INLINE void from_image(const Vector *d, int i, Vector *out, int o) {
    const Vector even_p = d[4 * i] - Q * Q * d[2 * i], odd_p = d[3 * i] - Q * Q * d[i];
    const Vector even_q = d[4 * i] - P * P * d[2 * i], odd_q = d[3 * i] - P * P * d[i];
    out[0] = d[4 * i] - (P * P + Q * Q) * d[2 * i] + P * P * Q * Q * d[0];
    out[o] = even_p + P * odd_p, out[2 * o] = even_p - P * odd_p;
    out[3 * o] = even_q + Q * odd_q, out[4 * o] = even_q - Q * odd_q;
    out[5 * o] = d[5 * i] - (P * P + Q * Q) * d[3 * i] + P * P * Q * Q * d[i];
}

INLINE void from_filter(const Vector *g, int i, Vector *out, int o) {
    const Vector even_p = AT_P * g[0] + AT_P * P * P * g[2 * i], even_q = AT_Q * g[0] + AT_Q * Q * Q * g[2 * i];
    out[0] = AT_0 * g[0];
    out[o] = even_p + AT_P * P * g[i], out[2 * o] = even_p - AT_P * P * g[i];
    out[3 * o] = even_q + AT_Q * Q * g[i], out[4 * o] = even_q - AT_Q * Q * g[i];
    out[5 * o] = g[2 * i];
}

INLINE void to_results(const Vector *m, int i, Vector *out, int o) {
    const Vector even_p = m[i] + m[2 * i], odd_p = m[i] - m[2 * i];
    const Vector even_q = m[3 * i] + m[4 * i], odd_q = m[3 * i] - m[4 * i];
    out[0] = m[0] + even_p + even_q;
    out[o] = P * odd_p + Q * odd_q;
    out[2 * o] = P * P * even_p + Q * Q * even_q;
    out[3 * o] = m[5 * i] + P * P * P * odd_p + Q * Q * Q * odd_q;
}

/* The filters' gradient goes the same way backwards: these two are the transposes of the last. */
INLINE void from_results(const Vector *y, int i, Vector *out, int o) {
    const Vector even_p = y[0] + P * P * y[2 * i], odd_p = y[i] + P * P * y[3 * i];
    const Vector even_q = y[0] + Q * Q * y[2 * i], odd_q = y[i] + Q * Q * y[3 * i];
    out[0] = y[0];
    out[o] = even_p + P * odd_p, out[2 * o] = even_p - P * odd_p;
    out[3 * o] = even_q + Q * odd_q, out[4 * o] = even_q - Q * odd_q;
    out[5 * o] = y[3 * i];
}

INLINE void to_filter(const Vector *u, int i, Vector *out, int o) {
    const Vector even_p = u[i] + u[2 * i], even_q = u[3 * i] + u[4 * i];
    out[0] = AT_0 * u[0] + AT_P * even_p + AT_Q * even_q;
    out[o] = AT_P * P * (u[i] - u[2 * i]) + AT_Q * Q * (u[3 * i] - u[4 * i]);
    out[2 * o] = u[5 * i] + AT_P * P * P * even_p + AT_Q * Q * Q * even_q;
}

#undef P
#undef Q

/* Between a square with that `side` and one cell of each of 36 planes. `read` and `write` are
 * expressions of the row `i` and the column `j`, which keeps few values live at a time. */
#define TRANSFORM(line, side, read, planes, cell) \
    do { \
        Vector in[6], half[6 * 6], out[6]; \
        float *next = (planes).data + (cell); \
        UNROLL for (int j = 0; j < side; j++) { \
            UNROLL for (int i = 0; i < side; i++) in[i] = read; \
            line(in, 1, half + j, 6); \
        } \
        UNROLL for (int i = 0; i < 6; i++) { \
            line(half + 6 * i, 1, out, 1); \
            UNROLL for (int j = 0; j < 6; j++, next += (planes).step) { OPAQUE(next); AT(next) = out[j]; } \
        } \
    } while (0)

#define TRANSFORM_BACK(line, side, planes, cell, write) \
    do { \
        Vector in[6], half[6 * 6], out[6]; \
        const float *next = (planes).data + (cell); \
        UNROLL for (int i = 0; i < 6; i++) { \
            UNROLL for (int j = 0; j < 6; j++, next += (planes).step) { OPAQUE(next); in[j] = AT(next); } \
            line(in, 1, half + 6 * i, 1); \
        } \
        UNROLL for (int j = 0; j < side; j++) { \
            line(half + j, 6, out, 1); \
            UNROLL for (int i = 0; i < side; i++) write = out[i]; \
        } \
    } while (0)
