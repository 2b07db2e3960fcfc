/* All loops for one instruction set. The including file defines TABLE, NAME, LANES (floats in a
 * vector), ROWS and VECTORS (of a product's tile) and, beyond the baseline, TARGET. It may also
 * name instructions that compilers do not find; loops/vector.h has their portable forms. */
#include <string.h>

#include "jobs.h"

#define PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define PRAGMA(...) PRAGMA_TEXT(__VA_ARGS__)
#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
PRAGMA(GCC target(TARGET))
#endif

#include "loops/vector.h"
#include "loops/finish.h"
#include "loops/tile.h"
#include "loops/panels.h"
#include "loops/matmul.h"
#include "loops/packed.h"
#include "loops/windows.h"
#include "loops/convolution.h"
#include "loops/winograd_transforms.h"
#include "loops/winograd.h"
#include "loops/depthwise_3x3.h"
#include "loops/depthwise.h"
#include "loops/pooling.h"
#include "loops/elementwise.h"
#include "loops/activations.h"
#include "loops/softmax.h"
#include "loops/norms.h"
#include "loops/attention.h"
#include "loops/updates.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

#define LOOP(name) name,
const Loops TABLE = {NAME, LANES, HAS_INTEGER_TILE, EACH_LOOP};
