/* The loops and their jobs. They are plain C: module.c checks the sizes and starts the threads.
 * Each has a NumPy twin of the same name in the folder above, which is its definition. */
#pragma once
#include <stddef.h>

typedef ptrdiff_t Index;

/* The calling thread does part `part` of `parts`. What a loop sums over all parts goes to the
 * zeroed `sums`, which is the thread's own. */
typedef struct {
    int part, parts;
    float *sums;
    void *scratch;
} Share;

typedef struct {
    const float *bias; /* or NULL */
    float low, high;
} Finish;

typedef struct {
    const float *data;
    Index row, column; /* strides, in floats */
} Matrix;

typedef struct {
    Index m, n, k;
    Matrix a, b;
    float *out;
    Index out_row;
    int accumulate;
    Finish finish;
} Product;

/* The side with the image `x` is (n, h, w, c); the side with the windows' results is (n, oh, ow). */
typedef struct {
    Index n, h, w, c, oh, ow;
    Index kh, kw, stride_h, stride_w, dilation_h, dilation_w, top, left;
    float *x, *y, *dx, *dy, *filter, *patches;
    Finish finish;
} Sliding;

/* A filter position as one line of results sees it: result j reads column j * step + offset. */
typedef struct {
    const float *row, *weights;
    Index offset;
    int fetches;
} Tap;

typedef struct {
    Index rows, columns;
    float *x, *y, *dx, *dy;
    float low, high, step;
} Cells;

typedef struct {
    Index count;
    float *w, *g, *m, *v, *scale;
    double rate, gain, keep, beta1, beta2, epsilon;
} Update;

typedef void Loop(const void *job, Share share);

typedef struct {
    const char *name;
    int lanes;
    Loop *matmul, *clamp, *clamp_gradient, *bias_gradient, *depthwise, *depthwise_input_gradient,
        *depthwise_weight_gradient, *gather_patches, *scatter_patches, *max_pool,
        *max_pool_gradient, *gelu, *drain, *sgd, *adam;
} Loops;

extern const Loops baseline_loops, avx2_loops, avx512_loops;
