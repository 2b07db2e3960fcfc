/* Products with weights of 8 or 4 bits, which are unpacked a block at a time.
 *
 * Both factors go to 16 bits. With 8, one large value in a row of a language model's gradient
 * rounds all the others away. */
typedef int16_t Short __attribute__((may_alias));
typedef int16_t Halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));

enum { UNIT = 32, FINE = 2048 }; /* a row with several scales is brought to one, with codes up to FINE */
enum { PACKED_COLUMNS = 192, FEW_ROWS = 4 };
#define MULTIPLIES_PAIRS (HAS_INTEGER_TILE && LANES > 4)

INLINE int is_plain(const Packed *p) { return p->bits == 8 && p->block == p->columns; }

/* What one of the row's 16-bit codes stands for. */
INLINE float step_of_row(const Packed *p, Index row) {
    if (is_plain(p)) return p->scales[row];
    const Index blocks = quotient(p->columns, p->block);
    Vector most = SPLAT(1e-30f);
    ALONG(i, blocks) most = MAX(most, load(p->scales + row * blocks + i, left));
    return max_lane(most) * (1 << (p->bits - 1)) / FINE;
}

/* Adding 1.5 * 2^23 leaves the nearest whole number in the lowest bits. */
INLINE Bits rounded_bits(Vector x) { return (Bits)(x + 0x1.8p23f); }
INLINE Vector as_floats(Integers x) { return __builtin_convertvector(x, Vector); }

/* A byte or two of codes to a lane. The plain loop compiles to one instruction, and a cast to several. */
#define WIDENED(from) ({ Integers wide; for (int lane = 0; lane < LANES; lane++) wide[lane] = (from)[lane]; wide; })

INLINE void unpack_row(const Packed *p, Index row, Range columns, float step, Short *to) {
    const int8_t *codes = (const int8_t *)p->codes + (row * p->columns + columns.start) * p->bits / 8;
    if (is_plain(p)) {
        for (Index i = 0; i < length(columns); i += UNIT)
            INDEPENDENT for (int j = 0; j < UNIT; j++) to[i + j] = codes[i + j];
        return;
    }
    const float *scale = p->scales + quotient(row * p->columns + columns.start, p->block), inverse = 1 / step;
    for (Index i = 0, within = rest_of(columns.start, p->block); i < length(columns); i += 2 * LANES, within += 2 * LANES) {
        if (within == p->block) scale++, within = 0;
        Integers pairs;
        if (p->bits == 4) pairs = WIDENED(codes + i / 2);
        else for (int lane = 0; lane < LANES; lane++) pairs[lane] = codes[i + 2 * lane + 1] * 256 + (uint8_t)codes[i + 2 * lane];
        const int spare = 32 - p->bits;
        const Vector first = as_floats((Integers)((Bits)pairs << spare) >> spare), second = as_floats(pairs >> p->bits);
        const float factor = *scale * inverse;
        AT(to + i) = (Vector)((rounded_bits(first * factor) & 0xffff) | rounded_bits(second * factor) << 16);
    }
}

/* Rows are short and far apart, so the processor does not see them coming. */
INLINE void ask_for_row(const Packed *p, Index row, Range columns) {
    const uintptr_t first = (uintptr_t)p->codes + (row * p->columns + columns.start) * p->bits / 8;
    for (Index i = 0; i < length(columns) * p->bits / 8 + 63; i += 64) __builtin_prefetch((const void *)(first + i));
}

/* Brings that share of a block into the second-level cache, while the one ahead is multiplied. */
INLINE void ask_for_block(const Packed *p, Range inner, Range columns, Range part, Index parts) {
    const Range down = p->transposes ? columns : inner, across = p->transposes ? inner : columns;
    const Index bytes = length(across) * p->bits / 8 + 63;
    for (Index row = length(down) * part.start / parts; row < length(down) * part.stop / parts; row++) {
        const uintptr_t first = (uintptr_t)p->codes + ((down.start + row) * p->columns + across.start) * p->bits / 8;
        for (Index i = 0; i < bytes; i += 64) __builtin_prefetch((const void *)(first + i), 0, 2);
    }
}

/* `x * factors` as codes whose sum of products with any weights fits 32 bits. Returns their step. */
INLINE float to_codes(const Packed *p, const float *x, const float *factors, Index count, Short *to) {
#define VALUE (factors ? load(x + i, left) * load(factors + i, left) : load(x + i, left))
    Vector most = SPLAT(1e-30f), sum = SPLAT(0);
    ALONG(i, count) most = MAX(most, ABS(VALUE)), sum += ABS(VALUE);
    const float fitting = max_lane(most) / 32767, safe = sum_lanes(sum) * ((is_plain(p) ? 128 : FINE) / 2e9f);
    const float step = fitting > safe ? fitting : safe, inverse = 1 / step; /* NaN stays NaN */
    ALONG(i, count) *(Halves *)(to + i) = __builtin_convertvector((Integers)rounded_bits(VALUE * inverse), Halves);
    return step;
#undef VALUE
}

/* The panels of `w.T`. `steps` are those of `columns`. */
static Panels unpack_across(const Packed *p, Range inner, Range columns, const float *steps, float *room) {
    const Index pairs = length(inner) / 2, width = panel_width(length(columns));
    float rows[LANES * PACKED_DEPTH / 2];
    IN_PIECES(panel, columns, width) IN_PIECES(some, panel, LANES) {
        for (Index i = 0, row = some.start; i < LANES; i++, row++) {
            ask_for_row(p, row + 8, inner);
            if (row < some.stop) unpack_row(p, row, inner, steps[row - columns.start], (Short *)(rows + i * pairs));
            else clear_run(rows + i * pairs, pairs);
        }
        float *to = room + (panel.start - columns.start) * pairs + some.start - panel.start;
        copy_matrix((Matrix){rows, 1, pairs}, pairs, LANES, to, round_up(length(panel), LANES));
    }
    return (Panels){room, pairs, length(columns), width};
}

/* The panels of `w`, where a cell has the codes of two rows. `steps` are those of `inner`. */
static Panels unpack_down(const Packed *p, Range inner, Range columns, const float *steps, float *room) {
    const Index pairs = divide_up(length(inner), 2), width = panel_width(length(columns));
    for (Index k = 0; k < pairs; k++) {
        uint16_t __attribute__((may_alias)) both[2][PACKED_COLUMNS];
        for (Index i = 0, row = inner.start + 2 * k; i < 2; i++, row++) {
            ask_for_row(p, row + 16, columns);
            if (row < inner.stop) unpack_row(p, row, columns, steps[row - inner.start], (Short *)both[i]);
            else memset(both[i], 0, sizeof both[i]);
        }
        IN_PIECES(panel, ((Range){0, length(columns)}), width) ALONG(i, length(panel)) {
            const Integers first = WIDENED(both[0] + panel.start + i), second = WIDENED(both[1] + panel.start + i);
            AT(room + panel.start * pairs + k * length(panel) + i) = (Vector)((Bits)first | (Bits)second << 16);
        }
    }
    return (Panels){room, pairs, length(columns), width};
}

static void multiply_as_pairs(const Packed *p, const Product *whole, Range mine, Share share) {
    const Index depth = piece(whole->k, PACKED_DEPTH, UNIT), row = depth / 2 | LINE;
    float *codes = take(&share, PACKED_ROWS * (PACKED_DEPTH / 2 + LINE)), *room = take(&share, PACKED_COLUMNS * PACKED_DEPTH / 2);
    float of_rows[PACKED_ROWS], of_columns[PACKED_COLUMNS], of_inner[PACKED_DEPTH];
    IN_PIECES(rows, ((Range){0, p->m}), piece(p->m, PACKED_ROWS, 1)) IN_PIECES(inner, ((Range){0, whole->k}), depth) {
        for (Index k = 0; !p->transposes && k < length(inner); k++) of_inner[k] = step_of_row(p, inner.start + k);
        for (Index r = 0; r < length(rows); r++) {
            const float *x = p->x + (rows.start + r) * whole->k + inner.start;
            Short *to = (Short *)(codes + r * row);
            of_rows[r] = p->transposes ? to_codes(p, x, NULL, length(inner), to) : to_codes(p, x, of_inner, length(inner), to);
        }
        IN_PIECES(some, mine, PACKED_COLUMNS) {
            for (Index i = 0; i < length(some); i++) of_columns[i] = p->transposes ? step_of_row(p, some.start + i) : 1;
            Panels b = p->transposes ? unpack_across(p, inner, some, of_columns, room) : unpack_down(p, inner, some, of_inner, room);
            Target t = block_target(whole, inner, some.start);
            const int wraps = some.stop == mine.stop;
            const Index start = wraps ? mine.start : some.stop;
            const Range next = {start, smaller(start + PACKED_COLUMNS, mine.stop)};
            const Range next_inner = wraps ? (Range){inner.stop, smaller(inner.stop + depth, whole->k)} : inner;
            IN_PIECES(part, ((Range){0, length(rows)}), ROWS) IN_PIECES(panel, ((Range){0, length(some)}), b.width) {
                const Index done = part.start * length(some) + length(part) * panel.start;
                const Range cells = {done, done + length(part) * length(panel)};
                if (length(next_inner)) ask_for_block(p, next_inner, next, cells, length(rows) * length(some));
                Panels one = {b.data + panel.start * b.depth, b.depth, length(panel), b.width};
                one.scales = of_columns + panel.start, one.steps = of_rows + part.start;
                t.channel = some.start + panel.start, t.cell = (rows.start + part.start) * t.row + t.channel;
                multiply_panels(length(part), (Matrix){codes + part.start * row, row, 1}, &one, &t);
            }
        }
    }
}

/* For a token or two, panels would take longer to make than to use. */
static void few_rows_times_packed(const Packed *p, const Product *whole, Range mine) {
    float x[FEW_ROWS][PACKED_DEPTH / 2], w[PACKED_DEPTH / 2], steps[FEW_ROWS], sums[FEW_ROWS][PACKED_DEPTH];
    IN_PIECES(some, mine, PACKED_DEPTH) IN_PIECES(inner, ((Range){0, whole->k}), piece(whole->k, PACKED_DEPTH, UNIT)) {
        for (Index r = 0; r < p->m; r++) steps[r] = to_codes(p, p->x + r * whole->k + inner.start, NULL, length(inner), (Short *)x[r]);
        for (Index n = some.start; n < some.stop; n++) {
            const float step = step_of_row(p, n);
            ask_for_row(p, n + 4, inner);
            unpack_row(p, n, inner, step, (Short *)w);
            for (Index r = 0; r < p->m; r++) {
                Integers sum = {0};
                ALONG(i, length(inner) / 2) sum = add_pair_products(PAIRS, AT(x[r] + i), AT(w + i), sum);
                sums[r][n - some.start] = sum_lanes(as_floats(sum)) * step * steps[r];
            }
        }
        const Target t = block_target(whole, inner, 0);
        for (Index r = 0; r < p->m; r++) finish_row(sums[r], length(some), &t, r, some.start);
    }
}

/* Where integers are no faster, the ordinary product fetches the weights as floats. */
static void fetch_packed(const Factor *factor, Range rows, Range columns, float *to, Index to_row) {
    const Packed *p = factor->source;
    const Range across = p->transposes ? rows : columns, down = p->transposes ? columns : rows;
    const Range whole = {across.start / UNIT * UNIT, round_up(across.stop, UNIT)};
    Short codes[DEPTH + 2 * UNIT];
    float values[LANES][DEPTH];
    IN_PIECES(some, down, LANES) {
        for (Index row = some.start; row < some.stop; row++) {
            const float step = step_of_row(p, row);
            float *own = p->transposes ? values[row - some.start] : to + (row - down.start) * to_row;
            unpack_row(p, row, whole, step, codes);
            for (Index i = 0; i < length(across); i++) own[i] = step * codes[across.start - whole.start + i];
        }
        if (p->transposes) copy_matrix((Matrix){*values, 1, DEPTH}, length(across), length(some), to + some.start - down.start, to_row);
    }
}

static void multiply_packed(const void *job, Share share) {
    const Packed *p = job;
    const Index n = p->transposes ? p->rows : p->columns, k = p->transposes ? p->columns : p->rows;
    const Product whole = {p->m, n, k, {{p->x, k, 1}}, {.fetch = fetch_packed, .source = p}, {p->y, .row = n, .finish = p->finish}};
    const Range mine = my_range(share, n, UNIT);
    if (!length(mine)) return;
    if (p->transposes && p->m <= FEW_ROWS) few_rows_times_packed(p, &whole, mine);
    else if (MULTIPLIES_PAIRS) multiply_as_pairs(p, &whole, mine, share);
    else multiply_in_blocks(&whole, (Range){0, p->m}, mine, share.scratch);
}
