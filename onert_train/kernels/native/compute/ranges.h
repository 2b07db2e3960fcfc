/* Index ranges: a thread's part of the work, loops over blocks, strided addresses and scratch allocation. */

/* The half-open interval of indices from `start` to `stop`. */
typedef struct {
    Index start, stop;
} Range;

INLINE Index length(Range range) { return range.stop - range.start; }

/* Returns the chunk's part of `count` items. Its ends are multiples of `multiple`, or `count`. */
INLINE Range chunk_range(Chunk chunk, Index count, Index multiple) {
    Index groups = ceil_div(count, multiple);
    return (Range){min_index(count, (groups * chunk.start + TOTAL_WORK / 2) / TOTAL_WORK * multiple),
                   min_index(count, (groups * chunk.stop + TOTAL_WORK / 2) / TOTAL_WORK * multiple)};
}

/* Returns a block size that splits `total` into nearly equal blocks. It is a multiple of `multiple`, and
 * at most `limit`. */
INLINE Index even_block_size(Index total, Index limit, Index multiple) {
    limit = fast_div(limit, multiple) * multiple;
    return round_up(total <= limit ? max_index(total, 1) : ceil_div(total, ceil_div(total, limit)),
                    multiple);
}

/* Loops over `range` in blocks of `size`; the last may be shorter. It declares the Range `block`. */
#define FOR_EACH_BLOCK(block, range, size) \
    for (Range block = {(range).start, min_index((range).start + (size), (range).stop)}; length(block) > 0; \
         block = (Range){block.stop, min_index(block.stop + (size), (range).stop)})

/* Returns the address of the item with that row-major `index` along `axes`. */
INLINE float *item_at(const Axes *axes, const Strided *array, Index index) {
    float *data = array->data;
    for (int axis = axes->rank - 1; index; index = fast_div(index, axes->shape[axis--])) {
        data += fast_mod(index, axes->shape[axis]) * array->strides[axis];
    }
    return data;
}

/* Allocates `count` floats from the front of the chunk's scratch (a bump allocator). To allocate
 * temporarily, pass a copy of the chunk. */
INLINE float *take_scratch(Chunk *chunk, Index count) {
    chunk->scratch += round_up(count, CACHE_LINE);
    return chunk->scratch - round_up(count, CACHE_LINE);
}
