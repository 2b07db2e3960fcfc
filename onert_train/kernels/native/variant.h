/* All loops for one instruction set. The including file defines TABLE, NAME, LANES (floats in a
 * vector), ROWS (of a product's tile) and, if it needs more than the baseline, TARGET. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "loops.h"

#define PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define PRAGMA(...) PRAGMA_TEXT(__VA_ARGS__)
#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
PRAGMA(GCC target(TARGET))
#endif

#include "vector.h"
#include "windows.h"
#include "depthwise.h"
#include "elementwise.h"
#include "matmul.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

const Loops TABLE = {
    NAME, LANES, matmul, clamp, clamp_gradient, bias_gradient, depthwise, depthwise_input_gradient,
    depthwise_weight_gradient, gather_patches, scatter_patches, max_pool, max_pool_gradient, gelu,
    drain, sgd, adam,
};
