/* Image augmentation: a crop, a bilinear resize and a change of colour in one pass. augment.py defines it.
 * A Quad holds one pixel, of up to four channels. */

/* Where an output pixel lies between two input pixels, along one axis. */
typedef struct {
    int32_t lower, upper; /* both are -1 beyond the image's edges */
    float weight;         /* of the upper one */
} Neighbours;

INLINE Neighbours find_neighbours(double start, double stop, Index size, Index index, Index count) {
    const double centre = start + (stop - start) * (index + 0.5) / count;
    if (!(centre >= 0 && centre <= 1)) return (Neighbours){-1, -1, 0};
    const double position = fmin(fmax(centre * size - 0.5, 0), size - 1);
    const int32_t lower = position;
    return (Neighbours){lower, min_index(lower + 1, size - 1), position - lower};
}

INLINE Quad load_pixel(const float *src) {
    Quad pixel;
    memcpy(&pixel, src, sizeof pixel);
    return pixel;
}

/* Kernel: interpolates each output row first between two input rows, and then along the row. */
static void augment_image(const void *params, Chunk chunk) {
    const AugmentParams args = *(const AugmentParams *)params;
    const Index channels = args.channels;
    const Index line_size = args.width * channels;
    /* Pixels are moved as whole Quads, so both rows end in padding. */
    float *line = take_scratch(&chunk, line_size + 4);
    float *result = take_scratch(&chunk, args.out_width * channels + 4);
    Neighbours *columns = (Neighbours *)chunk.scratch;
    Quad colour[5] = {{0}};
    for (Index c = 0; c <= channels; c++) {
        memcpy(&colour[c == channels ? 4 : c], args.colour + c * channels, channels * sizeof(float));
    }
    zero_floats(line + line_size, 4);
    for (Index x = 0; x < args.out_width; x++) {
        columns[x] = find_neighbours(args.left, args.right, args.width, x, args.out_width);
    }
    const Range rows = chunk_range(chunk, args.out_height, 1);
    for (Index y = rows.start; y < rows.stop; y++) {
        const Neighbours row = find_neighbours(args.top, args.bottom, args.height, y, args.out_height);
        const uint8_t *above = args.image + max_index(row.lower, 0) * line_size;
        const uint8_t *below = args.image + max_index(row.upper, 0) * line_size;
        INDEPENDENT for (Index i = 0; i < line_size; i++) {
            line[i] = above[i] + row.weight * (below[i] - above[i]);
        }
        for (Index x = 0; x < args.out_width; x++) {
            Quad pixel = args.fill - (Quad){0};
            if (row.lower >= 0 && columns[x].lower >= 0) {
                const Quad left = load_pixel(line + columns[x].lower * channels);
                const Quad right = load_pixel(line + columns[x].upper * channels);
                const Quad mix = left + columns[x].weight * (right - left);
                pixel = colour[4];
                UNROLL for (int c = 0; c < 4; c++) pixel += mix[c] * colour[c];
            }
            memcpy(result + x * channels, &pixel, sizeof pixel);
        }
        float *out = args.out + y * args.out_width * channels;
        FOR_EACH_VECTOR(i, args.out_width * channels) {
            store(out + i, MIN(SPLAT(255), MAX(SPLAT(0), load(result + i, remaining))), remaining);
        }
    }
}
