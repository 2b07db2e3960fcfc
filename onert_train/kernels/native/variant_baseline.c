/* The kernels for 128-bit vectors (SSE2 or NEON), which every 64-bit processor has. Arm has twice the
 * registers, so its register tile is larger. variant.h explains the macros. */

#define KERNEL_TABLE baseline_kernels
/* A vector has LANES floats. GEMM keeps a tile of MR rows by NR_VECTORS vectors in registers. */
#define LANES 4
#ifdef __aarch64__
#include <arm_neon.h>
#define ISA_NAME "NEON"
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define ROUND vrndnq_f32
#define LOW_INT16(x) vmovn_s32((int32x4_t)(x))
#define HIGH_INT16(x) vshrn_n_s32((int32x4_t)(x), 16)
/* sum + a0 * b0 + a1 * b1, for the two int16 in each 32-bit element. */
#define ADD_INT16_PAIRS(sum, a, b) \
    vmlal_s16(vmlal_s16(sum, LOW_INT16(a), LOW_INT16(b)), HIGH_INT16(a), HIGH_INT16(b))
#define MR 6
#define NR_VECTORS 4
#else
#define ISA_NAME "baseline"
#define MR 4
#define NR_VECTORS 2
#endif

#ifdef __SSE2__
#include <emmintrin.h>
#define MAX _mm_max_ps
#define MIN _mm_min_ps
/* a0 * b0 + a1 * b1, for the two int16 in each 32-bit element. */
#define DOT_INT16_PAIRS(a, b) _mm_madd_epi16((__m128i)(a), (__m128i)(b))
#endif
#include "variant.h"
