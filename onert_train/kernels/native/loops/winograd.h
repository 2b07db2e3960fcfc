/* 3x3 convolutions of stride 1 by Winograd's tiles. Each of the 36 positions is a matrix product.
 *
 * Transformed filters are four times as large as the filters, so they are made again for each block
 * of tiles, in the cache, unless all of them fit there. */

/* 36 matrices. Odd steps between them keep their cache lines from evicting each other. */
typedef struct {
    float *data;
    Index row, step;
} Planes;

INLINE Planes take_planes(Share *share, Index rows, Index row) {
    const Index step = round_up(rows * row, LINE) | LINE;
    return (Planes){take(share, POSITIONS * step), row, step};
}

INLINE Planes take_panel(Share *share, Index rows, Range columns) {
    return take_planes(share, rows, round_up(length(columns), LANES));
}

#define POSITION(planes, cell) AT((planes).data + (6 * i + j) * (planes).step + (cell))

INLINE Index tile_count(const Sliding *s) { return s->n * divide_up(s->oh, 4) * divide_up(s->ow, 4); }

typedef struct {
    Index image, top, left; /* of its results */
} Corner;

INLINE Corner corner_of(const Sliding *s, Index tile) {
    const uint32_t across = divide_up(s->ow, 4), down = divide_up(s->oh, 4), line = (uint32_t)tile / across;
    return (Corner){line / down, line % down * 4, (uint32_t)tile % across * 4};
}

/* A square of an image (h, w, c), some channels of it. */
typedef struct {
    const float *first;
    Index row, column;
} Square;

/* One that leaves the image, or whose channels end inside a vector, is read from a padded copy. */
APART Square padded_square(const float *image, Index h, Index w, Index c, Index top, Index left, int side,
                           Index channels, float *room) {
    for (int i = 0; i < side; i++)
        for (int j = 0; j < side; j++) {
            const int is_inside = (size_t)(top + i) < (size_t)h && (size_t)(left + j) < (size_t)w;
            AT(room + (6 * i + j) * LANES) = is_inside ? load(image + ((top + i) * w + left + j) * c, channels) : SPLAT(0);
        }
    return (Square){room, 6 * LANES, LANES};
}

INLINE Square square_at(const float *image, Index h, Index w, Index c, Index top, Index left, int side,
                        Index channels, float *room) {
    if (top < 0 || left < 0 || top + side > h || left + side > w || channels < LANES)
        return padded_square(image, h, w, c, top, left, side, channels, room);
    return (Square){image + (top * w + left) * c, w * c, c};
}

#define PIXEL(square) AT((square).first + i * (square).row + j * (square).column)

APART void transform_image(const Sliding *s, Range tiles, Range channels, Planes to) {
    float room[POSITIONS * LANES] __attribute__((aligned(64)));
    for (Index t = 0; t < length(tiles); t++) {
        const Corner at = corner_of(s, tiles.start + t);
        const float *image = s->x + at.image * s->h * s->w * s->c + channels.start;
        ALONG(c, length(channels)) {
            const Square d = square_at(image + c, s->h, s->w, s->c, at.top - s->top, at.left - s->left, 6, left, room);
            TRANSFORM(from_image, 6, 6, PIXEL(d), POSITION(to, t * to.row + c));
        }
    }
}

/* The nine taps as matrices from the channels that are read to those that are written. */
typedef struct {
    Matrix first;
    Index step;
} Filters;

APART void transform_filters(Filters f, Range inner, Range columns, Planes to) {
    float taps[9][LINE * PANEL] __attribute__((aligned(64)));
    IN_PIECES(rows, inner, LINE) {
        for (int tap = 0; tap < 9; tap++) {
            const Factor matrix = {{f.first.data + tap * f.step, f.first.row, f.first.column}};
            pack(&matrix, rows, columns, to.row, taps[tap]);
        }
        for (Index k = 0, done = (rows.start - inner.start) * to.row; k < length(rows); k++)
            ALONG(n, length(columns))
                TRANSFORM(from_filter, 3, 6, AT(taps[3 * i + j] + k * to.row + n), POSITION(to, done + k * to.row + n));
    }
}

/* Where a window sees only zeros, rounding leaves a trace of the tile's other results. It is taken
 * away, or a ReLU that is exactly closed would open at random. */
INLINE void clear_traces(Vector y[4][4]) {
    Vector largest = SPLAT(0);
    UNROLL for (int i = 0; i < 16; i++) largest = MAX(largest, ABS(y[i / 4][i % 4]));
    const Vector trace = largest * 0x1p-19f;
    UNROLL for (int i = 0; i < 16; i++) y[i / 4][i % 4] = WHERE(~(ABS(y[i / 4][i % 4]) < trace), y[i / 4][i % 4]);
}

APART void write_results(const Sliding *s, Range tiles, Range columns, Planes sums) {
    Target target = {s->y, .channel = columns.start, .row = s->o, .finish = s->finish};
    for (Index t = 0; t < length(tiles); t++) {
        const Corner at = corner_of(s, tiles.start + t);
        const Index height = smaller(4, s->oh - at.top), width = smaller(4, s->ow - at.left);
        target.cell = ((at.image * s->oh + at.top) * s->ow + at.left) * s->o + columns.start;
        ALONG(n, length(columns)) {
            Vector y[4][4];
            TRANSFORM(to_results, 6, 4, POSITION(sums, t * sums.row + n), y[i][j]);
            if (s->finish.low == 0 && !s->finish.gate) clear_traces(y);
            for (Index i = 0; i < height; i++) {
                Vector line[4][VECTORS] = {{y[i][0]}, {y[i][1]}, {y[i][2]}, {y[i][3]}};
                if (width == 4 && left >= LANES) finish_block(4, 1, line, &target, i * s->ow, n, LANES);
                else for (Index j = 0; j < width; j++) finish_one(y[i][j], &target, i * s->ow + j, n, left);
            }
        }
    }
}

/* Each position's product, of `rows` rows of `a` and one panel of `b`. */
INLINE void multiply_planes(Index rows, Matrix a, Index a_step, Planes b, Index depth, Planes out, int adds) {
    for (int p = 0; p < POSITIONS; p++, a.data += a_step) {
        const Panels panel = {b.data + p * b.step, depth, b.row, b.row};
        multiply_nearby(rows, a, panel, out.data + p * out.step, out.row, adds);
    }
}

static void convolve_tiles(const Sliding *s, Filters filters, Share share) {
    Range tiles = {0, tile_count(s)}, columns = {0, s->o}, channels = {0, s->c};
    if (tiles.stop >= smaller(MOST_TILES, s->o / 4) * share.parts) tiles = my_range(share, tiles.stop, 1);
    else columns = my_range(share, s->o, LINE);
    if (!length(tiles) || !length(columns)) return;

    const Index width = panel_width(length(columns)), padded = round_up(length(columns), width);
    const int keeps = length(tiles) > MOST_TILES && POSITIONS * (s->c + 2 * LINE) * padded <= KEPT_FILTERS;
    const Index depth = keeps ? s->c : piece(s->c, WINOGRAD_DEPTH, LINE);
    const Index count = piece(length(tiles), keeps ? 24 : MOST_TILES, ROWS);
    const Planes image = take_planes(&share, count, round_up(s->c, LINE) | LINE);
    const Planes sums = take_planes(&share, count, width);
    IN_PIECES(block, tiles, count) {
        transform_image(s, block, channels, image);
        Share room = share;
        IN_PIECES(panel, columns, width) {
            if (!keeps) room = share;
            const Planes weights = take_panel(&room, depth, panel);
            IN_PIECES(inner, channels, depth) {
                if (!keeps || block.start == tiles.start) transform_filters(filters, inner, panel, weights);
                multiply_planes(length(block), (Matrix){image.data + inner.start, image.row, 1}, image.step,
                                weights, length(inner), sums, inner.start > 0);
            }
            write_results(s, block, panel, sums);
        }
    }
}

static void winograd(const void *job, Share share) {
    const Sliding *s = job;
    convolve_tiles(s, (Filters){{s->filter, 1, 9 * s->c}, s->c}, share);
}

/* The same convolution from the results back, with the taps reversed and the padding mirrored. */
static void winograd_input_gradient(const void *job, Share share) {
    const Sliding *s = job;
    const Sliding back = {s->n, s->oh, s->ow, s->o, s->h, s->w, s->c, .top = 2 - s->top,
                          .left = 2 - s->left, .x = s->dy, .y = s->dx, .finish = s->finish};
    convolve_tiles(&back, (Filters){{s->filter + 8 * s->c, 9 * s->c, 1}, -s->c}, share);
}

APART void transform_gradient(const Sliding *s, Range tiles, Range channels, Planes to) {
    float room[POSITIONS * LANES] __attribute__((aligned(64)));
    for (Index t = 0; t < length(tiles); t++) {
        const Corner at = corner_of(s, tiles.start + t);
        const float *image = s->dy + at.image * s->oh * s->ow * s->o + channels.start;
        ALONG(o, length(channels)) {
            const Square dy = square_at(image + o, s->oh, s->ow, s->o, at.top, at.left, 4, left, room);
            TRANSFORM(from_results, 4, 6, PIXEL(dy), POSITION(to, t * to.row + o));
        }
    }
}

APART void add_to_filters(const Sliding *s, Range outputs, Range inputs, Planes sums, float *total) {
    for (Index o = 0; o < length(outputs); o++)
        ALONG(c, length(inputs)) {
            Vector taps[9];
            TRANSFORM(to_filter, 6, 3, POSITION(sums, o * sums.row + c), taps[3 * i + j]);
            float *dw = total + (outputs.start + o) * 9 * s->c + inputs.start + c;
            UNROLL for (int tap = 0; tap < 9; tap++, dw += s->c) store(dw, load(dw, left) + taps[tap], left);
        }
}

static void sum_over_tiles(const Sliding *s, Range tiles, Range outputs, Range inputs, float *total, Share share) {
    if (!length(tiles) || !length(outputs) || !length(inputs)) return;
    enum { GROUP = 2 * ROWS > LANES ? (2 * ROWS % LANES ? 4 * ROWS : 2 * ROWS) : LANES };
    const Index count = piece(length(tiles), MOST_TILES, 1), width = panel_width(length(inputs));
    const Planes gradient = take_planes(&share, count, GROUP), sums = take_planes(&share, GROUP, width);
    IN_PIECES(block, tiles, count) {
        Share room = share;
        IN_PIECES(panel, inputs, width) transform_image(s, block, panel, take_panel(&room, count, panel));
        IN_PIECES(group, outputs, GROUP) {
            transform_gradient(s, block, group, gradient);
            room = share;
            IN_PIECES(panel, inputs, width) {
                multiply_planes(length(group), (Matrix){gradient.data, 1, GROUP}, gradient.step,
                                take_panel(&room, count, panel), length(block), sums, 0);
                add_to_filters(s, group, panel, sums, total);
            }
        }
    }
}

static void winograd_weight_gradient(const void *job, Share share) {
    const Sliding *s = job;
    sum_over_tiles(s, (Range){0, tile_count(s)}, (Range){0, s->o}, my_range(share, s->c, LINE), s->dfilter, share);
}

static void winograd_weight_gradient_by_tiles(const void *job, Share share) {
    const Sliding *s = job;
    sum_over_tiles(s, my_range(share, tile_count(s), 1), (Range){0, s->o}, (Range){0, s->c}, share.sums[0], share);
}
