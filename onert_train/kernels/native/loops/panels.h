/* Copies blocks of a factor to where the tiles read them. */

/* A matrix that need not exist as one: `fetch` writes a block of it, with rows `to_row` apart. */
typedef struct Factor Factor;
typedef void Fetch(const Factor *factor, Range rows, Range columns, float *to, Index to_row);
struct Factor {
    Matrix matrix;
    Fetch *fetch;
    const void *source;
};

/* Four floats from each of LANES / 4 places. */
#ifndef LOAD_FOURS
#define LOAD_FOURS load_fours
INLINE Vector load_fours(const float *from, Index step) {
    Quarters q;
    UNROLL for (int i = 0; i < LANES / 4; i++) memcpy(&q.fours[i], from + i * step, sizeof(Four));
    return q.whole;
}
#endif

/* Shuffles every four lanes alike: 0 to 3 are those of `x`, and 4 to 7 those of `y`. */
#define LANE(first, i) (first + i % 4 + i / 4 * LANES)
#define FOUR_LANES(first, a, b, c, d) LANE(first, a), LANE(first, b), LANE(first, c), LANE(first, d)
#if LANES == 4
#define ALL_LANES(...) FOUR_LANES(0, __VA_ARGS__)
#elif LANES == 8
#define ALL_LANES(...) FOUR_LANES(0, __VA_ARGS__), FOUR_LANES(4, __VA_ARGS__)
#else
#define ALL_LANES(...) \
    FOUR_LANES(0, __VA_ARGS__), FOUR_LANES(4, __VA_ARGS__), FOUR_LANES(8, __VA_ARGS__), FOUR_LANES(12, __VA_ARGS__)
#endif
#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, ALL_LANES(__VA_ARGS__))
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (Integers){ALL_LANES(__VA_ARGS__)})
#endif

/* From LANES runs of four floats to four vectors. */
INLINE void transpose_fours(const float *from, Index step, float *to, Index to_row) {
    const Vector a = LOAD_FOURS(from, 4 * step), b = LOAD_FOURS(from + step, 4 * step);
    const Vector c = LOAD_FOURS(from + 2 * step, 4 * step), d = LOAD_FOURS(from + 3 * step, 4 * step);
    const Vector ab_low = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    const Vector cd_low = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    AT(to) = SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
    AT(to + to_row) = SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
    AT(to + 2 * to_row) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
    AT(to + 3 * to_row) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
}

APART void copy_matrix(Matrix m, Index rows, Index columns, float *to, Index to_row) {
    if (m.column == 1 && columns == PANEL) {
        for (Index r = 0; r < rows; r++, to += to_row, m.data += m.row)
            UNROLL for (int v = 0; v < PANEL; v += LANES) AT(to + v) = AT(m.data + v);
        return;
    }
    if (m.column == 1) {
        for (Index r = 0; r < rows; r++) copy_run(to + r * to_row, m.data + r * m.row, columns);
        return;
    }
    Index c = 0;
    for (; m.row == 1 && rows >= 4 && columns >= LANES && c < columns; c += LANES) {
        const Index column = smaller(c, columns - LANES); /* the last ones overlap */
        for (Index r = 0; r < rows; r += 4) {
            const Index row = smaller(r, rows - 4);
            transpose_fours(from(m, row, column).data, m.column, to + row * to_row + column, to_row);
        }
    }
    for (; c < columns; c++)
        for (Index r = 0; r < rows; r++) to[r * to_row + c] = m.data[r * m.row + c * m.column];
}

INLINE void fetch(const Factor *f, Range rows, Range columns, float *to, Index to_row) {
    if (f->fetch) f->fetch(f, rows, columns, to, to_row);
    else copy_matrix(from(f->matrix, rows.start, columns.start), length(rows), length(columns), to, to_row);
}

/* `room` takes the rows times the columns, rounded up to whole vectors. */
APART Panels pack(const Factor *f, Range rows, Range columns, Index width, float *room) {
    const Index depth = length(rows);
    /* A few rows at a time where they are contiguous, so that memory is read nearly in order. */
    IN_PIECES(some, rows, f->fetch || f->matrix.column != 1 ? depth : 16)
        IN_PIECES(panel, columns, width) {
            const Index row = round_up(length(panel), LANES);
            float *to = room + (panel.start - columns.start) * depth + (some.start - rows.start) * row;
            for (Index r = 1; row > length(panel) && r <= length(some); r++) AT(to + r * row - LANES) = SPLAT(0);
            fetch(f, some, panel, to, row);
        }
    return (Panels){room, depth, length(columns), width};
}

INLINE Panels pack_matrix(Matrix m, Index rows, Index columns, float *room) {
    return pack(&(Factor){m}, (Range){0, rows}, (Range){0, columns}, panel_width(columns), room);
}
