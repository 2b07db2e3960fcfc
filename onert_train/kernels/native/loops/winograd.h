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

INLINE Index tile_count(const Sliding *s) { return s->n * divide_up(s->oh, 4) * divide_up(s->ow, 4); }

typedef struct {
    Index image, top, left; /* of its results */
} Corner;

INLINE Corner corner_of(const Sliding *s, Index tile) {
    const uint32_t across = divide_up(s->ow, 4), down = divide_up(s->oh, 4), line = (uint32_t)tile / across;
    return (Corner){line / down, line % down * 4, (uint32_t)tile % across * 4};
}

/* Where the pixels of a square of an image (h, w, c) start. Those outside it are `zeros`. */
INLINE void find_square(const int side, const float *image, Index h, Index w, Index c, Index top, Index left,
                        const float *zeros, const float *pixels[6][6]) {
    UNROLL for (int i = 0; i < side; i++) {
        const Index columns = (size_t)(top + i) < (size_t)h ? w : 0, first = ((top + i) * w + left) * c;
        UNROLL for (int j = 0; j < side; j++) pixels[i][j] = (size_t)(left + j) < (size_t)columns ? image + first + j * c : zeros;
    }
}

INLINE float *take_zeros(Share *share, Index count) {
    float *zeros = take(share, count);
    return clear_run(zeros, count), zeros;
}

/* One vector of a pixel's channels. If `is_new`, it asks for the same of the next tile. */
INLINE Vector read_pixel(const float *pixel, Index left, int is_new, Index channels) {
    if (is_new) __builtin_prefetch(pixel + 4 * channels, 0, 2);
    return load(pixel, left);
}

APART void transform_image(const Sliding *s, Range tiles, Range channels, Planes to, const float *zeros) {
    const Index row = s->c;
    for (Index t = 0; t < length(tiles); t++) {
        const Corner at = corner_of(s, tiles.start + t);
        const float *d[6][6], *image = s->x + at.image * s->h * s->w * row + channels.start;
        find_square(6, image, s->h, s->w, row, at.top - s->top, at.left - s->left, zeros, d);
        ALONG(c, length(channels))
            TRANSFORM(from_image, 6, read_pixel(d[i][j] + c, left, i > 1 && j > 1, row), to, t * to.row + c);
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
            ALONG(n, length(columns)) {
                /* Over this loop, these are all cache lines of the next rows. */
                const Matrix next = from(f.first, rows.stop, columns.start);
                const float *line = f.first.row == 1 ? from(next, 0, n / LINE * LINE + k).data : from(next, k, n).data;
                UNROLL for (int tap = 0; tap < 9; tap++) __builtin_prefetch(line + tap * f.step, 0, 2);
                TRANSFORM(from_filter, 3, AT(taps[3 * i + j] + k * to.row + n), to, done + k * to.row + n);
            }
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
    Target target = {s->y, .channel = columns.start, .row = s->o, .finish = s->finish, .ahead = 4 * s->o};
    for (Index t = 0; t < length(tiles); t++) {
        const Corner at = corner_of(s, tiles.start + t);
        const Index height = smaller(4, s->oh - at.top), width = smaller(4, s->ow - at.left);
        target.cell = ((at.image * s->oh + at.top) * s->ow + at.left) * s->o + columns.start;
        ALONG(n, length(columns)) {
            Vector y[4][4];
            TRANSFORM_BACK(to_results, 4, sums, t * sums.row + n, y[i][j]);
            if (s->finish.low == 0 && !s->finish.gate) clear_traces(y);
            for (Index i = 0; i < height; i++) {
                Vector line[4][VECTORS] = {{y[i][0]}, {y[i][1]}, {y[i][2]}, {y[i][3]}};
                if (width == 4) finish_block(4, 1, line, &target, i * s->ow, n, left);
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

    /* The depth decides the order of the sums, so it must not follow the share. */
    const Index depth = s->c <= 3 * WINOGRAD_DEPTH / 2 ? s->c : piece(s->c, WINOGRAD_DEPTH, LINE);
    const Index width = panel_width(length(columns)), all = POSITIONS * (s->c + 2 * LINE) * round_up(length(columns), width);
    const int keeps = length(tiles) > MOST_TILES && s->c <= 4 * WINOGRAD_DEPTH && all <= KEPT_FILTERS;
    const Index count = piece(length(tiles), keeps ? 24 : MOST_TILES, ROWS);
    const float *zeros = take_zeros(&share, s->c);
    const Planes image = take_planes(&share, count, round_up(s->c, LINE) | LINE), sums = take_planes(&share, count, width);
    IN_PIECES(block, tiles, count) {
        transform_image(s, block, channels, image, zeros);
        Share room = share;
        IN_PIECES(panel, columns, width) {
            IN_PIECES(inner, channels, depth) {
                if (!keeps) room = share;
                const Planes weights = take_panel(&room, length(inner), panel);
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

APART void transform_gradient(const Sliding *s, Range tiles, Range channels, Planes to, const float *zeros) {
    const Index row = s->o;
    for (Index t = 0; t < length(tiles); t++) {
        const Corner at = corner_of(s, tiles.start + t);
        const float *dy[6][6], *image = s->dy + at.image * s->oh * s->ow * row + channels.start;
        find_square(4, image, s->oh, s->ow, row, at.top, at.left, zeros, dy);
        ALONG(o, length(channels)) TRANSFORM(from_results, 4, read_pixel(dy[i][j] + o, left, 1, row), to, t * to.row + o);
    }
}

APART void add_to_filters(const Sliding *s, Range outputs, Range inputs, Planes sums, float *total) {
    const Index row = s->c;
    for (Index o = 0; o < length(outputs); o++)
        ALONG(c, length(inputs)) {
            Vector taps[9];
            TRANSFORM_BACK(to_filter, 3, sums, o * sums.row + c, taps[3 * i + j]);
            float *dw = total + (outputs.start + o) * 9 * row + inputs.start + c;
            UNROLL for (int tap = 0; tap < 9; tap++, dw += row) {
                __builtin_prefetch(dw + 2 * ROWS * 9 * row, 1, 2);
                store(dw, load(dw, left) + taps[tap], left);
            }
        }
}

static void sum_over_tiles(const Sliding *s, Range tiles, Range outputs, Range inputs, float *total, Share share) {
    if (!length(tiles) || !length(outputs) || !length(inputs)) return;
    const Index count = piece(length(tiles), MOST_TILES, 1), width = panel_width(length(inputs));
    const Index abreast = piece(length(outputs), WIDEST_PANEL, LINE);
    const float *zeros = take_zeros(&share, WIDEST_PANEL);
    const Planes gradient = take_planes(&share, count, abreast), sums = take_planes(&share, 2 * ROWS, width);
    IN_PIECES(block, tiles, count) {
        Share room = share;
        IN_PIECES(panel, inputs, width) transform_image(s, block, panel, take_panel(&room, count, panel), zeros);
        IN_PIECES(group, outputs, abreast) {
            transform_gradient(s, block, group, gradient, zeros);
            room = share;
            IN_PIECES(panel, inputs, width) {
                const Planes image = take_panel(&room, count, panel);
                IN_PIECES(rows, group, 2 * ROWS) {
                    const Matrix a = {gradient.data + rows.start - group.start, 1, abreast};
                    multiply_planes(length(rows), a, gradient.step, image, length(block), sums, 0);
                    add_to_filters(s, rows, panel, sums, total);
                }
            }
        }
    }
}

/* The input's is the same convolution from the results back, with the taps reversed and the padding
 * mirrored. */
static void winograd_gradients(const void *job, Share share) {
    const Sliding *s = job;
    const Sliding back = {s->n, s->oh, s->ow, s->o, s->h, s->w, s->c, .top = 2 - s->top,
                          .left = 2 - s->left, .x = s->dy, .y = s->dx, .finish = s->finish};
    const Share of_weights = part_in(0, s->dx && s->dfilter, share), of_input = part_in(1, s->dx && s->dfilter, share);
    const Range tiles = {0, tile_count(s)}, outputs = {0, s->o};
    add_to_bias(s, of_weights);
    if (s->dfilter) sum_over_tiles(s, tiles, outputs, my_range(of_weights, s->c, LINE), s->dfilter, share);
    if (s->dx) convolve_tiles(&back, (Filters){{s->filter + 8 * s->c, 9 * s->c, 1}, -s->c}, of_input);
}

static void winograd_weight_gradient_by_tiles(const void *job, Share share) {
    const Sliding *s = job;
    sum_over_tiles(s, my_range(share, tile_count(s), 1), (Range){0, s->o}, (Range){0, s->c}, share.sums[0], share);
    if (s->dbias) add_columns_to(share.sums[1], s->dy, s->o, my_range(share, pixels(s), 8), (Range){0, s->o});
}
