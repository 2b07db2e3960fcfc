/* 128-bit vectors, which every 64-bit processor has. Arm has twice the registers. */
#define TABLE baseline_loops
#define LANES 4
#ifdef __aarch64__
#include <arm_neon.h>
#define NAME "NEON"
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define ROUND vrndnq_f32
#define ROWS 6
#define VECTORS 4
#else
#define NAME "baseline"
#define ROWS 4
#define VECTORS 2
#endif

#ifdef __SSE2__
#include <emmintrin.h>
#define MAX _mm_max_ps
#define MIN _mm_min_ps
#define PAIR_PRODUCTS(a, b) _mm_madd_epi16((__m128i)(a), (__m128i)(b))
#endif
#include "variant.h"
