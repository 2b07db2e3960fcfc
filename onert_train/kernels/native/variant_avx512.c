/* EMULATE_AVX512 builds these widths from narrower instructions, to test them on any processor. */
#ifdef __x86_64__
#define TABLE avx512_loops
#define NAME "AVX-512"
#ifndef EMULATE_AVX512
#define TARGET "avx512f,avx512dq,avx512vl,avx2,fma"
#define CLAMP(x, low, high) _mm512_min_ps(high, _mm512_max_ps(low, x))
#include <immintrin.h>
#endif
#define LANES 16
#define ROWS 8
#include "variant.h"
#endif
