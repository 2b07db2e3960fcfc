/* What the loops are given. They are plain C in loops/; python/ checks sizes and starts threads. */
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t Index;

static inline Index smaller(Index a, Index b) { return a < b ? a : b; }
static inline Index larger(Index a, Index b) { return a > b ? a : b; }

/* Many processors divide 32 bits several times faster than 64. */
static inline Index quotient(Index a, Index b) {
    return __builtin_constant_p(b) || (uint64_t)(a | b) >> 32 ? a / b : (Index)((uint32_t)a / (uint32_t)b);
}

static inline Index rest_of(Index a, Index b) { return a - quotient(a, b) * b; }
static inline Index divide_up(Index a, Index b) { return quotient(a + b - 1, b); }
static inline Index round_up(Index a, Index unit) { return divide_up(a, unit) * unit; }

enum { WHOLE = 1 << 16 };

/* The calling thread does one of `parts` parts: that from `start` to `stop`, of WHOLE. What a loop
 * sums over all parts goes to `sums`, which no other part adds to. */
typedef struct {
    int parts, start, stop;
    float *sums[2];
    float *scratch;
} Share;

/* See finish.py. `addend` and `gate` are laid out like the results. */
typedef struct {
    const float *bias, *addend, *gate; /* or NULL */
    float low, high, step;
} Finish;

#define PLAIN ((Finish){NULL, NULL, NULL, -INFINITY, INFINITY, 0})

enum { MOST_AXES = 10 };

typedef struct {
    int rank;
    Index count, shape[MOST_AXES];
} Axes;

/* An array along some Axes, whose items are numbers or, with `row` and `column`, matrices. */
typedef struct {
    float *data;
    Index strides[MOST_AXES], row, column; /* in floats */
} Strided;

typedef struct {
    Axes batch;
    Index m, n, k;
    Strided a, b, out;
    Finish finish;
} Products;

/* See packed.py. */
typedef struct {
    Index rows, columns, block; /* of the weights */
    const uint8_t *codes;
    const float *scales;
    int bits, transposes;
    Index m;
    const float *x;
    float *y;
    Finish finish;
} Packed;

/* The image `x` is (n, h, w, c), and the windows' results `y` are (n, oh, ow, o). */
typedef struct {
    Index n, h, w, c, oh, ow, o;
    Index kh, kw, stride_h, stride_w, dilation_h, dilation_w, top, left;
    float *x, *y, *dx, *dy, *filter, *dfilter, *dbias;
    float *panels;       /* the filter, if it is packed already */
    const float *scales; /* of the results, if the filter holds pairs of 16-bit codes */
    float step;          /* then that of the image's codes */
    Finish finish;
} Sliding;

/* A filter position as one line of results sees it: result j reads column j * step + offset. */
typedef struct {
    const float *row, *weights;
    Index offset;
    int fetches;
} Tap;

typedef struct {
    Axes axes;
    Strided a, b, out;
} Pairs;

typedef struct {
    Index rows, columns;
    float *x, *y, *dx, *dy;
    const float *scale, *offset;
    float factor, cubic, epsilon;
    int centres;
    Finish finish;
} Cells;

typedef struct {
    Index rows, columns, table_rows;
    const int64_t *picks;
    float *table, *y;
} Lookup;

typedef struct {
    Index samples, positions, classes;
    const float *logits, *factors;
    const int64_t *labels;
    const float *shares; /* of each class, in place of the labels */
    float *gradient, *figures;
    int has_ignored;
    int64_t ignored;
} Labelled;

typedef struct {
    Axes heads;
    Index queries, keys, depth, width; /* the last two of a key and of a value */
    Strided q, k, v, mask, y, dq, dk, dv;
    float factor;
} Attention;

typedef struct {
    Index outer, channels, inner;
    const float *x, *step, *least, *most;
    float *y;
} Rounding;

enum { MARKED = 64 }; /* weights that share one mark */

typedef struct {
    Index count;
    float *w, *g, *m, *v, *scale;
    const uint8_t *marks;
    double rate, gain, keep, beta1, beta2, epsilon;
} Update;

/* Floats of scratch that the loops take. Python's plan of the memory has the same figures. */
enum { WIDEST_PANEL = 48, B_BLOCK = 64 << 10, A_BLOCK = 8 << 10, QUERIES = 48 };
enum { PRODUCT_SCRATCH = B_BLOCK + 2 * A_BLOCK };
enum { PACKED_ROWS = 256, PACKED_DEPTH = 768, PACKED_SCRATCH = 176 << 10 };
enum { POSITIONS = 36, MOST_TILES = 64, WINOGRAD_DEPTH = 64, KEPT_FILTERS = 640 << 10 };

static inline Index winograd_scratch(Index channels) {
    Index tiles = POSITIONS * (MOST_TILES + 2) * (round_up(channels, WIDEST_PANEL) + 3 * WIDEST_PANEL);
    return tiles + KEPT_FILTERS + channels + WIDEST_PANEL;
}

static inline Index attention_scratch(const Attention *a) {
    Index keys = round_up(a->keys, WIDEST_PANEL) + 16;
    Index features = round_up(a->depth, WIDEST_PANEL) + round_up(a->width, WIDEST_PANEL);
    return keys * (3 * features + 2 * QUERIES) + 2 * QUERIES * features;
}

typedef void Loop(const void *job, Share share);

#define EACH_LOOP \
    LOOP(matmul) LOOP(multiply_packed) LOOP(pack_filters) LOOP(convolve) LOOP(convolve_gradients) \
    LOOP(convolve_gradients_by_rows) \
    LOOP(winograd) LOOP(winograd_gradients) \
    LOOP(winograd_weight_gradient_by_tiles) LOOP(depthwise) LOOP(depthwise_gradients) \
    LOOP(max_pool) LOOP(max_pool_gradient) LOOP(finish) LOOP(bias_gradient) \
    LOOP(copy) LOOP(add) LOOP(subtract) LOOP(multiply) LOOP(add_rows) \
    LOOP(gelu) LOOP(swish) LOOP(softmax) LOOP(softmax_gradient) LOOP(cross_entropy) \
    LOOP(normalize) LOOP(normalize_gradient) LOOP(attend) LOOP(attend_gradients) \
    LOOP(round_channels) LOOP(drain) LOOP(sum_squares) LOOP(sgd) LOOP(adam)

typedef struct {
    const char *name;
    int lanes;
    int has_integer_tile; /* without one, 16-bit products are slower than float32's */
#define LOOP(name) Loop *name;
    EACH_LOOP
#undef LOOP
} Loops;

extern int has_vnni; /* one instruction for products of pairs and their sum */
extern const Loops baseline_loops, avx2_loops, avx512_loops;
