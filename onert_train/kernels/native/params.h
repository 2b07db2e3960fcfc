/* The interface between the Python bindings and the compute kernels: one parameter struct per family of
 * kernels, their scratch sizes, and the table of kernels that each instruction set fills in.
 *
 * bindings/ checks the arrays and fills a struct, runtime/ splits the work over threads, and compute/
 * does the arithmetic in plain C. All data is float32 unless stated, and strides count floats. */
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t Index;

static inline Index min_index(Index a, Index b) { return a < b ? a : b; }
static inline Index max_index(Index a, Index b) { return a > b ? a : b; }

/* Returns a / b, in 32 bits where both fit: many processors divide 32 bits several times faster than 64. */
static inline Index fast_div(Index a, Index b) {
    return __builtin_constant_p(b) || (uint64_t)(a | b) >> 32 ? a / b : (Index)((uint32_t)a / (uint32_t)b);
}

static inline Index fast_mod(Index a, Index b) { return a - fast_div(a, b) * b; }
static inline Index ceil_div(Index a, Index b) { return fast_div(a + b - 1, b); }
static inline Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

/* The work of a kernel call is measured from 0 to TOTAL_WORK, whatever its items are. */
enum { TOTAL_WORK = 1 << 16 };

/* The fraction of a kernel call that one thread does. `chunk_range` converts it to rows, channels or
 * other items. */
typedef struct {
    int num_chunks;  /* of the whole call */
    int start, stop; /* between 0 and TOTAL_WORK */
    float *sums[2];  /* accumulators for reductions over all chunks; no other chunk writes to them */
    float *scratch;  /* this thread's temporary memory */
} Chunk;

/* Element-wise operations fused to the end of a kernel; see epilogue.py. `addend` and `gate` have the
 * layout of the output. */
typedef struct {
    const float *bias, *addend, *gate; /* each may be NULL */
    float low, high;                   /* the clamp's or the gate's bounds */
    float step;                        /* the quantization step to round to, or 0 */
} Epilogue;

#define NO_EPILOGUE ((Epilogue){NULL, NULL, NULL, -INFINITY, INFINITY, 0})

enum { MAX_AXES = 10 };

/* The axes that a kernel iterates over. `count` is the product of `shape`. */
typedef struct {
    int rank;
    Index count, shape[MAX_AXES];
} Axes;

/* An array indexed by some Axes. Its items are numbers, or matrices with the last two strides. */
typedef struct {
    float *data;
    Index strides[MAX_AXES], row_stride, column_stride;
} Strided;

/* A batch of products (m, k) @ (k, n). */
typedef struct {
    Axes batch;
    Index m, n, k;
    Strided a, b, out;
    Epilogue epilogue;
    int is_mixed; /* whether large products may round their operands to int16; see mixed_precision.h */
} MatmulParams;

/* `y = x @ w.T` if `transpose`, else `y = x @ w`, for int8 or int4 weights; see quantized_weights.py. */
typedef struct {
    Index rows, columns; /* of the weights */
    Index block_size;    /* consecutive weights that share a scale */
    const uint8_t *weights;
    const float *scales;
    int bits, transpose;
    Index m; /* rows of `x` and `y` */
    const float *x;
    float *y;
    Epilogue epilogue;
} QuantizedMatmulParams;

/* A convolution or pooling from `x` (n, h, w, c) to `y` (n, oh, ow, o), with a window of kh x kw.
 * Fields that begin with `d` are gradients, and NULL if they are not wanted. */
typedef struct {
    Index n, h, w, c, oh, ow, o;
    Index kh, kw, stride_h, stride_w, dilation_h, dilation_w, pad_top, pad_left;
    float *x, *y, *dx, *dy, *filter, *dfilter, *dbias;
    float *panels;       /* the filter as packed by `pack_filters`, or NULL */
    const float *scales; /* per output channel, if the panels hold pairs of int16; else NULL */
    float step;          /* with `scales`: the quantization step of `x` */
    int is_mixed;        /* as in MatmulParams */
    Epilogue epilogue;
} WindowParams;

/* One filter position of a depthwise convolution, for one output row: output pixel j reads pixel
 * `j * stride + offset` of `input_row`. */
typedef struct {
    const float *input_row, *weights;
    Index offset;
    int prefetches; /* whether this tap prefetches the input of the next output row */
} Tap;

/* `out = a op b`, element-wise with broadcasting. */
typedef struct {
    Axes axes;
    Strided a, b, out;
} BinaryParams;

/* Contiguous matrices for activations, softmax and normalization. Each kernel uses some of the fields. */
typedef struct {
    Index rows, columns;
    float *x, *y, *dx, *dy;
    const float *scale, *offset; /* of a normalization */
    float factor, cubic;         /* swish's coefficients; `factor` is also softmax's beta */
    float epsilon;
    int subtract_mean;
    Epilogue epilogue;
} RowParams;

/* `table[indices] += y`, where `y` is (rows, columns). */
typedef struct {
    Index rows, columns, table_rows;
    const int64_t *indices;
    float *table, *y;
} ScatterParams;

/* See `cross_entropy` in special.py. */
typedef struct {
    Index samples, positions, classes;
    const float *logits, *sample_weights;
    const int64_t *labels;
    const float *soft_labels; /* a probability per class, used in place of `labels`; or NULL */
    float *gradient, *metrics;
    int has_ignore_index;
    int64_t ignore_index;
} CrossEntropyParams;

/* `y = softmax(scale * q @ k.T + mask) @ v` for each head. */
typedef struct {
    Axes heads;
    Index queries, keys, key_dim, value_dim;
    Strided q, k, v, mask, y, dq, dk, dv;
    float scale;
} AttentionParams;

/* Per-channel fake quantization of (outer, channels, inner); see `fake_quantize` in elementwise.py. */
typedef struct {
    Index outer, channels, inner;
    const float *x, *step, *qmin, *qmax;
    float *y;
} FakeQuantParams;

/* See `augment_image` in augment.py. */
typedef struct {
    Index height, width, channels, out_height, out_width;
    const uint8_t *image;
    double top, left, bottom, right;
    const float *colour;
    float fill, *out;
} AugmentParams;

enum { WEIGHTS_PER_FLAG = 64 };

/* Flat weights `w`, gradients `g` and moments `m` and `v`; see optimizers.py. */
typedef struct {
    Index count;
    float *w, *g, *m, *v, *step_scale;
    const uint8_t *active; /* one flag per WEIGHTS_PER_FLAG weights, or NULL if all are active */
    double learning_rate, grad_scale, decay_factor, beta1, beta2, epsilon;
} OptimizerParams;

/* Block sizes, and the floats of scratch that follow from them. The memory estimates in the Python
 * modules repeat these numbers. */
enum {
    MAX_PANEL_WIDTH = 48, /* over all instruction sets */
    B_BLOCK = 64 << 10,   /* floats in a packed block of a GEMM's right operand */
    A_BLOCK = 8 << 10,    /* floats in a copied block of its left operand */
    GEMM_SCRATCH = B_BLOCK + 2 * A_BLOCK,
    MAX_BY_ROWS_SIDE = 768, /* filters, and floats in each, for `convolve_gradients_by_rows` */
    QUERY_BLOCK = 48,      /* queries whose attention weights exist at once */
    QUANTIZED_ROWS = 256,  /* input rows in a block of a quantized matmul */
    QUANTIZED_DEPTH = 768, /* length of that block along the summed axis */
    QUANTIZED_SCRATCH = 176 << 10,
    WINOGRAD_POINTS = 36,           /* elements of a transformed 6x6 tile */
    MAX_TILES = 64,                 /* Winograd tiles in a block */
    WINOGRAD_DEPTH = 64,            /* input channels in a block */
    MAX_CACHED_FILTERS = 640 << 10, /* floats of transformed filters that are reused between blocks */
};

static inline Index winograd_scratch_size(Index channels) {
    Index tiles =
        WINOGRAD_POINTS * (MAX_TILES + 2) * (round_up(channels, MAX_PANEL_WIDTH) + 3 * MAX_PANEL_WIDTH);
    return tiles + MAX_CACHED_FILTERS + channels + MAX_PANEL_WIDTH;
}

static inline Index attention_scratch_size(const AttentionParams *attn) {
    Index keys = round_up(attn->keys, MAX_PANEL_WIDTH) + 16;
    Index features = round_up(attn->key_dim, MAX_PANEL_WIDTH) + round_up(attn->value_dim, MAX_PANEL_WIDTH);
    return keys * (3 * features + 2 * QUERY_BLOCK) + 2 * QUERY_BLOCK * features;
}

/* A kernel does one chunk of the work that `params`, one of the structs above, describes. */
typedef void Kernel(const void *params, Chunk chunk);

/* An X macro: define KERNEL(name) before expanding it. */
#define ALL_KERNELS \
    KERNEL(matmul) KERNEL(quantized_matmul) KERNEL(pack_filters) KERNEL(convolve) \
    KERNEL(convolve_gradients) KERNEL(convolve_gradients_by_rows) \
    KERNEL(winograd) KERNEL(winograd_gradients) KERNEL(winograd_weight_gradient_by_tiles) \
    KERNEL(depthwise) KERNEL(depthwise_gradients) KERNEL(max_pool) KERNEL(max_pool_gradient) \
    KERNEL(apply_epilogue) KERNEL(bias_gradient) \
    KERNEL(copy) KERNEL(add) KERNEL(subtract) KERNEL(multiply) KERNEL(scatter_add_rows) \
    KERNEL(gelu) KERNEL(swish) KERNEL(softmax) KERNEL(softmax_gradient) KERNEL(cross_entropy) \
    KERNEL(normalize) KERNEL(normalize_gradient) KERNEL(attend) KERNEL(attend_gradients) \
    KERNEL(augment_image) KERNEL(fake_quantize) \
    KERNEL(accumulate_and_clear) KERNEL(sum_squares) KERNEL(sgd) KERNEL(adam)

/* All kernels, compiled for one instruction set. */
typedef struct {
    const char *name;
    int lanes;                   /* floats in a SIMD vector */
    int has_integer_microkernel; /* without one, int16 products are slower than float32 products */
#define KERNEL(name) Kernel *name;
    ALL_KERNELS
#undef KERNEL
} KernelTable;

extern int has_vnni; /* AVX-512 VNNI multiplies pairs of int16 and accumulates in one instruction */
extern const KernelTable baseline_kernels, avx2_kernels, avx512_kernels;
