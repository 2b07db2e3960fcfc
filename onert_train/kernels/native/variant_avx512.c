/* EMULATE_AVX512 builds these widths from narrower instructions, to test them on any processor. */
#ifdef __x86_64__
#define TABLE avx512_loops
#define NAME "AVX-512"
#define LANES 16
#define ROWS 8
#define VECTORS 3

#ifndef EMULATE_AVX512
#include <immintrin.h>
#define TARGET "avx512f,avx512dq,avx512vl,avx512bw,avx2,fma,bmi2"
#define MASK_OF(count) ((1u << smaller(count, LANES)) - 1)
#define LOAD_MASKED(from, mask) _mm512_maskz_loadu_ps(mask, from)
#define STORE_MASKED(to, x, mask) _mm512_mask_storeu_ps(to, mask, x)
#define WITH_FOUR(x, from, step, i) _mm512_insertf32x4(x, _mm_loadu_ps((from) + (i) * (step)), i)
#define LOAD_FOURS(from, step) \
    WITH_FOUR(WITH_FOUR(WITH_FOUR(_mm512_castps128_ps512(_mm_loadu_ps(from)), from, step, 1), from, step, 2), from, step, 3)
#define MULTIPLY_ADD _mm512_fmadd_ps
#define MAX _mm512_max_ps
#define MIN _mm512_min_ps
#define ROUND(x) _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#define ADD_AT_ONCE(sum, term) __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term))
#define ADD_PAIR_PRODUCTS(sum, a, b) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define PAIR_PRODUCTS(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#endif
#include "variant.h"
#endif
