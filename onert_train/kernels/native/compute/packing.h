/* Panel packing: copies blocks of a GEMM operand into the contiguous layout that the microkernel reads
 * (see microkernel.h), transposing them in registers where needed. */

/* A GEMM operand: either `matrix`, or a virtual matrix such as im2col patches. For a virtual one, `fetch`
 * computes any block from `source` and writes it to `dst`. */
typedef struct Operand Operand;
typedef void Fetch(const Operand *operand, Range rows, Range columns, float *dst, Index dst_stride);
struct Operand {
    Matrix matrix;
    Fetch *fetch;
    const void *source;
};

/* LOAD_QUADS builds a vector from LANES / 4 groups of four floats that lie `step` apart. */
#ifndef LOAD_QUADS
#define LOAD_QUADS load_quads
INLINE Vector load_quads(const float *src, Index step) {
    Quads q;
    UNROLL for (int i = 0; i < LANES / 4; i++) {
        memcpy(&q.quads[i], src + i * step, sizeof(Quad));
    }
    return q.vector;
}
#endif

/* SHUFFLE(x, y, a, b, c, d) applies one shuffle to every group of four lanes. Indices 0 to 3 select from
 * that group of `x`, and 4 to 7 from that of `y`. */
#define LANE(first, i) (first + i % 4 + i / 4 * LANES)
#define FOUR_LANES(first, a, b, c, d) LANE(first, a), LANE(first, b), LANE(first, c), LANE(first, d)
#if LANES == 4
#define ALL_LANES(...) FOUR_LANES(0, __VA_ARGS__)
#elif LANES == 8
#define ALL_LANES(...) FOUR_LANES(0, __VA_ARGS__), FOUR_LANES(4, __VA_ARGS__)
#else
#define ALL_LANES(...) \
    FOUR_LANES(0, __VA_ARGS__), FOUR_LANES(4, __VA_ARGS__), \
    FOUR_LANES(8, __VA_ARGS__), FOUR_LANES(12, __VA_ARGS__)
#endif
#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, ALL_LANES(__VA_ARGS__))
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (IntVector){ALL_LANES(__VA_ARGS__)})
#endif

/* Transposes a block of LANES x 4 floats, whose rows lie `step` apart, into four vectors. */
INLINE void transpose_quads(const float *src, Index step, float *dst, Index dst_stride) {
    const Vector a = LOAD_QUADS(src, 4 * step);
    const Vector b = LOAD_QUADS(src + step, 4 * step);
    const Vector c = LOAD_QUADS(src + 2 * step, 4 * step);
    const Vector d = LOAD_QUADS(src + 3 * step, 4 * step);
    const Vector ab_low = SHUFFLE(a, b, 0, 4, 1, 5);
    const Vector ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    const Vector cd_low = SHUFFLE(c, d, 0, 4, 1, 5);
    const Vector cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    VECTOR_AT(dst) = SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
    VECTOR_AT(dst + dst_stride) = SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
    VECTOR_AT(dst + 2 * dst_stride) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
    VECTOR_AT(dst + 3 * dst_stride) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
}

/* Contiguous rows are packed this many at a time, so that memory is read nearly in order. */
enum { PACKED_ROWS = 16 };

/* Copies a matrix with any strides to row-major `dst`, with fast paths for contiguous rows and
 * contiguous columns. Those prefetch for the next panel, since weights are rarely in cache. */
NOINLINE void copy_matrix(Matrix m, Index rows, Index columns, float *dst, Index dst_stride) {
    if (m.column_stride == 1 && columns == NR) {
        for (Index r = 0; r < rows; r++, dst += dst_stride, m.data += m.row_stride) {
            UNROLL for (int v = 0; v < NR; v += LANES) {
                if (v % CACHE_LINE == 0) __builtin_prefetch(m.data + PACKED_ROWS * m.row_stride + v, 0, 2);
                VECTOR_AT(dst + v) = VECTOR_AT(m.data + v);
            }
        }
        return;
    }
    if (m.column_stride == 1) {
        for (Index r = 0; r < rows; r++) {
            copy_floats(dst + r * dst_stride, m.data + r * m.row_stride, columns);
        }
        return;
    }
    Index c = 0;
    for (; m.row_stride == 1 && rows >= 4 && columns >= LANES && c < columns; c += LANES) {
        const Index column = min_index(c, columns - LANES); /* the last blocks overlap */
        for (Index r = 0; r < rows; r += 4) {
            const Index row = min_index(r, rows - 4);
            /* Four steps read one cache line of each column, and prefetch that of the next columns. */
            const float *next = submatrix(m, r, column + LANES + r / 4 % 4 * (LANES / 4)).data;
            UNROLL for (int i = 0; i < LANES / 4; i++) __builtin_prefetch(next + i * m.column_stride, 0, 2);
            transpose_quads(submatrix(m, row, column).data, m.column_stride,
                            dst + row * dst_stride + column, dst_stride);
        }
    }
    for (; c < columns; c++) {
        for (Index r = 0; r < rows; r++) {
            dst[r * dst_stride + c] = m.data[r * m.row_stride + c * m.column_stride];
        }
    }
}

/* Writes a block of the operand to row-major `dst`. */
INLINE void fetch_block(const Operand *operand, Range rows, Range columns, float *dst, Index dst_stride) {
    if (operand->fetch) {
        operand->fetch(operand, rows, columns, dst, dst_stride);
    } else {
        copy_matrix(submatrix(operand->matrix, rows.start, columns.start), length(rows), length(columns),
                    dst, dst_stride);
    }
}

/* Packs a block of the operand into panels of `width` columns. `buffer` must hold the rows times the
 * columns, with the columns rounded up to whole vectors. */
NOINLINE Panels pack_panels(const Operand *operand, Range rows, Range columns, Index width, float *buffer) {
    const Index depth = length(rows);
    FOR_EACH_BLOCK(block, rows, operand->fetch || operand->matrix.column_stride != 1 ? depth : PACKED_ROWS) {
        FOR_EACH_BLOCK(panel, columns, width) {
            const Index row_stride = round_up(length(panel), LANES);
            float *dst =
                buffer + (panel.start - columns.start) * depth + (block.start - rows.start) * row_stride;
            /* Zeroes the last vector of each row of a panel that needs padding. */
            if (row_stride > length(panel)) {
                for (Index r = 1; r <= length(block); r++) {
                    VECTOR_AT(dst + r * row_stride - LANES) = SPLAT(0);
                }
            }
            fetch_block(operand, block, panel, dst, row_stride);
        }
    }
    return (Panels){buffer, depth, length(columns), width};
}

/* Packs a whole matrix into panels. */
INLINE Panels pack_matrix(Matrix m, Index rows, Index columns, float *buffer) {
    return pack_panels(&(Operand){m}, (Range){0, rows}, (Range){0, columns}, panel_width(columns), buffer);
}
