/* 3x3 convolution of stride 1 and its gradients by Winograd's F(4x4, 3x3); see winograd_transforms.h.
 * The output is cut into 4x4 tiles. After the transforms, each of the 36 points is one matrix product
 * over the channels.
 *
 * Transformed filters are four times as large as the filters, so they are recomputed in cache for each
 * block of tiles, unless all of them fit there.
 *
 * A Chunk is one thread's part of a kernel call. Panels are a product's right operand, copied
 * into strips of a few columns for the microkernel. */

/* One matrix per Winograd point, `step` floats apart. The step is an odd number of cache lines, so that
 * the matrices do not evict each other. */
typedef struct {
    float *data;
    Index row_stride, step;
} Planes;

/* Allocates planes from the scratch. */
INLINE Planes take_planes(Chunk *chunk, Index rows, Index row_stride) {
    const Index step = round_up(rows * row_stride, CACHE_LINE) | CACHE_LINE;
    return (Planes){take_scratch(chunk, WINOGRAD_POINTS * step), row_stride, step};
}

/* Allocates planes that are each one packed panel. */
INLINE Planes take_panel_planes(Chunk *chunk, Index rows, Range columns) {
    return take_planes(chunk, rows, round_up(length(columns), LANES));
}

INLINE Index tile_count(const WindowParams *conv) {
    return conv->n * ceil_div(conv->oh, 4) * ceil_div(conv->ow, 4);
}

/* The top left output pixel of a tile. */
typedef struct {
    Index image, y, x;
} Corner;

INLINE Corner tile_corner(const WindowParams *conv, Index tile) {
    const uint32_t tiles_per_row = ceil_div(conv->ow, 4);
    const uint32_t tiles_per_column = ceil_div(conv->oh, 4);
    const uint32_t tile_row = (uint32_t)tile / tiles_per_row;
    return (Corner){tile_row / tiles_per_column, tile_row % tiles_per_column * 4,
                    (uint32_t)tile % tiles_per_row * 4};
}

/* Fills `pixels` with the addresses of a `side` x `side` square of an image (h, w, c). Pixels outside
 * the image point to `zeros`. */
INLINE void locate_pixels(const int side, const float *image, Index h, Index w, Index c, Index top,
                          Index left, const float *zeros, const float *pixels[6][6]) {
    UNROLL for (int i = 0; i < side; i++) {
        const Index columns = (size_t)(top + i) < (size_t)h ? w : 0;
        const Index first = ((top + i) * w + left) * c;
        UNROLL for (int j = 0; j < side; j++) {
            pixels[i][j] = (size_t)(left + j) < (size_t)columns ? image + first + j * c : zeros;
        }
    }
}

INLINE float *take_zeros(Chunk *chunk, Index count) {
    float *zeros = take_scratch(chunk, count);
    zero_floats(zeros, count);
    return zeros;
}

/* Loads one vector of a pixel's channels, and optionally prefetches the same vector of the next tile. */
INLINE Vector read_pixel(const float *pixel, Index remaining, int prefetch, Index channels) {
    if (prefetch) __builtin_prefetch(pixel + 4 * channels, 0, 2);
    return load(pixel, remaining);
}

/* Transforms the 6x6 input squares of `tiles` into planes of (tile, channel). */
NOINLINE void transform_input_tiles(const WindowParams *conv, Range tiles, Range channels, Planes dst,
                                    const float *zeros) {
    const Index pixel_stride = conv->c;
    for (Index t = 0; t < length(tiles); t++) {
        const Corner corner = tile_corner(conv, tiles.start + t);
        const float *d[6][6];
        const float *image = conv->x + corner.image * conv->h * conv->w * pixel_stride + channels.start;
        locate_pixels(6, image, conv->h, conv->w, pixel_stride, corner.y - conv->pad_top,
                      corner.x - conv->pad_left, zeros, d);
        FOR_EACH_VECTOR(c, length(channels)) {
            TO_WINOGRAD(input_transform, 6,
                        read_pixel(d[i][j] + c, remaining, i > 1 && j > 1, pixel_stride), dst,
                        t * dst.row_stride + c);
        }
    }
}

/* The nine taps, `step` floats apart, each a matrix from input channels to output channels. */
typedef struct {
    Matrix first;
    Index step;
} Filters;

/* Transforms a block of the filters into planes of (input channel, output channel). */
NOINLINE void transform_filters(Filters filters, Range inner, Range columns, Planes dst) {
    float taps[9][CACHE_LINE * NR] __attribute__((aligned(64)));
    FOR_EACH_BLOCK(rows, inner, CACHE_LINE) {
        for (int tap = 0; tap < 9; tap++) {
            const Operand matrix = {{filters.first.data + tap * filters.step, filters.first.row_stride,
                                     filters.first.column_stride}};
            pack_panels(&matrix, rows, columns, dst.row_stride, taps[tap]);
        }
        for (Index k = 0, offset = (rows.start - inner.start) * dst.row_stride; k < length(rows); k++) {
            FOR_EACH_VECTOR(n, length(columns)) {
                /* Over the whole loop, this prefetches every cache line of the next rows. */
                const Matrix next = submatrix(filters.first, rows.stop, columns.start);
                const float *line = filters.first.row_stride == 1
                                        ? submatrix(next, 0, n / CACHE_LINE * CACHE_LINE + k).data
                                        : submatrix(next, k, n).data;
                UNROLL for (int tap = 0; tap < 9; tap++) {
                    __builtin_prefetch(line + tap * filters.step, 0, 2);
                }
                TO_WINOGRAD(filter_transform, 3, VECTOR_AT(taps[3 * i + j] + k * dst.row_stride + n), dst,
                            offset + k * dst.row_stride + n);
            }
        }
    }
}

/* Zeroes outputs below 2^-19 of the tile's largest. Where a window sees only zeros, rounding leaves
 * noise from the tile's other outputs, and a ReLU whose input is exactly 0 would pass gradients at
 * random. */
INLINE void flush_rounding_noise(Vector y[4][4]) {
    Vector largest = SPLAT(0);
    UNROLL for (int i = 0; i < 16; i++) largest = MAX(largest, ABS(y[i / 4][i % 4]));
    const Vector threshold = largest * 0x1p-19f;
    UNROLL for (int i = 0; i < 16; i++) {
        y[i / 4][i % 4] = KEEP_WHERE(~(ABS(y[i / 4][i % 4]) < threshold), y[i / 4][i % 4]);
    }
}

/* Transforms the products back to 4x4 tiles, applies the epilogue and stores them. */
NOINLINE void store_output_tiles(const WindowParams *conv, Range tiles, Range columns, Planes sums) {
    Output target = {conv->y, .channel = columns.start, .row_stride = conv->o, .epilogue = conv->epilogue,
                     .prefetch_offset = 4 * conv->o};
    for (Index t = 0; t < length(tiles); t++) {
        const Corner corner = tile_corner(conv, tiles.start + t);
        const Index height = min_index(4, conv->oh - corner.y);
        const Index width = min_index(4, conv->ow - corner.x);
        target.offset =
            ((corner.image * conv->oh + corner.y) * conv->ow + corner.x) * conv->o + columns.start;
        FOR_EACH_VECTOR(n, length(columns)) {
            Vector y[4][4];
            FROM_WINOGRAD(output_transform, 4, sums, t * sums.row_stride + n, y[i][j]);
            if (conv->epilogue.low == 0 && !conv->epilogue.gate) flush_rounding_noise(y);
            for (Index i = 0; i < height; i++) {
                Vector line[4][NR_VECTORS] = {{y[i][0]}, {y[i][1]}, {y[i][2]}, {y[i][3]}};
                if (width == 4) {
                    store_tile(4, 1, line, &target, i * conv->ow, n, remaining);
                } else {
                    for (Index j = 0; j < width; j++) {
                        store_vector(y[i][j], &target, i * conv->ow + j, n, remaining);
                    }
                }
            }
        }
    }
}

/* Computes the 36 products, each of `rows` rows of `a` and one panel of `b`. */
INLINE void multiply_planes(Index rows, Matrix a, Index a_step, Planes b, Index depth, Planes out,
                            int accumulate) {
    for (int p = 0; p < WINOGRAD_POINTS; p++, a.data += a_step) {
        const Panels panel = {b.data + p * b.step, depth, b.row_stride, b.row_stride};
        multiply_in_scratch(rows, a, panel, out.data + p * out.step, out.row_stride, accumulate);
    }
}

/* Computes the chunk's part of a convolution. Threads split the tiles if there are enough, and otherwise
 * the output channels. */
static void convolve_tiles(const WindowParams *conv, Filters filters, Chunk chunk) {
    Range tiles = {0, tile_count(conv)};
    Range columns = {0, conv->o};
    Range channels = {0, conv->c};
    if (tiles.stop >= min_index(MAX_TILES, conv->o / 4) * chunk.num_chunks) {
        tiles = chunk_range(chunk, tiles.stop, 1);
    } else {
        columns = chunk_range(chunk, conv->o, CACHE_LINE);
    }
    if (!length(tiles) || !length(columns)) return;

    /* The depth decides the order of the sums, so it must not depend on the chunk. */
    const Index depth =
        conv->c <= 3 * WINOGRAD_DEPTH / 2 ? conv->c : even_block_size(conv->c, WINOGRAD_DEPTH, CACHE_LINE);
    const Index width = panel_width(length(columns));
    const Index filter_floats =
        WINOGRAD_POINTS * (conv->c + 2 * CACHE_LINE) * round_up(length(columns), width);
    const int cache_filters =
        length(tiles) > MAX_TILES && conv->c <= 4 * WINOGRAD_DEPTH && filter_floats <= MAX_CACHED_FILTERS;
    const Index block_size = even_block_size(length(tiles), cache_filters ? 24 : MAX_TILES, MR);
    const float *zeros = take_zeros(&chunk, conv->c);
    const Planes image = take_planes(&chunk, block_size, round_up(conv->c, CACHE_LINE) | CACHE_LINE);
    const Planes sums = take_planes(&chunk, block_size, width);
    FOR_EACH_BLOCK(block, tiles, block_size) {
        transform_input_tiles(conv, block, channels, image, zeros);
        Chunk block_scratch = chunk;
        FOR_EACH_BLOCK(panel, columns, width) {
            FOR_EACH_BLOCK(inner, channels, depth) {
                if (!cache_filters) block_scratch = chunk;
                const Planes weights = take_panel_planes(&block_scratch, length(inner), panel);
                if (!cache_filters || block.start == tiles.start) {
                    transform_filters(filters, inner, panel, weights);
                }
                multiply_planes(length(block), (Matrix){image.data + inner.start, image.row_stride, 1},
                                image.step, weights, length(inner), sums, inner.start > 0);
            }
            store_output_tiles(conv, block, panel, sums);
        }
    }
}

/* Kernel: the forward convolution. */
static void winograd(const void *params, Chunk chunk) {
    const WindowParams *conv = params;
    convolve_tiles(conv, (Filters){{conv->filter, 1, 9 * conv->c}, conv->c}, chunk);
}

/* Transforms the 4x4 tiles of `dy` into planes of (tile, output channel). */
NOINLINE void transform_dy_tiles(const WindowParams *conv, Range tiles, Range channels, Planes dst,
                                 const float *zeros) {
    const Index pixel_stride = conv->o;
    for (Index t = 0; t < length(tiles); t++) {
        const Corner corner = tile_corner(conv, tiles.start + t);
        const float *dy[6][6];
        const float *image = conv->dy + corner.image * conv->oh * conv->ow * pixel_stride + channels.start;
        locate_pixels(4, image, conv->oh, conv->ow, pixel_stride, corner.y, corner.x, zeros, dy);
        FOR_EACH_VECTOR(o, length(channels)) {
            TO_WINOGRAD(output_gradient_transform, 4, read_pixel(dy[i][j] + o, remaining, 1, pixel_stride),
                        dst, t * dst.row_stride + o);
        }
    }
}

/* Transforms the products back to 3x3 taps, and adds them to the filter gradient `total`. */
NOINLINE void add_filter_gradient(const WindowParams *conv, Range outputs, Range inputs, Planes sums,
                                  float *total) {
    const Index tap_stride = conv->c;
    for (Index o = 0; o < length(outputs); o++) {
        FOR_EACH_VECTOR(c, length(inputs)) {
            Vector taps[9];
            FROM_WINOGRAD(filter_gradient_transform, 3, sums, o * sums.row_stride + c, taps[3 * i + j]);
            float *dw = total + (outputs.start + o) * 9 * tap_stride + inputs.start + c;
            UNROLL for (int tap = 0; tap < 9; tap++, dw += tap_stride) {
                __builtin_prefetch(dw + 2 * MR * 9 * tap_stride, 1, 2);
                store(dw, load(dw, remaining) + taps[tap], remaining);
            }
        }
    }
}

/* Adds the contribution of `tiles` to the filter gradient `total`, for the given output and input
 * channels. */
static void winograd_weight_gradient(const WindowParams *conv, Range tiles, Range outputs, Range inputs,
                                     float *total, Chunk chunk) {
    if (!length(tiles) || !length(outputs) || !length(inputs)) return;
    const Index block_size = even_block_size(length(tiles), MAX_TILES, 1);
    const Index width = panel_width(length(inputs));
    const Index group_size = even_block_size(length(outputs), MAX_PANEL_WIDTH, CACHE_LINE);
    const float *zeros = take_zeros(&chunk, MAX_PANEL_WIDTH);
    const Planes gradient = take_planes(&chunk, block_size, group_size);
    const Planes sums = take_planes(&chunk, 2 * MR, width);
    FOR_EACH_BLOCK(block, tiles, block_size) {
        Chunk block_scratch = chunk;
        FOR_EACH_BLOCK(panel, inputs, width) {
            transform_input_tiles(conv, block, panel, take_panel_planes(&block_scratch, block_size, panel),
                                  zeros);
        }
        FOR_EACH_BLOCK(group, outputs, group_size) {
            transform_dy_tiles(conv, block, group, gradient, zeros);
            block_scratch = chunk;
            FOR_EACH_BLOCK(panel, inputs, width) {
                const Planes image = take_panel_planes(&block_scratch, block_size, panel);
                FOR_EACH_BLOCK(rows, group, 2 * MR) {
                    const Matrix a = {gradient.data + rows.start - group.start, 1, group_size};
                    multiply_planes(length(rows), a, gradient.step, image, length(block), sums, 0);
                    add_filter_gradient(conv, rows, panel, sums, total);
                }
            }
        }
    }
}

/* Kernel: whichever of `dbias`, `dfilter` and `dx` are wanted. `dx` is the same convolution applied to
 * `dy`, with the taps reversed and the padding mirrored. */
static void winograd_gradients(const void *params, Chunk chunk) {
    const WindowParams *conv = params;
    const WindowParams backward = {
        .n = conv->n,
        .h = conv->oh,
        .w = conv->ow,
        .c = conv->o,
        .oh = conv->h,
        .ow = conv->w,
        .o = conv->c,
        .pad_top = 2 - conv->pad_top,
        .pad_left = 2 - conv->pad_left,
        .x = conv->dy,
        .y = conv->dx,
        .epilogue = conv->epilogue,
    };
    const Chunk weight_chunk = chunk_of_half(0, conv->dx && conv->dfilter, chunk);
    const Chunk input_chunk = chunk_of_half(1, conv->dx && conv->dfilter, chunk);
    const Range tiles = {0, tile_count(conv)};
    const Range outputs = {0, conv->o};
    add_bias_gradient(conv, weight_chunk);
    if (conv->dfilter) {
        winograd_weight_gradient(conv, tiles, outputs, chunk_range(weight_chunk, conv->c, CACHE_LINE),
                                 conv->dfilter, chunk);
    }
    if (conv->dx) {
        convolve_tiles(&backward, (Filters){{conv->filter + 8 * conv->c, 9 * conv->c, 1}, -conv->c},
                       input_chunk);
    }
}

/* Kernel: `dfilter` and `dbias`, with threads splitting the tiles instead of the channels. */
static void winograd_weight_gradient_by_tiles(const void *params, Chunk chunk) {
    const WindowParams *conv = params;
    winograd_weight_gradient(conv, chunk_range(chunk, tile_count(conv), 1), (Range){0, conv->o},
                             (Range){0, conv->c}, chunk.sums[0], chunk);
    if (conv->dbias) {
        add_column_sums(chunk.sums[1], conv->dy, conv->o, chunk_range(chunk, output_pixels(conv), 8),
                        (Range){0, conv->o});
    }
}
