/* The kernels for x86-64 with AVX-512: 512-bit vectors and mask registers. variant.h explains the
 * macros.
 *
 * With EMULATE_AVX512, these widths are built from narrower instructions, to test them on any processor. */

#ifdef __x86_64__
#define KERNEL_TABLE avx512_kernels
#define ISA_NAME "AVX-512"
/* A vector has LANES floats. GEMM keeps a tile of MR rows by NR_VECTORS vectors in registers. */
#define LANES 16
#define MR 8
#define NR_VECTORS 3

#ifndef EMULATE_AVX512
#include <immintrin.h>
#define TARGET "avx512f,avx512dq,avx512vl,avx512bw,avx2,fma,bmi2"
/* These move only the first `count` floats of a vector, at the end of a row. */
#define MASK_OF(count) ((1u << min_index(count, LANES)) - 1)
#define LOAD_MASKED(src, mask) _mm512_maskz_loadu_ps(mask, src)
#define STORE_MASKED(dst, x, mask) _mm512_mask_storeu_ps(dst, mask, x)
#define INSERT_QUAD(x, src, step, i) _mm512_insertf32x4(x, _mm_loadu_ps((src) + (i) * (step)), i)
/* Builds a vector from groups of four floats that lie `step` apart. */
#define LOAD_QUADS(src, step) \
    INSERT_QUAD(INSERT_QUAD(INSERT_QUAD(_mm512_castps128_ps512(_mm_loadu_ps(src)), src, step, 1), \
                            src, step, 2), src, step, 3)
#define MULTIPLY_ADD _mm512_fmadd_ps
#define MAX _mm512_max_ps
#define MIN _mm512_min_ps
#define ROUND(x) _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
/* An int32 `sum += term` that the compiler cannot reorder. It would otherwise compute all products
 * first, and run out of registers. */
#define ORDERED_ADD(sum, term) __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term))
/* `sum += DOT_INT16_PAIRS(a, b)` in one instruction. Used only if the processor has VNNI. */
#define FUSED_DOT_INT16_PAIRS(sum, a, b) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
/* a0 * b0 + a1 * b1, for the two int16 in each 32-bit element. */
#define DOT_INT16_PAIRS(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#endif
#include "variant.h"
#endif
