/* The GEMM microkernel, which every matrix product and dense convolution goes through. It keeps a tile
 * of MR x NR sums in registers while it walks along the summed axis, and then runs the epilogue.
 *
 * The design follows Goto and van de Geijn, 2008, "Anatomy of High-Performance Matrix Multiplication".
 *
 * The epilogue adds a bias and a residual, rounds to the output's quantization step if it has one,
 * and applies a clamp such as ReLU or its gradient. LANES is the number of floats in a SIMD
 * vector. */

/* The columns of a full register tile, and so of a full panel. */
enum { NR = NR_VECTORS * LANES };

/* A read-only strided view of a matrix. */
typedef struct {
    const float *data;
    Index row_stride, column_stride; /* in floats */
} Matrix;

/* Returns the view that starts at (`row`, `column`). */
INLINE Matrix submatrix(Matrix m, Index row, Index column) {
    return (Matrix){m.data + row * m.row_stride + column * m.column_stride, m.row_stride, m.column_stride};
}

INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.column_stride, m.row_stride}; }

/* A right operand of (depth, columns), packed into contiguous panels of `width` columns. The last panel
 * may be narrower, and is zero-padded to whole vectors. */
typedef struct {
    const float *data;
    Index depth, columns, width;
    Index rows_before, rows_after; /* rows that each panel stores before and after the `depth` in use */
    const float *scales;     /* per column; if set, each element of both operands is a pair of int16 */
    const float *row_scales; /* per row of the left operand, or NULL */
} Panels;

/* Returns the panel width for a matrix with that many columns. A panel of one vector has too few sums in
 * flight to hide latency, so four vectors are split 2 + 2, not 3 + 1. */
INLINE Index panel_width(Index columns) {
    const Index vectors = ceil_div(columns, LANES);
    return LANES * (vectors == 4 && NR_VECTORS == 3 ? 2 : min_index(vectors, NR_VECTORS));
}

/* Multiplies `rows` rows of `a` by the panels in `columns`, one register tile per panel. `rows`,
 * `vectors` and `kind` are compile-time constants, which lets the compiler keep the sums in registers. */
INLINE void microkernel(const int rows, const int vectors, const int kind, const Matrix *a,
                        const Panels *panels, const Output *target, Index row, Range columns) {
    const Index width = vectors * LANES;
    const Index height = panels->rows_before + panels->depth + panels->rows_after;
    Index a_step = a->column_stride * sizeof(float);
    OPTIMIZATION_BARRIER(a_step);
    for (Index column = columns.start; column < columns.stop; column += width) {
        Vector sums[MR][NR_VECTORS];
        IntVector int_sums[MR][NR_VECTORS];
        FOR_EACH_SUM(r, v) {
            sums[r][v] = SPLAT(0);
            int_sums[r][v] = (IntVector){0};
        }
        const float *b = panels->data + column * height + panels->rows_before * width;
        const char *a_column = (const char *)a->data;
        const Index a_row_stride = a->row_stride;
#define OPERANDS SPLAT(((const float *)a_column)[r * a_row_stride]), VECTOR_AT(b + v * LANES)
        if (kind != FLOAT32) {
            for (Index k = panels->depth; k > 0; k--, a_column += a_step, b += width) {
                FOR_EACH_SUM(r, v) int_sums[r][v] = accumulate_int16_pairs(kind, OPERANDS, int_sums[r][v]);
            }
        } else {
            _Pragma("GCC unroll 4")
            for (Index k = panels->depth; k > 0; k--, a_column += a_step, b += width) {
                FOR_EACH_SUM(r, v) sums[r][v] = multiply_add(OPERANDS, sums[r][v]);
            }
        }
        OPTIMIZATION_BARRIER(target);
        const Index remaining = HAS_MASKS ? columns.stop - column - (vectors - 1) * LANES : LANES;
        if (kind != FLOAT32) {
            FOR_EACH_SUM(r, v) {
                sums[r][v] = __builtin_convertvector(int_sums[r][v], Vector) *
                             load(panels->scales + column + v * LANES, VALID_LANES);
            }
            if (panels->row_scales) {
                FOR_EACH_SUM(r, v) sums[r][v] *= panels->row_scales[row + r];
            }
        }
        store_tile(rows, vectors, sums, target, row, column, remaining);
    }
}

typedef void Microkernel(const Matrix *a, const Panels *panels, const Output *target, Index row,
                         Range columns);

/* Each tile shape is instantiated as a separate function, because inlined together they would compete
 * for registers. Shapes that the instruction set cannot hold are empty. */
#define ALL_SHAPES(kind) \
    WIDTHS(kind, 1) WIDTHS(kind, 2) WIDTHS(kind, 3) WIDTHS(kind, 4) \
    WIDTHS(kind, 5) WIDTHS(kind, 6) WIDTHS(kind, 7) WIDTHS(kind, 8)
#define WIDTHS(kind, rows) \
    SHAPE(kind, rows, 1) SHAPE(kind, rows, 2) SHAPE(kind, rows, 3) SHAPE(kind, rows, 4)

#define SHAPE(kind, rows, vectors) \
    static void microkernel_##kind##_##rows##x##vectors(const Matrix *a, const Panels *panels, \
                                                        const Output *target, Index row, Range columns) { \
        if (rows <= MR && vectors <= NR_VECTORS && kind <= (int)BEST_INT16) \
            microkernel(rows, vectors, kind, a, panels, target, row, columns); \
    }
ALL_SHAPES(FLOAT32)
ALL_SHAPES(INT16_PAIRS)
ALL_SHAPES(INT16_VNNI)
#undef SHAPE

#define SHAPE(kind, rows, vectors) [kind][rows - 1][vectors - 1] = microkernel_##kind##_##rows##x##vectors,

/* The microkernels, indexed by [kind][rows - 1][vectors - 1]. */
static Microkernel *const microkernels[3][8][4] = {
    ALL_SHAPES(FLOAT32) ALL_SHAPES(INT16_PAIRS) ALL_SHAPES(INT16_VNNI)
};

/* Runs a microkernel on a last panel that ends inside a vector. Without mask registers, the results go
 * through a padded temporary tile. */
NOINLINE void run_edge_microkernel(Microkernel *kernel, Index rows, const Matrix *a, Panels panels,
                                   const Output *target, Index row, Range columns) {
    float sums[MR * NR], scales[NR];
    if (panels.scales) {
        FOR_EACH_VECTOR(i, length(columns)) {
            VECTOR_AT(scales + i) = load(panels.scales + columns.start + i, remaining);
        }
    }
    panels.data += columns.start * (panels.rows_before + panels.depth + panels.rows_after);
    panels.scales = scales;
    if (panels.row_scales) panels.row_scales += row;
    kernel(a, &panels, &(Output){sums, .row_stride = NR, .epilogue = NO_EPILOGUE}, 0,
           (Range){0, length(columns)});
    for (Index r = 0; r < rows; r++) {
        store_row(sums + r * NR, length(columns), target, row + r, columns.start);
    }
}

/* Multiplies `rows` rows of `a` by all panels and stores the results: the macrokernel. */
NOINLINE void multiply_panels(Index rows, Matrix a, const Panels *panels, const Output *target) {
    const Range full_panels = {0, panels->columns - (uint32_t)panels->columns % (uint32_t)panels->width};
    const Range last_panel = {full_panels.stop, panels->columns};
    for (Index row = 0, height; row < rows; row += height, a.data += height * a.row_stride) {
        /* Tiles of equal height keep more sums in flight than full ones followed by a tiny one. */
        const uint32_t remaining = min_index(rows - row, MR * MR);
        height = remaining % MR ? (remaining + remaining / MR) / (remaining / MR + 1) : MR;
        int kind = FLOAT32;
        if (panels->scales) kind = has_vnni ? BEST_INT16 : INT16_PAIRS;
        Microkernel *const *shapes = microkernels[kind][height - 1];
        if (length(full_panels)) {
            shapes[panels->width / LANES - 1](&a, panels, target, row, full_panels);
        }
        if (!length(last_panel)) continue;
        Microkernel *last = shapes[(length(last_panel) - 1) / LANES];
        if (HAS_MASKS || length(last_panel) % LANES == 0) {
            last(&a, panels, target, row, last_panel);
        } else {
            run_edge_microkernel(last, height, &a, *panels, target, row, last_panel);
        }
    }
}

/* Computes `out = a @ b`, or `out += a @ b` if `accumulate`, for operands that are already in cache. */
INLINE void multiply_in_scratch(Index rows, Matrix a, Panels b, float *out, Index out_stride,
                                int accumulate) {
    Output target = {out, .row_stride = out_stride, .epilogue = NO_EPILOGUE};
    target.epilogue.addend = accumulate ? out : NULL;
    multiply_panels(rows, a, &b, &target);
}
