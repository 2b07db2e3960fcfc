/* The heart of every product: a tile of ROWS x VECTORS sums that stays in registers. */
enum { PANEL = VECTORS * LANES };

typedef struct {
    const float *data;
    Index row, column; /* strides, in floats */
} Matrix;

INLINE Matrix from(Matrix m, Index row, Index column) {
    return (Matrix){m.data + row * m.row + column * m.column, m.row, m.column};
}

INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.column, m.row}; }

/* A right factor, cut into panels of `width` columns. The last may be narrower, and is filled up
 * with zeros to whole vectors. With `scales`, each cell of both factors is two 16-bit codes. */
typedef struct {
    const float *data;
    Index depth, columns, width;
    Index above, below; /* rows that the panels have beyond those in use */
    const float *scales;
    const float *steps; /* of the left factor's rows, if they have their own */
} Panels;

/* A panel of one vector has too few sums in flight, so four vectors go as two and two. */
INLINE Index panel_width(Index columns) {
    const Index vectors = divide_up(columns, LANES);
    return LANES * (vectors == 4 && VECTORS == 3 ? 2 : smaller(vectors, VECTORS));
}

/* A row of tiles, with the constant shape that lets the compiler keep their sums in registers. */
INLINE void strip(const int rows, const int vectors, const int kind, const Matrix *a, const Panels *p,
                  const Target *t, Index down, Range columns) {
    const Index width = vectors * LANES, height = p->above + p->depth + p->below;
    Index a_step = a->column * sizeof(float);
    OPAQUE(a_step);
    for (Index across = columns.start; across < columns.stop; across += width) {
        Vector sums[ROWS][VECTORS];
        Integers whole[ROWS][VECTORS];
        EACH_SUM sums[r][v] = SPLAT(0), whole[r][v] = (Integers){0};
        const float *b = p->data + across * height + p->above * width;
        const char *cell = (const char *)a->data;
        const Index a_row = a->row;
#define FACTORS SPLAT(((const float *)cell)[r * a_row]), AT(b + v * LANES)
        if (kind != FLOATS)
            for (Index k = p->depth; k > 0; k--, cell += a_step, b += width)
                EACH_SUM whole[r][v] = add_pair_products(kind, FACTORS, whole[r][v]);
        else
            _Pragma("GCC unroll 4") for (Index k = p->depth; k > 0; k--, cell += a_step, b += width)
                EACH_SUM sums[r][v] = multiply_add(FACTORS, sums[r][v]);
        OPAQUE(t);
        const Index left = HAS_MASKS ? columns.stop - across - (vectors - 1) * LANES : LANES;
        if (kind != FLOATS) {
            EACH_SUM sums[r][v] = __builtin_convertvector(whole[r][v], Vector) * load(p->scales + across + v * LANES, LEFT);
            if (p->steps) EACH_SUM sums[r][v] *= p->steps[down + r];
        }
        finish_block(rows, vectors, sums, t, down, across, left);
    }
}

typedef void Strip(const Matrix *a, const Panels *p, const Target *t, Index down, Range columns);

/* Each shape is a function of its own, or they would compete for the other registers. */
#define EACH_SHAPE(kind) \
    WIDTHS(kind, 1) WIDTHS(kind, 2) WIDTHS(kind, 3) WIDTHS(kind, 4) \
    WIDTHS(kind, 5) WIDTHS(kind, 6) WIDTHS(kind, 7) WIDTHS(kind, 8)
#define WIDTHS(kind, rows) SHAPE(kind, rows, 1) SHAPE(kind, rows, 2) SHAPE(kind, rows, 3) SHAPE(kind, rows, 4)

#define SHAPE(kind, rows, vectors) \
    static void strip_##kind##_##rows##x##vectors(const Matrix *a, const Panels *p, const Target *t, \
                                                  Index down, Range columns) { \
        if (rows <= ROWS && vectors <= VECTORS && kind <= (int)LAST_KIND) strip(rows, vectors, kind, a, p, t, down, columns); \
    }
EACH_SHAPE(FLOATS)
EACH_SHAPE(PAIRS)
EACH_SHAPE(FUSED_PAIRS)
#undef SHAPE

#define SHAPE(kind, rows, vectors) [kind][rows - 1][vectors - 1] = strip_##kind##_##rows##x##vectors,
static Strip *const strips[3][8][4] = {EACH_SHAPE(FLOATS) EACH_SHAPE(PAIRS) EACH_SHAPE(FUSED_PAIRS)};

/* Without masks, a last panel that ends inside a vector goes through a padded copy. */
APART void ragged_strip(Strip *shape, Index rows, const Matrix *a, Panels p, const Target *t, Index down, Range columns) {
    float sums[ROWS * PANEL], scales[PANEL];
    ALONG(i, p.scales ? length(columns) : 0) AT(scales + i) = load(p.scales + columns.start + i, left);
    p.data += columns.start * (p.above + p.depth + p.below), p.scales = scales;
    if (p.steps) p.steps += down;
    shape(a, &p, &(Target){sums, .row = PANEL, .finish = PLAIN}, 0, (Range){0, length(columns)});
    for (Index r = 0; r < rows; r++) finish_row(sums + r * PANEL, length(columns), t, down + r, columns.start);
}

/* `rows` rows of `a` times all panels. */
APART void multiply_panels(Index rows, Matrix a, const Panels *p, const Target *t) {
    const Range wide = {0, p->columns - (uint32_t)p->columns % (uint32_t)p->width}, rest = {wide.stop, p->columns};
    for (Index down = 0, height; down < rows; down += height, a.data += height * a.row) {
        /* Equal tiles keep more sums in flight than full ones and a tiny one. */
        const uint32_t left = smaller(rows - down, ROWS * ROWS);
        height = left % ROWS ? (left + left / ROWS) / (left / ROWS + 1) : ROWS;
        Strip *const *shapes = strips[!p->scales ? FLOATS : has_vnni ? LAST_KIND : PAIRS][height - 1];
        if (length(wide)) shapes[p->width / LANES - 1](&a, p, t, down, wide);
        if (!length(rest)) continue;
        Strip *last = shapes[(length(rest) - 1) / LANES];
        if (HAS_MASKS || length(rest) % LANES == 0) last(&a, p, t, down, rest);
        else ragged_strip(last, height, &a, *p, t, down, rest);
    }
}

/* For products inside the scratch: `out = a @ p`, or `out += a @ p`. */
INLINE void multiply_nearby(Index rows, Matrix a, Panels p, float *out, Index out_row, int adds) {
    Target target = {out, .row = out_row, .finish = PLAIN};
    target.finish.addend = adds ? out : NULL;
    multiply_panels(rows, a, &p, &target);
}
