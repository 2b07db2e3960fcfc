/* The kernels for x86-64 with AVX2 and FMA: 256-bit vectors. variant.h explains the macros. */

#ifdef __x86_64__
#include <immintrin.h>
#define KERNEL_TABLE avx2_kernels
#define ISA_NAME "AVX2"
#define TARGET "avx2,fma"
/* A vector has LANES floats. GEMM keeps a tile of MR rows by NR_VECTORS vectors in registers. */
#define LANES 8
#define MR 6
#define NR_VECTORS 2

/* These move only the first `count` floats of a vector, at the end of a row. */
#define FIRST_LANES(count) \
    _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
#define LOAD_FIRST(src, count) _mm256_maskload_ps(src, FIRST_LANES(count))
#define STORE_FIRST(dst, x, count) _mm256_maskstore_ps(dst, FIRST_LANES(count), x)
/* Builds a vector from groups of four floats that lie `step` apart. */
#define LOAD_QUADS(src, step) \
    _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(src)), _mm_loadu_ps((src) + (step)), 1)
#define MULTIPLY_ADD _mm256_fmadd_ps
#define MAX _mm256_max_ps
#define MIN _mm256_min_ps
#define ROUND(x) _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
/* An int32 `sum += term` that the compiler cannot reorder. It would otherwise compute all products
 * first, and run out of registers. */
#define ORDERED_ADD(sum, term) __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term))
/* a0 * b0 + a1 * b1, for the two int16 in each 32-bit element. */
#define DOT_INT16_PAIRS(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
/* Rounds two vectors to int16, and stores them one after the other. */
#define STORE_TWO_AS_INT16(dst, x, y) \
    _mm256_storeu_si256((__m256i *)(dst), \
                        _mm256_permute4x64_epi64( \
                            _mm256_packs_epi32(_mm256_cvtps_epi32(x), _mm256_cvtps_epi32(y)), 0xd8))
#include "variant.h"
#endif
