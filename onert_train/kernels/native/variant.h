/* Compiles every kernel for one instruction set, and defines that set's KernelTable. Each variant_*.c
 * includes this file after it has defined:
 *
 * KERNEL_TABLE and ISA_NAME, the table's symbol and its name for users; LANES, the floats in a SIMD
 * vector; MR and NR_VECTORS, the rows and the vectors per row of the GEMM microkernel's register tile;
 * and, beyond the baseline, TARGET, the compiler's target features.
 *
 * A variant may also map these macros to instructions that compilers do not find by themselves.
 * The headers in compute/ have portable forms for those that it leaves out.
 *
 * MULTIPLY_ADD(a, b, c)              a * b + c
 * MAX, MIN, ROUND                    element by element; ROUND gives the nearest integer
 * LOAD_FIRST, STORE_FIRST            move only the first `count` floats, at the end of a row
 * MASK_OF, LOAD_MASKED, STORE_MASKED the same, with a bit mask of those floats
 * LOAD_QUADS(src, step)              a vector from groups of four floats that lie `step` apart
 * DOT_INT16_PAIRS(a, b)              a0 * b0 + a1 * b1, for the two int16 in each 32-bit element
 * ADD_INT16_PAIRS(sum, a, b)         `sum` plus that, where that takes no separate addition
 * FUSED_DOT_INT16_PAIRS(sum, a, b)   adds that to `sum` in one instruction, if the processor has VNNI
 * STORE_TWO_AS_INT16(dst, x, y)      rounds two vectors to int16, and stores them one after the other
 * ORDERED_ADD(sum, term)             an int32 `sum += term` that the compiler cannot reorder
 *
 * The headers below depend on their order. */

#include <string.h>

#include "params.h"

/* Compile the functions below for TARGET. The two steps expand TARGET before it is quoted. */
#define PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define PRAGMA(...) PRAGMA_TEXT(__VA_ARGS__)
#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
PRAGMA(GCC target(TARGET))
#endif

#include "compute/simd.h"
#include "compute/ranges.h"
#include "compute/epilogue.h"
#include "compute/microkernel.h"
#include "compute/packing.h"
#include "compute/mixed_precision.h"
#include "compute/matmul.h"
#include "compute/quantized_matmul.h"
#include "compute/im2col.h"
#include "compute/convolution.h"
#include "compute/winograd_transforms.h"
#include "compute/winograd.h"
#include "compute/depthwise_3x3.h"
#include "compute/depthwise.h"
#include "compute/pooling.h"
#include "compute/elementwise.h"
#include "compute/activations.h"
#include "compute/softmax.h"
#include "compute/norms.h"
#include "compute/attention.h"
#include "compute/augment.h"
#include "compute/optimizers.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

/* ALL_KERNELS (params.h) applies KERNEL to each kernel's name, which lists their functions. */
#define KERNEL(name) name,
const KernelTable KERNEL_TABLE = {ISA_NAME, LANES, HAS_INTEGER_MICROKERNEL, ALL_KERNELS};
