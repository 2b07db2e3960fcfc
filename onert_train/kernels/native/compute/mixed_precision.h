/* Rounds blocks of a GEMM's operands to int16, for `--precision mixed`. With AVX2 or VNNI, the microkernel
 * multiplies int16 twice as fast as float32. Its sums are exact, and are scaled back to float32.
 *
 * Each row of the left block and each column of the right one has its own "step", the real value of one
 * int16 unit. The step gives that vector a length of MIXED_NORM units. By the Cauchy-Schwarz inequality no
 * sum then overflows 32 bits, and a typical element keeps 11 bits, where bfloat16 has 8.
 *
 * The microkernel reads two int16 that are consecutive along the summed axis as one 32-bit "pair". */

typedef int16_t Int16 __attribute__((may_alias));
typedef int16_t Int16Vector __attribute__((vector_size(2 * LANES), aligned(1), may_alias));

enum {
    MIXED_NORM = 32000,
    MIN_MIXED_ROWS = 32, /* the smallest product that gains from integers */
    MIN_MIXED_COLUMNS = 48,
    MIN_MIXED_DEPTH = 32,
    TRANSPOSED_MIXED_ROWS = 4 * MR, /* rows of a transposed left block: a whole number of vectors */
};

/* Sums of squares start here, so that a vector of zeros gets a step too. NaN or infinity in a vector makes
 * its step so, and with it the results. */
#define MIN_SQUARED_NORM 1e-30f

/* Rounds to the nearest integer, which adding 1.5 * 2^23 leaves in the low bits. */
INLINE UintVector rounded_bits(Vector x) { return (UintVector)(x + 0x1.8p23f); }

/* Rounds two vectors to int16, and interleaves them. */
INLINE Vector round_to_pairs(Vector first, Vector second) {
    return (Vector)((rounded_bits(first) & 0xffff) | rounded_bits(second) << 16);
}

INLINE void store_as_int16(Int16 *dst, Vector x) {
    *(Int16Vector *)dst = __builtin_convertvector((IntVector)rounded_bits(x), Int16Vector);
}

#ifndef STORE_TWO_AS_INT16
#define STORE_TWO_AS_INT16(dst, x, y) (store_as_int16(dst, x), store_as_int16((dst) + LANES, y))
#endif

/* Rounds `rows` contiguous rows of `count` floats to pairs in `buffer`, and writes their `steps`. */
NOINLINE Matrix round_rows(Matrix a, Index rows, Index count, float *buffer, float *steps) {
    const Index whole = count / (2 * LANES) * (2 * LANES);
    const Index row_stride = round_up(count, 2 * LANES) / 2;
    for (Index r = 0; r < rows; r++) {
        const float *x = a.data + r * a.row_stride;
        Vector sums[2] = {SPLAT(MIN_SQUARED_NORM), SPLAT(MIN_SQUARED_NORM)};
        for (Index i = 0; i < whole; i += 2 * LANES) {
            UNROLL for (int v = 0; v < 2; v++) {
                sums[v] += VECTOR_AT(x + i + v * LANES) * VECTOR_AT(x + i + v * LANES);
            }
        }
        FOR_EACH_VECTOR(i, count - whole) {
            sums[0] += load(x + whole + i, remaining) * load(x + whole + i, remaining);
        }
        steps[r] = sum_lanes(sums[0] + sums[1]);
    }
    for (Index r = 0; r < rows; r++) steps[r] = sqrtf(steps[r]) * (1.0f / MIXED_NORM);
    for (Index r = 0; r < rows; r++) {
        const float *x = a.data + r * a.row_stride;
        const float inverse = 1 / steps[r];
        Int16 *dst = (Int16 *)(buffer + r * row_stride);
        for (Index i = 0; i < whole; i += 2 * LANES) {
            STORE_TWO_AS_INT16(dst + i, VECTOR_AT(x + i) * inverse, VECTOR_AT(x + i + LANES) * inverse);
        }
        FOR_EACH_VECTOR(i, count - whole) {
            store_as_int16(dst + whole + i, load(x + whole + i, remaining) * inverse);
        }
    }
    return (Matrix){buffer, row_stride, 1};
}

/* Writes the step of each column of a panel, and its inverse. */
INLINE void find_column_steps(const float *panel, Index depth, Index width, float *steps, float *inverses) {
    for (Index column = 0; column < width; column += LANES) {
        const float *x = panel + column;
        Vector sums[4] = {SPLAT(MIN_SQUARED_NORM), SPLAT(MIN_SQUARED_NORM), SPLAT(MIN_SQUARED_NORM),
                          SPLAT(MIN_SQUARED_NORM)};
        Index k = 0;
        for (; k + 4 <= depth; k += 4) {
            UNROLL for (int i = 0; i < 4; i++, x += width) sums[i] += VECTOR_AT(x) * VECTOR_AT(x);
        }
        for (; k < depth; k++, x += width) sums[0] += VECTOR_AT(x) * VECTOR_AT(x);
        Vector step = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        for (int lane = 0; lane < LANES; lane++) step[lane] = sqrtf(step[lane]);
        VECTOR_AT(steps + column) = step * (1.0f / MIXED_NORM);
        VECTOR_AT(inverses + column) = MIXED_NORM / step;
    }
}

/* Rounds panels to pairs in `buffer`, which may be where they are. `steps` gets one entry per column, and
 * needs room for a whole last vector. */
NOINLINE Panels round_panels(Panels floats, float *buffer, float *steps) {
    const Index depth = floats.depth;
    const Index pairs = ceil_div(depth, 2);
    const Index height = floats.rows_before + depth + floats.rows_after;
    FOR_EACH_BLOCK(panel, ((Range){0, floats.columns}), floats.width) {
        const Index width = round_up(length(panel), LANES);
        const float *x = floats.data + panel.start * height + floats.rows_before * width;
        float *dst = buffer + panel.start * pairs;
        float inverses[MAX_PANEL_WIDTH];
        find_column_steps(x, depth, width, steps + panel.start, inverses);
        for (Index k = 0; k + 2 <= depth; k += 2, x += 2 * width, dst += width) {
            for (Index i = 0; i < width; i += LANES) {
                const Vector inverse = VECTOR_AT(inverses + i);
                VECTOR_AT(dst + i) =
                    round_to_pairs(VECTOR_AT(x + i) * inverse, VECTOR_AT(x + width + i) * inverse);
            }
        }
        for (Index i = 0; depth % 2 && i < width; i += LANES) {
            VECTOR_AT(dst + i) = round_to_pairs(VECTOR_AT(x + i) * VECTOR_AT(inverses + i), SPLAT(0));
        }
    }
    return (Panels){buffer, pairs, floats.columns, floats.width, .scales = steps};
}
