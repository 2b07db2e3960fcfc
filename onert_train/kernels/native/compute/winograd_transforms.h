/* The transforms of Winograd's F(4x4, 3x3), in which 36 multiplications give a tile of 16 outputs
 * instead of 144 (Lavin and Gray, 2016, "Fast Algorithms for Convolutional Neural Networks"). In that
 * paper's notation, the output tile is A^T [(G g G^T) * (B^T d B)] A for a filter g and an input tile d.
 *
 * The interpolation points are 0, +-P, +-Q and infinity. They lose less to rounding than the usual 1 and
 * 2, and are exact in binary. WEIGHT_* are their Lagrange weights.
 *
 * Each function transforms one axis. It reads vectors that lie `i` apart and writes vectors that lie `o`
 * apart. */

#define P 0.625f
#define Q 1.5f
#define WEIGHT_P (1 / (2 * P * P * (P * P - Q * Q)))
#define WEIGHT_Q (1 / (2 * Q * Q * (Q * Q - P * P)))
#define WEIGHT_0 (1 / (P * P * Q * Q))

/* B^T: 6 input pixels to 6 points. */
INLINE void input_transform(const Vector *d, int i, Vector *out, int o) {
    const Vector even_p = d[4 * i] - Q * Q * d[2 * i];
    const Vector odd_p = d[3 * i] - Q * Q * d[i];
    const Vector even_q = d[4 * i] - P * P * d[2 * i];
    const Vector odd_q = d[3 * i] - P * P * d[i];
    out[0] = d[4 * i] - (P * P + Q * Q) * d[2 * i] + P * P * Q * Q * d[0];
    out[o] = even_p + P * odd_p;
    out[2 * o] = even_p - P * odd_p;
    out[3 * o] = even_q + Q * odd_q;
    out[4 * o] = even_q - Q * odd_q;
    out[5 * o] = d[5 * i] - (P * P + Q * Q) * d[3 * i] + P * P * Q * Q * d[i];
}

/* G: 3 filter taps to 6 points. */
INLINE void filter_transform(const Vector *g, int i, Vector *out, int o) {
    const Vector even_p = WEIGHT_P * g[0] + WEIGHT_P * P * P * g[2 * i];
    const Vector even_q = WEIGHT_Q * g[0] + WEIGHT_Q * Q * Q * g[2 * i];
    out[0] = WEIGHT_0 * g[0];
    out[o] = even_p + WEIGHT_P * P * g[i];
    out[2 * o] = even_p - WEIGHT_P * P * g[i];
    out[3 * o] = even_q + WEIGHT_Q * Q * g[i];
    out[4 * o] = even_q - WEIGHT_Q * Q * g[i];
    out[5 * o] = g[2 * i];
}

/* A^T: 6 points to 4 output pixels. */
INLINE void output_transform(const Vector *m, int i, Vector *out, int o) {
    const Vector even_p = m[i] + m[2 * i];
    const Vector odd_p = m[i] - m[2 * i];
    const Vector even_q = m[3 * i] + m[4 * i];
    const Vector odd_q = m[3 * i] - m[4 * i];
    out[0] = m[0] + even_p + even_q;
    out[o] = P * odd_p + Q * odd_q;
    out[2 * o] = P * P * even_p + Q * Q * even_q;
    out[3 * o] = m[5 * i] + P * P * P * odd_p + Q * Q * Q * odd_q;
}

/* A: 4 output gradients to 6 points, for the filter gradient. */
INLINE void output_gradient_transform(const Vector *y, int i, Vector *out, int o) {
    const Vector even_p = y[0] + P * P * y[2 * i];
    const Vector odd_p = y[i] + P * P * y[3 * i];
    const Vector even_q = y[0] + Q * Q * y[2 * i];
    const Vector odd_q = y[i] + Q * Q * y[3 * i];
    out[0] = y[0];
    out[o] = even_p + P * odd_p;
    out[2 * o] = even_p - P * odd_p;
    out[3 * o] = even_q + Q * odd_q;
    out[4 * o] = even_q - Q * odd_q;
    out[5 * o] = y[3 * i];
}

/* G^T: 6 points to the gradients of 3 filter taps. */
INLINE void filter_gradient_transform(const Vector *u, int i, Vector *out, int o) {
    const Vector even_p = u[i] + u[2 * i];
    const Vector even_q = u[3 * i] + u[4 * i];
    out[0] = WEIGHT_0 * u[0] + WEIGHT_P * even_p + WEIGHT_Q * even_q;
    out[o] = WEIGHT_P * P * (u[i] - u[2 * i]) + WEIGHT_Q * Q * (u[3 * i] - u[4 * i]);
    out[2 * o] = u[5 * i] + WEIGHT_P * P * P * even_p + WEIGHT_Q * Q * Q * even_q;
}

#undef P
#undef Q

/* Applies `transform` along both axes of a `side` x `side` square, and stores the 36 results at `offset`
 * in each of the planes. `read` is an expression of the row `i` and the column `j`, which keeps few
 * values live at a time. */
#define TO_WINOGRAD(transform, side, read, planes, offset) \
    do { \
        Vector in[6], half[6 * 6], out[6]; \
        float *next = (planes).data + (offset); \
        UNROLL for (int j = 0; j < side; j++) { \
            UNROLL for (int i = 0; i < side; i++) in[i] = read; \
            transform(in, 1, half + j, 6); \
        } \
        UNROLL for (int i = 0; i < 6; i++) { \
            transform(half + 6 * i, 1, out, 1); \
            UNROLL for (int j = 0; j < 6; j++, next += (planes).step) { \
                OPTIMIZATION_BARRIER(next); \
                VECTOR_AT(next) = out[j]; \
            } \
        } \
    } while (0)

/* The opposite direction: from the 36 planes to a `side` x `side` square. `write` is an lvalue that
 * depends on `i` and `j`. */
#define FROM_WINOGRAD(transform, side, planes, offset, write) \
    do { \
        Vector in[6], half[6 * 6], out[6]; \
        const float *next = (planes).data + (offset); \
        UNROLL for (int i = 0; i < 6; i++) { \
            UNROLL for (int j = 0; j < 6; j++, next += (planes).step) { \
                OPTIMIZATION_BARRIER(next); \
                in[j] = VECTOR_AT(next); \
            } \
            transform(in, 1, half + 6 * i, 1); \
        } \
        UNROLL for (int j = 0; j < side; j++) { \
            transform(half + j, 6, out, 1); \
            UNROLL for (int i = 0; i < side; i++) write = out[i]; \
        } \
    } while (0)
